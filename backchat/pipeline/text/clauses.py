"""Splits streaming text into clauses for synthesis: a short first clause, then sentences."""

from collections.abc import AsyncIterator, Callable
from functools import partial

import regex

from backchat.pipeline.channel import Bound
from backchat.pipeline.graph import Flow
from backchat.pipeline.text.speakable import make_speakable

TEXT_BOUND = Bound(8)
MAX_CLAUSE_CHARS = 300
# A clause may be GROWTH times as long as all before it, or MIN_CLAUSE_LIMIT characters if that is more,
# because it must be generated and synthesised while they play.
GROWTH = 3
MIN_CLAUSE_LIMIT = 50

_CLOSERS = r"\"'”’»)」』）"
# Each pattern ends at a split point, and looks ahead at the one character that has just arrived.
_SENTENCE_END = regex.compile(
    rf"(?r)(?:[.!?…؟][{_CLOSERS}]* (?=\S\Z)|[。！？।॥][{_CLOSERS}]* ?(?=[^{_CLOSERS}。！？]\Z))"
)
_PAUSE = regex.compile(rf"(?r)(?:[,;:،][{_CLOSERS}]* | [-–] |[—，；：、])(?=.)")
_NOT_AN_END = regex.compile(
    r"""(?x) (?:
        \b(?:Mr|Mrs|Ms|Mx|Dr|Prof|St|Mt|Sr|Jr|Gen|Col|Capt|Lt|Sgt|Cpl|Maj|Cmdr|Adm|Rev|Hon|Gov|Sen|Rep|Pres
            |Fr|Hr|Mme|Mlle|Sra|Dra|vs|cf|approx|bzw|ca|ggf|usw)\.\ \S         # a title
      | (?:\b\p{L}{1,2}\.\p{L}|(?<![\w'’])(?!I\.)\p{L})\.\ \S                  # p.m., Ph.D., an initial
      | \A\d{1,3}\.\ \S                                                        # a list's number
      | \b(?:No|Nr|Fig|Vol|Ch|Art|pp|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.\ \d
      | (?:\b(?:etc|Inc|Ltd|Co|Corp|Ave|Rd|Blvd|oz|lbs?|ft|min|hrs?|tsp|tbsp)\.|\.\.|…|[!?]["”'’)])\ \p{Ll}
    ) \Z"""
)
# A word that belongs with the next one, so that a split after it would sound wrong.
_NO_SPLIT_AFTER = regex.compile(
    r"(?i)\W*(?:an?|the|my|your|his|her|its|our|their|of|to|in|on|at|by|for|from|with|as|and|or|but|if|that"
    r"|very|not|no|i|\S*\d|\S+\.)"
)
_HAS_WORDS = regex.compile(r"[\p{L}\p{N}]")
_STRAY_PUNCTUATION = regex.compile(r"\A(?:[,;:!?…]|\.(?!\d)|\s)+|\s+(?=[,.;:!?]+(?:\s|\Z))")


IsDue = Callable[[int], bool]
"""Whether a clause of so many characters must go to the voice now, finished or not."""


def never_due(length: int) -> bool:
    return False


class ClauseSplitter:
    """Splits text incrementally. With `first_clause_words` at 0, it returns whole sentences only."""

    def __init__(self, first_clause_words: int, is_due: IsDue = never_due) -> None:
        self._is_due = is_due
        self._first_clause_words = first_clause_words
        self._emitted_chars = 0
        self._text = ""

    def feed(self, piece: str) -> list[str]:
        clauses = []
        for character in piece:
            if character == "\n":
                clauses += self.flush()
            elif not character.isspace():
                self._text += character
                if cut := self._find_cut():
                    clauses += self._take(cut)
            elif self._text and not self._text.endswith(" "):
                self._text += " "
        if self._first_clause_words and self._is_due(len(self._text)) and (cut := self._forced_cut()):
            clauses += self._take(cut)
        return clauses

    def flush(self) -> list[str]:
        return self._take(len(self._text))

    def _take(self, cut: int) -> list[str]:
        clause, self._text = _STRAY_PUNCTUATION.sub("", self._text[:cut]).strip(), self._text[cut:].lstrip()
        if not _HAS_WORDS.search(clause):
            return []
        self._emitted_chars += len(clause)
        return [clause]

    def _find_cut(self) -> int | None:
        text = self._text
        if (end := _SENTENCE_END.search(text)) and not _NOT_AN_END.search(text):
            return end.end()
        limit = MAX_CLAUSE_CHARS
        if self._first_clause_words:
            if self._emitted_chars:
                limit = min(max(MIN_CLAUSE_LIMIT, GROWTH * self._emitted_chars), limit)
            elif cut := self._first_cut():
                return cut
        if len(text) <= limit:
            return None
        last_resort = len(text) - 1 if len(text) > MAX_CLAUSE_CHARS else None
        return self._forced_cut() or last_resort

    def _forced_cut(self) -> int | None:
        text = self._text
        if pause := _PAUSE.search(text, pos=len(text) // 4):
            return pause.end()
        return self._between_words(len(text.split()) // 2, words_after=2)

    def _first_cut(self) -> int | None:
        if pause := _PAUSE.search(self._text):
            return pause.end()
        if self._text[-2:-1] == " " and self._text.count(" ") >= self._first_clause_words:
            return self._between_words(at_least=self._first_clause_words - 1)
        return None

    def _between_words(self, at_least: int, words_after: int = 1) -> int | None:
        """Find the last good split point with `at_least` words before it and `words_after` after it."""
        words = self._text.split(" ")[:-words_after]
        while len(words) >= max(1, at_least):
            if not _NO_SPLIT_AFTER.fullmatch(words[-1]):
                return len(" ".join(words))
            words.pop()
        return None


async def split_clauses(
    pieces: AsyncIterator[str], first_clause_words: int, is_due: IsDue = never_due
) -> AsyncIterator[str]:
    splitter = ClauseSplitter(first_clause_words, is_due)
    async for piece in pieces:
        for clause in splitter.feed(piece):
            yield clause
    for clause in splitter.flush():
        yield clause


def clauses_of(text: Flow[str], first_clause_words: int, is_due: IsDue = never_due) -> Flow[str]:
    """Clean an LLM's raw text and split it into clauses for the voice."""
    return text.through(make_speakable, TEXT_BOUND).through(
        partial(split_clauses, first_clause_words=first_clause_words, is_due=is_due)
    )
