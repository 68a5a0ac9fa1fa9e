"""Decodes one reply on llama.cpp: text and calls, within one token limit."""

import codecs
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial

from backchat.config.settings import LlmSettings
from backchat.engines.llm.llama.action_text import call_grammar
from backchat.engines.llm.llama.intent import IntentQuery
from backchat.engines.llm.llama.native import Model
from backchat.engines.llm.llama.sampling import GrammarSampler, LogitBias, SpeechSampler, TextSampler
from backchat.engines.llm.llama.scheduler import Sampler, Scheduler, Timings
from backchat.errors import BackchatError
from backchat.pipeline.actions import Action, Call
from backchat.pipeline.chat import LlmChunk, Usage
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.worker import Worker

MAX_CALLS = 4
CALL_TOKENS = 48
"""Tokens reserved for a call until the intent is known. At most half of the limit is reserved."""


class ReplyDecoder:
    def __init__(
        self,
        model: Model,
        scheduler: Scheduler,
        tokenizer: Worker,
        settings: LlmSettings,
        prompt: list[int],
        limit: int,
        deadline: Deadline,
    ) -> None:
        """`tokenizer` does what is too slow for the event loop, but needs only the vocabulary."""
        self._model = model
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._settings = settings
        self._deadline = deadline
        self._tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._limit = self._left = limit
        self._ran_out = False
        self._timings = Timings()
        # A token may end in the middle of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        # The template may have opened this block on the model's behalf.
        thinking = b"".join(map(model.piece, prompt[-4:])).rstrip().endswith(b"<think>")
        self._begun = "<think>" * thinking

    async def with_usage(self, parts: AsyncGenerator[str | Call, None]) -> AsyncGenerator[LlmChunk, None]:
        async with aclosing(parts):
            async for part in parts:
                yield self._usage(ran_out=False)
                yield part
        yield self._usage(ran_out=self._ran_out)

    def text(self) -> AsyncGenerator[str | Call, None]:
        return self._decode_text(TextSampler(self._model, self._settings), self._left)

    async def one_call(
        self, actions: Sequence[Action], query: IntentQuery | None
    ) -> AsyncGenerator[str | Call, None]:
        """Exactly one call, if the limit leaves room for it."""
        if call := await (
            self._call_from_intent(query, actions, required=True) if query else self._call(actions)
        ):
            yield call

    async def text_and_calls(
        self, actions: Sequence[Action], query: IntentQuery | None, *, own_calls: bool
    ) -> AsyncGenerator[str | Call, None]:
        """Text with the calls that the model writes itself, or else with one from the intent prompt."""
        sampler = SpeechSampler(self._model, self._settings, self._begun.encode())
        calls: list[Call] = []
        intended = None
        while True:
            kept = min(CALL_TOKENS, self._limit // 2) if query else 0
            async with aclosing(self._decode_text(sampler, self._left - kept)) as pieces:
                async for piece in pieces:
                    yield piece
            unfinished = self._ran_out
            if sampler.reached_call and own_calls and actions and not intended and len(calls) < MAX_CALLS:
                sampler.reached_call, query = False, None
                if (call := await self._call(actions)) is None or call in calls:
                    break
                calls.append(call)
                yield call
            elif query:
                if not unfinished:
                    yield "\n"  # the last clause need not wait for the answer
                intended, query = await self._call_from_intent(query, actions, required=False), None
                if not unfinished:
                    break
            else:
                break
        if intended:
            yield intended

    def _usage(self, *, ran_out: bool) -> Usage:
        made = self._limit - self._left
        return Usage(self._prompt_length, made, self._timings.prefill, self._timings.generation, ran_out)

    async def _decode_text(self, sampler: Sampler, max_tokens: int) -> AsyncGenerator[str | Call, None]:
        if begun := self._begun:
            self._begun = ""
            yield begun
        before = self._left
        if max_tokens > 0:
            stream = self._scheduler.generate(
                self._tokens, sampler, max_tokens, self._deadline, self._timings
            )
            async with aclosing(stream):
                async for token in stream:
                    self._tokens.append(token)
                    self._left -= 1
                    if text := self._decoder.decode(self._model.piece(token)):
                        yield text
        self._ran_out = before - self._left >= max_tokens

    async def _call(self, actions: Sequence[Action]) -> Call | None:
        """Decode a call under the grammar, continuing the reply so far."""
        sampler = await self._sampler(partial(call_grammar, actions))
        self._tokens += await self._decode_grammar(self._tokens, sampler)
        if not sampler.complete:
            return None
        head, _, arguments = sampler.written.decode(errors="replace").partition(', "arguments": ')
        return _checked(actions, json.loads(head + "}")["name"], arguments.removesuffix("}"))

    async def _call_from_intent(
        self, query: IntentQuery, actions: Sequence[Action], *, required: bool
    ) -> Call | None:
        intent = await self._tokenizer.run(query.prompt, self._deadline)
        if not intent.prefix:
            return await self._call(actions) if required else None
        prompt = await self._tokenizer.run(partial(intent.prompt_for, query.line), self._deadline)
        bias = await self._tokenizer.run(partial(intent.bias, query.line), self._deadline)
        sampler = await self._sampler(partial(intent.grammar, actions, required=required), bias)
        await self._decode_grammar(prompt, sampler, reusable=len(intent.prefix))
        name, _, arguments = sampler.written.decode(errors="replace").strip().partition(" ")
        return _checked(actions, name, arguments) if sampler.complete and arguments else None

    async def _sampler(self, grammar: Callable[[], str], bias: LogitBias | None = None) -> GrammarSampler:
        return await self._tokenizer.run(
            lambda: GrammarSampler(self._model, grammar(), self._left, bias), self._deadline
        )

    async def _decode_grammar(
        self, prompt: list[int], sampler: GrammarSampler, reusable: int | None = None
    ) -> list[int]:
        tokens: list[int] = []
        if self._left:
            stream = self._scheduler.generate(
                prompt, sampler, self._left, self._deadline, self._timings, reusable
            )
            async with aclosing(stream):
                tokens = [token async for token in stream]
        self._left -= len(tokens)
        self._ran_out |= not sampler.complete
        return tokens


def _checked(actions: Sequence[Action], name: str, arguments: str) -> Call:
    schema = next(action.schema for action in actions if action.name == name)
    try:
        return Call(name, schema.checked(arguments, dropping_repeats=True))
    except ValueError as error:
        raise BackchatError(f"the grammar let through arguments that do not fit {name}: {error}") from None
