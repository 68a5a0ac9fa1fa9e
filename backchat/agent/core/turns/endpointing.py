"""Endpointing: judges from a transcript and the models' scores whether the speaker has finished."""

import math
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import regex

from backchat.pipeline.chat import PunctuationOdds
from backchat.pipeline.text.word_errors import words_of
from backchat.pipeline.voice.speech import split_words

_TRAILS_OFF = regex.compile(r"(?:\.\.\.|[…,;:，、\-–—])\W*\Z")
_ASKS = regex.compile(r"[?？؟]\W*\Z")
_STOPS = regex.compile(r"[.!。！।]\W*\Z")

# Log-odds that a turn is over. They are a logistic fit to the tuning half of benchmarks/turn_set.py.
PRIOR, STOP_WEIGHT, COMMA_WEIGHT, MARK_WEIGHT, TURN_MODEL_WEIGHT = 1.85, 1.15, -0.6, 0.6, 0.5
FITTED_LANGUAGE = "en"
SURE = 1.8
DOUBTS = {-4.0: 1.0, -2.0: 0.65, 0.0: 0.56, 1.0: 0.45, SURE: 0.08, 2.8: 0.0}
"""`doubt` at some of those log-odds. It is interpolated between them."""
# Whisper puts a question mark after "Can you recommend" too, but seldom after a longer beginning.
LONG_QUESTION = 6

LONGEST_WAKE_PHRASE = 6
WAKE_LIKENESS = 0.9


def _spans(count: int, longest: int) -> Iterator[tuple[int, int]]:
    return ((a, b) for a in range(count) for b in range(a + 1, min(a + longest, count) + 1))


def _log_odds_of_end(text: str, punctuation: PunctuationOdds) -> float:
    stop, comma = (math.log(max(probability, 1e-6)) for probability in (punctuation.stop, punctuation.comma))
    has_mark = bool(_ASKS.search(text) or _STOPS.search(text))
    return PRIOR + STOP_WEIGHT * stop + COMMA_WEIGHT * comma + MARK_WEIGHT * has_mark


@dataclass(frozen=True)
class EndpointingRules:
    never_last: frozenset[str] = frozenset()
    seldom_last: frozenset[str] = frozenset()
    openers: frozenset[str] = frozenset()
    fillers: frozenset[str] = frozenset()
    backchannels: frozenset[str] = frozenset()
    stops: frozenset[str] = frozenset()
    wake_phrases: frozenset[str] = frozenset()
    asks_llm: bool = False

    @classmethod
    def of(cls, language: str, wake_words: Sequence[str] = ()) -> "EndpointingRules":
        languages = tomllib.loads(Path(__file__).with_name("endpointing.toml").read_text(encoding="utf-8"))
        kinds = {kind: frozenset(words.split()) for kind, words in languages.get(language, {}).items()}
        wake_phrases = frozenset("".join(words_of(phrase)) for phrase in wake_words)
        return cls(**kinds, wake_phrases=wake_phrases, asks_llm=language == FITTED_LANGUAGE)

    def has_wake_word(self, text: str) -> bool:
        """A wake phrase counts however it is spaced, and with a letter more or less if it is long."""
        words = split_words(text)
        runs = ("".join(words_of("".join(words[a:b]))) for a, b in _spans(len(words), LONGEST_WAKE_PHRASE))
        return any(
            get_close_matches(run.removesuffix("'s"), self.wake_phrases, 1, WAKE_LIKENESS)
            for run in runs
            if run
        )

    def is_objection(self, text: str) -> bool:
        return not self.stops.isdisjoint(words_of(text)[:1])

    def is_backchannel(self, text: str) -> bool:
        words = words_of(text)
        return len(words) <= 3 and set(words) <= self.fillers | self.backchannels

    def is_unfinished(self, text: str) -> bool:
        """Whether the words alone show that more is coming."""
        words = words_of(text)
        if not words:
            return False
        if (
            _TRAILS_OFF.search(text)
            or set(words) <= self.openers
            or "".join(words) in self.wake_phrases
            or words[-1] in self.never_last | self.fillers
        ):
            return True
        return self._ends_weakly(text) and not (_ASKS.search(text) or _STOPS.search(text))

    def may_be_finished(self, text: str) -> bool:
        """Whether a partial transcript reads as a whole sentence."""
        return bool(_ASKS.search(text) or _STOPS.search(text)) and not self.is_unfinished(text)

    def is_worth_scoring(self, text: str) -> bool:
        is_long_question = self._is_whole_question(text) and len(split_words(text)) >= LONG_QUESTION
        # On "Yes." or "What?" the LLM's score adds nothing to the recogniser's punctuation.
        is_one_word = len(split_words(text)) == 1 and bool(_STOPS.search(text))
        is_short_question = len(split_words(text)) <= 2 and bool(_ASKS.search(text))
        is_settled = self.is_unfinished(text) or is_long_question or is_one_word or is_short_question
        return self.asks_llm and bool(text) and not is_settled

    def is_conclusive(self, text: str, punctuation: PunctuationOdds | None = None) -> bool:
        """Whether the words are better evidence than the turn model, which then need not run."""
        if punctuation is None:
            return self.is_unfinished(text) or self._is_whole_question(text)
        return self.is_unfinished(text) or _log_odds_of_end(text, punctuation) >= SURE

    def doubt(self, text: str, turn_score: float | None, punctuation: PunctuationOdds | None = None) -> float:
        """From 0, when the turn is surely over, to 1, when more is surely coming.

        `turn_score` is the turn model's opinion, and `punctuation` the LLM's.
        """
        if self.is_unfinished(text):
            return 1.0
        if punctuation is None:
            return self._doubt_by_punctuation(text, turn_score)
        odds = _log_odds_of_end(text, punctuation)
        if turn_score is not None and odds < SURE:
            odds += TURN_MODEL_WEIGHT * (2 * turn_score - 1)
        return float(np.interp(odds, list(DOUBTS), list(DOUBTS.values())))

    def _doubt_by_punctuation(self, text: str, turn_score: float | None) -> float:
        """Whisper closes most fragments with a full stop, so that alone proves little."""
        if self._is_whole_question(text):
            return 0.1
        # Each row: the turn model says finished; there is no turn model; it says unfinished.
        if _ASKS.search(text):
            row = (0.35, 0.5, 1.0)
        elif self._ends_weakly(text):
            row = (0.7, 1.0, 1.0)
        else:
            row = (0.2, 0.35, 0.7) if _STOPS.search(text) else (0.3, 0.6, 0.8)
        return row[1] if turn_score is None else row[0] if turn_score >= 0.5 else row[2]

    def _is_whole_question(self, text: str) -> bool:
        """ "What?" and "Can you?" do not count, since Whisper also writes the start of a question so."""
        return bool(_ASKS.search(text)) and len(split_words(text)) >= 3 and not self._ends_weakly(text)

    def _ends_weakly(self, text: str) -> bool:
        return not self.seldom_last.isdisjoint(words_of(text)[-1:])
