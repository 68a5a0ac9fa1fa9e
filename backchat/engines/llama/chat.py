"""A chat model on llama.cpp."""

import codecs
import secrets
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path

import llama_cpp

from backchat.config.settings import LlmSettings, Sampling
from backchat.engines.llama.native import Context, Model
from backchat.engines.llama.scheduler import Scheduler
from backchat.engines.llama.template import ChatTemplate
from backchat.errors import InputError
from backchat.pipeline.gate import Deadline, Gate, Worker
from backchat.pipeline.interfaces import Message, check_room

PENALTY_WINDOW = 64


class TextSampler:
    def __init__(self, model: Model, settings: Sampling) -> None:
        self._model = model
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain).atexit = False
        penalty = settings.repetition_penalty
        steps = [llama_cpp.llama_sampler_init_penalties(model.vocabulary_size, PENALTY_WINDOW, penalty, 0, 0)]
        if settings.temperature == 0:
            steps.append(llama_cpp.llama_sampler_init_greedy())
        else:
            steps += [
                llama_cpp.llama_sampler_init_top_k(settings.top_k),
                llama_cpp.llama_sampler_init_temp(settings.temperature),
                llama_cpp.llama_sampler_init_top_p(settings.top_p, 1),
                llama_cpp.llama_sampler_init_dist(
                    secrets.randbits(31) if settings.seed is None else settings.seed
                ),
            ]
        for step in steps:
            llama_cpp.llama_sampler_chain_add(self._chain, step)

    def __call__(self, context: Context, row: int) -> int | None:
        token = llama_cpp.llama_sampler_sample(self._chain, context.handle, row)
        return None if self._model.ends_reply(token) else token


class LlamaChat:
    def __init__(
        self, path: Path, settings: LlmSettings, threads: int, gate: Gate, gpu: int | None = None
    ) -> None:
        self._settings = settings
        with ExitStack() as undo:
            self.model = Model(path, gpu)
            undo.callback(self.model.close)
            if settings.context > self.model.trained_context:
                raise InputError(
                    f"llm.context is {settings.context}, but {path} holds only {self.model.trained_context}"
                )
            self.template = ChatTemplate(self.model)
            self.scheduler = Scheduler(self.model, settings.context, settings.slots, threads, gate)
            undo.pop_all()
        self._tokenizer = Worker("tokenizer", Gate())

    def __str__(self) -> str:
        return str(self.model)

    async def generate(self, messages: Sequence[Message], deadline: Deadline) -> AsyncIterator[str]:
        prompt = await self._tokenizer.run(partial(self.template.prompt, messages), deadline)
        check_room(len(prompt), self._settings)
        return self._text(prompt, deadline)

    async def prepare(self, messages: Sequence[Message]) -> None:
        opening = await self._tokenizer.run(partial(self.template.opening, messages), Deadline.now())
        check_room(len(opening), self._settings, preparing=True)
        if opening:
            await self.scheduler.prefill(opening)

    def close(self) -> None:
        self._tokenizer.close()
        self.scheduler.close()
        self.model.close()

    async def _text(self, prompt: list[int], deadline: Deadline) -> AsyncIterator[str]:
        if b"".join(map(self.model.piece, prompt[-4:])).rstrip().endswith(b"<think>"):
            yield "<think>"  # the template has opened the block on the model's behalf
        # A token may end in the middle of a character.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        sampler = TextSampler(self.model, self._settings)
        async with aclosing(
            self.scheduler.generate(prompt, sampler, self._settings.max_tokens, deadline)
        ) as tokens:
            async for token in tokens:
                if text := decoder.decode(self.model.piece(token)):
                    yield text
