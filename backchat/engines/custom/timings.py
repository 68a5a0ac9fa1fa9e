"""Checks the word times and visemes that a custom voice gives."""

import math
from collections.abc import Iterable
from dataclasses import astuple
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from backchat.errors import InputError
from backchat.pipeline.voice.speech import Viseme, Word, split_words

VISEMES = ("sil", "PP", "FF", "TH", "DD", "kk", "CH", "SS", "nn", "RR", "aa", "E", "ih", "oh", "ou")


def checked_words(given: Iterable[Any], clause: str, label: str) -> tuple[Word, ...]:
    """The clause's own words, at the times given. The history is made of them, so they must spell it."""
    try:
        rows = [astuple(word) if isinstance(word, Word) else word for word in given]
        timed = [Word(str(text), _seconds(start), _seconds(end)) for text, start, end in rows]
    except (TypeError, ValueError):
        raise InputError(f"{label} gave words that are not (text, start, end), in seconds") from None
    words = split_words(clause)
    if not timed:
        return ()
    if len(timed) == len(words):
        return tuple(Word(text, word.start, word.end) for text, word in zip(words, timed, strict=True))
    # The voice split the clause differently, as in "42" and "forty two": match them by position in the text.
    spoken = list(accumulate((len(word.text.strip()) + 1 for word in timed), initial=0))
    written = np.array(list(accumulate(map(len, words), initial=0))) * spoken[-1] / len(clause)
    edges = np.interp(written, spoken, [*(word.start for word in timed), timed[-1].end]).tolist()
    return tuple(Word(text, *span) for text, span in zip(words, pairwise(edges), strict=True))


def checked_visemes(given: Iterable[Any], label: str) -> tuple[Viseme, ...]:
    try:
        rows = [astuple(cue) if isinstance(cue, Viseme) else cue for cue in given]
        return tuple(Viseme(_seconds(at), VISEMES[VISEMES.index(name)]) for at, name in rows)
    except (TypeError, ValueError):
        raise InputError(
            f"{label} gave visemes that are not (seconds, name), with a name from {' '.join(VISEMES)}"
        ) from None


def _seconds(value: Any) -> float:
    if not 0 <= (seconds := float(value)) < math.inf:
        raise ValueError(value)
    return seconds
