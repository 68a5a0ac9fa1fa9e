"""Asks the LLM, as it reads a turn, whether a sentence could end there.

A recogniser puts a full stop after "I really need" as readily as after "Open the gate". An LLM knows better.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import regex

from backchat.engines.llama.native import Context, Model

MOST_TRAILING_TOKENS = 48
"""The template's, after the user's words."""
_LAST_WORDS = regex.compile(r"(?r)[\p{L}\p{M}\p{N}][\p{L}\p{M}\p{N} ']{0,11}(?<! )(?=\W*\Z)")
_STOPS = [*".?!。？！।؟", '."', '?"', '!"', '"']


def up_to_last_word(model: Model, prompt: Sequence[int], text: str) -> list[int]:
    """The prompt as far as the last word of its last message, `text`. Empty if no token ends there."""
    if (words := _LAST_WORDS.search(text)) is None:
        return []
    ending, first = words[0].encode(errors="replace"), max(0, len(prompt) - MOST_TRAILING_TOKENS)
    pieces = [model.piece(token) for token in prompt[first:]]
    for count in range(len(pieces), 0, -1):
        if pieces[count - 1] and b"".join(pieces[:count]).endswith(ending):
            return list(prompt[: first + count])
    return []


class EndingScale:
    """A sampler that takes no token, and only notes the probability of a closing mark."""

    def __init__(self, model: Model) -> None:
        self.probability = 0.0
        self._stops = _stop_tokens(model)

    def __call__(self, context: Context, row: int) -> None:
        logits = context.logits(row)
        weights = np.exp(logits - logits.max())
        self.probability = float(weights[self._stops].sum() / weights.sum())


@lru_cache(maxsize=1)
def _stop_tokens(model: Model) -> list[int]:
    # After a letter, since some tokenizers put a space before a text's first token.
    spelled = [(mark, model.tokenize(f"a{mark}")[-1]) for mark in _STOPS]
    return sorted({model.eos, *(token for mark, token in spelled if model.piece(token) == mark.encode())})
