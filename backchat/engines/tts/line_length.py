"""Limits how long a line may last, for voices that could otherwise go on for ever."""

from collections.abc import Callable

import regex

from backchat.errors import InputError
from backchat.pipeline.text.speakable import EMOTION_TAG
from backchat.pipeline.voice.speech import UNSPACED

# Generous, so that only a runaway reaches the cap: speech takes about 0.07 s a letter.
SPARE_SECONDS = 2.0
SECONDS_PER_CHARACTER = 0.11
SECONDS_PER_SYLLABLE_SIGN = 0.4
SECONDS_PER_TAG = 1.5

_SYLLABLE_SIGN = regex.compile(rf"[\d\p{{Hangul}}{UNSPACED}]")
_BREAKS = [regex.compile(pattern) for pattern in (r"[.!?。！？,;:，、—]\s*(?=\D)", r"\s+", r"(?s).")]


def max_seconds(text: str) -> float:
    return (
        SPARE_SECONDS
        + SECONDS_PER_CHARACTER * len(text)
        + SECONDS_PER_SYLLABLE_SIGN * len(_SYLLABLE_SIGN.findall(text))
        + SECONDS_PER_TAG * len(EMOTION_TAG.findall(text))
    )


def parts_that_fit(text: str, tokens_for: Callable[[str], int], context: int) -> list[str]:
    """`text` in pieces that each fit the context with all of their audio, cut near the middle."""
    if tokens_for(text) <= context:
        return [text]
    if len(text) < 2:
        raise InputError(f"tts.voice leaves no room for speech in tts.context ({context})")
    cuts = ([m.end() for m in rule.finditer(text, len(text) // 4, len(text) * 3 // 4)] for rule in _BREAKS)
    cut = min(next(filter(None, cuts)), key=lambda at: abs(2 * at - len(text)))
    halves = (half.strip() for half in (text[:cut], text[cut:]))
    return [part for half in halves if half for part in parts_that_fit(half, tokens_for, context)]
