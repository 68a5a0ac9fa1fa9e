"""Orpheus's token ids, and the sampler that keeps its frames whole."""

from collections import deque

import numpy as np

from backchat.config.settings import Sampling
from backchat.engines.llm.llama.native import Context
from backchat.engines.llm.llama.sampling import PENALTY_WINDOW, draw, penalise

BOS = 128_000
END_OF_TEXT = 128_009
START_OF_SPEECH = 128_257
END_OF_SPEECH = 128_258
START_OF_HUMAN, END_OF_HUMAN, START_OF_AI = 128_259, 128_260, 128_261
FIRST_AUDIO = 128_266
CODES = 4096
SLOTS = 7
AFTER_AUDIO = FIRST_AUDIO + SLOTS * CODES

RATE = 24_000
FRAME_SAMPLES = 2048
FRAME_SECONDS = FRAME_SAMPLES / RATE

Frame = tuple[int, ...]
"""Seven codes from 0 to 4095, in the order in which Orpheus writes them."""


def prompt_for(text: list[int]) -> list[int]:
    return [START_OF_HUMAN, BOS, *text, END_OF_TEXT, END_OF_HUMAN, START_OF_AI, START_OF_SPEECH]


class SlotSampler:
    """Chooses only among the 4,096 codes of the slot that is due, or the end of speech between frames.

    `first_row` is the token whose logit comes first: not 0 if the output head has been trimmed.
    """

    def __init__(self, settings: Sampling, first_row: int) -> None:
        self._settings = settings
        self._first_row = first_row
        self._random = np.random.default_rng(settings.seed)
        self._recent: deque[int] = deque(maxlen=PENALTY_WINDOW)
        self._slot = 0

    def __call__(self, context: Context, row: int) -> int | None:
        logits = context.logits(row)
        first = FIRST_AUDIO + self._slot * CODES
        ending = logits[END_OF_SPEECH - self._first_row] if self._slot == 0 else -np.inf
        scores = np.append(logits[first - self._first_row :][:CODES], ending)
        repeated = [token - first for token in self._recent if first <= token < first + CODES]
        penalise(scores, repeated, self._settings.repetition_penalty)
        if (code := draw(scores, self._settings, self._random)) == CODES:
            return None
        self._slot = (self._slot + 1) % SLOTS
        self._recent.append(first + code)
        return first + code
