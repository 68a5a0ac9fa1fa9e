"""Scores how likely a sentence is to end after a turn's last word, for endpointing.

A recogniser puts a full stop after "I really need" as readily as after "Open the gate". An LLM knows better.
It is not shown the conversation, from which it would learn to expect the turns that were cut off.
"""

import numpy as np
import regex

from backchat.engines.llm.llama.native import Context, Model
from backchat.engines.llm.llama.scheduler import Scheduler
from backchat.engines.llm.llama.template import ChatTemplate, plain_tokens
from backchat.pipeline.chat import Message, PunctuationOdds
from backchat.pipeline.scheduling.deadline import Deadline

SYSTEM_PROMPT = "You are a friendly voice assistant. Answer in one or two short sentences."
MAX_WORDS, WORDS_A_STEP = 20, 16
MAX_TOKENS = 64
# A model's scores are used only if it tells these apart.
COMPLETE = ("Please close the window", "I need help with my homework")
INCOMPLETE = ("Please close", "I would like to order")
LIKELY, UNLIKELY = 0.05, 0.02

_CLOSING_MARKS = regex.compile(r"(?r)\W*\Z")
_LAST_SENTENCE = regex.compile(r"(?s)(?:.*[.?!]\s+(?=(?:\S+\s+){3}))?(.*)")


class PunctuationScorer:
    def __init__(self, model: Model, template: ChatTemplate, scheduler: Scheduler, room: int) -> None:
        self._model = model
        self._scheduler = scheduler
        self._prefix = template.prefix([Message("system", SYSTEM_PROMPT)])
        # After a letter, since some tokenizers put a space before a text's first token.
        *stops, self._comma = (plain_tokens(model, f"a{mark}")[-1] for mark in ".?!,")
        self._stops = sorted({*stops, model.eos})
        self._is_reliable = None if len(self._prefix) + MAX_TOKENS < room else False

    async def score(self, text: str, deadline: Deadline) -> PunctuationOdds | None:
        if self._is_reliable is None:
            whole, incomplete = [
                [await self._ask(t, deadline) for t in texts] for texts in (COMPLETE, INCOMPLETE)
            ]
            self._is_reliable = all(e.stop > LIKELY for e in whole) and all(
                e.stop < UNLIKELY for e in incomplete
            )
        return await self._ask(text, deadline) if self._is_reliable else None

    async def prefill(self, beginning: str) -> None:
        if self._is_reliable:
            await self._scheduler.prefill(self._prefix + self._tokens(beginning), len(self._prefix))

    async def _ask(self, text: str, deadline: Deadline) -> PunctuationOdds:
        prompt = self._prefix + self._tokens(text)
        found: list[PunctuationOdds] = []

        def note(context: Context, row: int) -> None:
            logits = context.logits(row)
            weights = np.exp(logits - logits.max())
            weights /= weights.sum()
            found.append(PunctuationOdds(float(weights[self._stops].sum()), float(weights[self._comma])))

        await anext(self._scheduler.generate(prompt, note, 1, deadline, None, len(self._prefix)), None)
        return found[0]

    def _tokens(self, text: str) -> list[int]:
        """Few enough to make on the event loop, so that the request is waiting when the draft's arrives."""
        sentence = _LAST_SENTENCE.sub(r"\1", _CLOSING_MARKS.sub("", text)).split()
        # Words leave in steps, so that the beginning that was prefilled mostly stays.
        words = " ".join(sentence[max(0, len(sentence) - MAX_WORDS) // WORDS_A_STEP * WORDS_A_STEP :])
        return plain_tokens(self._model, words[:1].upper() + words[1:])[-MAX_TOKENS:]
