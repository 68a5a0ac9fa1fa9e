"""What a transcript, and the turn model's opinion, say about whether the speaker has finished."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import regex

from backchat.pipeline.speech import split_words

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}']+")
_TRAILS_OFF = regex.compile(r"(?:\.\.\.|[…,;:，、\-–—])\W*\Z")
_ASKS = regex.compile(r"[?？؟]\W*\Z")
_STOPS = regex.compile(r"[.!。！।]\W*\Z")
LONGEST_WAKE_PHRASE = 6
WAKE_LIKENESS = 0.9


def _spans(count: int, longest: int) -> Iterator[tuple[int, int]]:
    return ((a, b) for a in range(count) for b in range(a + 1, min(a + longest, count) + 1))


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("’", "'"))


@dataclass(frozen=True)
class Cues:
    never_last: frozenset[str] = frozenset()
    seldom_last: frozenset[str] = frozenset()
    openers: frozenset[str] = frozenset()
    fillers: frozenset[str] = frozenset()
    murmurs: frozenset[str] = frozenset()
    stops: frozenset[str] = frozenset()
    wake_phrases: frozenset[str] = frozenset()

    @classmethod
    def of(cls, language: str, wake_words: Sequence[str] = ()) -> "Cues":
        languages = tomllib.loads(Path(__file__).with_name("cues.toml").read_text(encoding="utf-8"))
        kinds = {kind: frozenset(words.split()) for kind, words in languages.get(language, {}).items()}
        return cls(**kinds, wake_phrases=frozenset("".join(words_of(phrase)) for phrase in wake_words))

    def wakes(self, text: str) -> bool:
        """A wake phrase counts however it is spaced, and with a letter more or less if it is long."""
        words = split_words(text)
        runs = ("".join(words_of("".join(words[a:b]))) for a, b in _spans(len(words), LONGEST_WAKE_PHRASE))
        return any(
            get_close_matches(run.removesuffix("'s"), self.wake_phrases, 1, WAKE_LIKENESS)
            for run in runs
            if run
        )

    def objects(self, text: str) -> bool:
        return not self.stops.isdisjoint(words_of(text)[:1])

    def is_murmur(self, text: str) -> bool:
        words = words_of(text)
        return len(words) <= 3 and set(words) <= self.fillers | self.murmurs

    def dangles(self, text: str) -> bool:
        """Whether the words themselves promise more."""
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

    def settles_it(self, text: str) -> bool:
        """Whether the words are better evidence than the turn model, which then need not run."""
        return self.dangles(text) or self._is_whole_question(text)

    def doubt(self, text: str, finished: float | None) -> float:
        """From 0, when the turn is surely over, to 1, when more is surely coming.

        Whisper closes most fragments with a full stop, so that alone proves little.
        """
        if self.dangles(text):
            return 1.0
        if self._is_whole_question(text):
            return 0.1
        # Each row: the turn model says finished; there is no turn model; it says unfinished.
        if _ASKS.search(text):
            row = (0.35, 0.5, 1.0)
        elif self._ends_weakly(text):
            row = (0.7, 1.0, 1.0)
        else:
            row = (0.2, 0.35, 0.7) if _STOPS.search(text) else (0.3, 0.6, 0.8)
        return row[1] if finished is None else row[0] if finished >= 0.5 else row[2]

    def _is_whole_question(self, text: str) -> bool:
        """Not "What?" or "Can you?": that is also how Whisper writes the beginning of one."""
        return bool(_ASKS.search(text)) and len(split_words(text)) >= 3 and not self._ends_weakly(text)

    def _ends_weakly(self, text: str) -> bool:
        return not self.seldom_last.isdisjoint(words_of(text)[-1:])
