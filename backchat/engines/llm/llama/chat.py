"""A chat model on llama.cpp."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path

from cachetools import LRUCache, cached

from backchat.config.settings import LlmSettings
from backchat.engines.llm.llama.ending import EndingScale
from backchat.engines.llm.llama.engine import LlamaEngine
from backchat.engines.llm.llama.intent import IntentPrompt, Question
from backchat.engines.llm.llama.reply import Reply
from backchat.engines.llm.llama.template import ChatTemplate
from backchat.engines.llm.llama.wording import as_text
from backchat.pipeline.actions import Action, callable_now
from backchat.pipeline.chat import PLAIN, GenerationOptions, LlmChunk, Message, PunctuationOdds, check_room
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.worker import Worker

WRITES_CALLS_FROM = 500_000_000
"""The parameters that a model needs before the calls that it writes unasked are taken."""
ASKED_BELOW = 2_000_000_000
"""A smaller model that has made no call is asked what the user wanted. A larger one may have had reasons."""


class LlamaChat(LlamaEngine):
    def __init__(
        self,
        path: Path,
        settings: LlmSettings,
        threads: int,
        compute: ComputeScheduler,
        gpu: int | None = None,
    ) -> None:
        super().__init__(path, settings, threads, compute, gpu)
        # Through the gate, so that a crowd of characters being opened takes no core from a reply.
        self._preparer = Worker("preparer", compute)
        self._reading: list[asyncio.Event] = []
        self._intent = cached(LRUCache(32), key=_identity, lock=threading.Lock())(self._make_intent)
        self._scale = EndingScale(
            self.model, self.template, self.scheduler, self._tokenizer, settings.context
        )
        self._writes_calls = self.model.parameters >= WRITES_CALLS_FROM

    def _read_model(self) -> None:
        self.template = ChatTemplate(self.model)

    async def generate(
        self, messages: Sequence[Message], deadline: Deadline, options: GenerationOptions = PLAIN
    ) -> AsyncIterator[LlmChunk]:
        actions = callable_now(options.actions, options.allowed, options.required)
        prompt = await self._tokenizer.run(
            lambda: self.template.prompt(self._worded(messages, options)), deadline
        )
        check_room(len(prompt), self._settings)
        limit = min(options.max_tokens or self._settings.max_tokens, self._settings.max_tokens)
        reply = Reply(self.model, self.scheduler, self._tokenizer, self._settings, prompt, limit, deadline)
        if not options.actions and not any(message.calls for message in messages):
            return reply.with_usage(reply.talk())
        question = None
        if actions and messages and messages[-1].role == "user" and self.model.parameters < ASKED_BELOW:
            question = Question(
                partial(self._intent, options.actions), messages[-1].words or messages[-1].text
            )
        if options.required:
            return reply.with_usage(reply.act(actions, None if self._writes_calls else question))
        return reply.with_usage(reply.talk_and_act(actions, question, own_calls=self._writes_calls))

    async def prefill(self, messages: Sequence[Message], options: GenerationOptions = PLAIN) -> None:
        read = asyncio.Event()
        self._reading.append(read)
        try:
            work = partial(self._openings, messages, options)
            intent, opening = await self._preparer.run(work, Deadline.now(WorkPriority.IDLE))
        finally:
            self._reading.remove(read)
            read.set()
        # With a crowd queued all at once, the scheduler skips those that it could not keep anyway.
        if self._reading:
            await self._reading[-1].wait()
        else:
            await asyncio.sleep(0)  # those that waited for this one came earlier
        prompts = [(intent, len(intent)), (opening, None)]
        await asyncio.gather(
            *(self.scheduler.prefill(tokens, reusable) for tokens, reusable in prompts if tokens)
        )

    async def score_punctuation(self, text: str, deadline: Deadline) -> PunctuationOdds | None:
        # With a single slot, it would displace the very prompt that is waiting for the answer.
        return await self._scale.weigh(text, deadline) if self._settings.slots > 1 else None

    def close(self) -> None:
        self._preparer.close()
        super().close()

    def _openings(
        self, messages: Sequence[Message], options: GenerationOptions
    ) -> tuple[list[int], list[int]]:
        """Of the intent prompt, if there will be one, and of the conversation."""
        opening = self.template.opening(self._worded(messages, options))
        check_room(len(opening), self._settings, preparing=True)
        asked = options.actions and self.model.parameters < ASKED_BELOW
        return self._intent(options.actions).opening if asked else [], opening

    def _worded(self, messages: Sequence[Message], options: GenerationOptions) -> list[Message]:
        return as_text(messages, options.actions, inviting_calls=self._writes_calls)

    def _make_intent(self, actions: Sequence[Action]) -> IntentPrompt:
        return IntentPrompt(self.model, actions, self._settings.context - self._settings.max_tokens)


def _identity(actions: Sequence[Action]) -> tuple[object, ...]:
    return tuple((action.name, action.description, action.schema) for action in actions)
