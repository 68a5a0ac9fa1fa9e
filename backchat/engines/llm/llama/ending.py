"""Asks the LLM whether a sentence could end after a turn's last word.

A recogniser puts a full stop after "I really need" as readily as after "Open the gate". An LLM knows better.
It is not shown the conversation, from which it would learn to expect the turns that were cut off.
"""

from functools import partial

import numpy as np
import regex

from backchat.engines.llm.llama.native import Context, Model
from backchat.engines.llm.llama.scheduler import Scheduler
from backchat.engines.llm.llama.template import ChatTemplate, plain_tokens
from backchat.pipeline.chat import Message, PunctuationOdds
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.worker import Worker

SETTING = "You are a friendly voice assistant. Answer in one or two short sentences."
MAX_WORDS = 20
MAX_TOKENS = 64
# A model whose opinion is to count must tell these apart.
WHOLE = ("Please close the window", "I need help with my homework")
BROKEN_OFF = ("Please close", "I would like to order")
LIKELY, UNLIKELY = 0.05, 0.02

_CLOSING_MARKS = regex.compile(r"(?r)\W*\Z")
_LAST_SENTENCE = regex.compile(r"(?s)(?:.*[.?!]\s+(?=(?:\S+\s+){3}))?(.*)")


class EndingScale:
    def __init__(
        self, model: Model, template: ChatTemplate, scheduler: Scheduler, helper: Worker, room: int
    ) -> None:
        self._model = model
        self._scheduler = scheduler
        self._helper = helper
        self._opening = template.opening([Message("system", SETTING)])
        # After a letter, since some tokenizers put a space before a text's first token.
        *stops, self._comma = (plain_tokens(model, f"a{mark}")[-1] for mark in ".?!,")
        self._stops = sorted({*stops, model.eos})
        self._is_sound = None if len(self._opening) + MAX_TOKENS < room else False

    async def weigh(self, text: str, deadline: Deadline) -> PunctuationOdds | None:
        if self._is_sound is None:
            whole, broken_off = [
                [await self._ask(t, deadline) for t in texts] for texts in (WHOLE, BROKEN_OFF)
            ]
            self._is_sound = all(e.stop > LIKELY for e in whole) and all(
                e.stop < UNLIKELY for e in broken_off
            )
        return await self._ask(text, deadline) if self._is_sound else None

    async def _ask(self, text: str, deadline: Deadline) -> PunctuationOdds:
        prompt = self._opening + await self._helper.run(partial(self._tokens, text), deadline)
        found: list[PunctuationOdds] = []

        def note(context: Context, row: int) -> None:
            logits = context.logits(row)
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
            found.append(PunctuationOdds(float(weights[self._stops].sum()), float(weights[self._comma])))

        await anext(self._scheduler.generate(prompt, note, 1, deadline, None, len(self._opening)), None)
        return found[0]

    def _tokens(self, text: str) -> list[int]:
        words = " ".join(_LAST_SENTENCE.sub(r"\1", _CLOSING_MARKS.sub("", text)).split()[-MAX_WORDS:])
        return plain_tokens(self._model, words[:1].upper() + words[1:])[-MAX_TOKENS:]
