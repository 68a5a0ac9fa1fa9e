"""The words of one reply, laid out in time, so that any moment of playback maps to a place in the text."""

from collections.abc import Sequence
from dataclasses import dataclass

from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, Word, join_clauses, spread_words


@dataclass
class TimedClause:
    text: str
    at: float
    timings: tuple[Word, ...]
    seconds: float = 0.0


class TimedText:
    def __init__(self, written: Sequence[str] = ()) -> None:
        self.written = list(written)
        self.lines: list[TimedClause] = []
        self.seconds = 0.0
        self.complete = False

    @property
    def text(self) -> str:
        """All that is to be spoken, including clauses that the voice has not reached."""
        voiced = [line.text for line in self.lines]
        return join_clauses(self.written if len(self.written) > len(voiced) else voiced)

    def add_speech(self, seconds: float, text: str, words: tuple[Word, ...]) -> None:
        if text:
            self.lines.append(TimedClause(text, self.seconds, words))
        if self.lines:
            self.lines[-1].seconds += seconds
        self.seconds += seconds

    def heard(self, played: float) -> str:
        """The text up to the last word of which at least half has sounded."""
        return join_clauses(
            [
                "".join(w.text for w in self._words(line) if line.at + (w.start + w.end) / 2 < played).strip()
                for line in self.lines
            ]
        )

    def word_start(self, played: float) -> float:
        """Where the word that was sounding at `played` begins."""
        starts = (line.at + word.start for line in self.lines for word in self._words(line))
        return max((start for start in starts if start <= played), default=0.0)

    def _words(self, line: TimedClause) -> tuple[Word, ...]:
        if line.timings:
            return line.timings
        # A streaming voice may still be in the middle of the last line.
        growing = line is self.lines[-1] and not self.complete
        expected = len(line.text) / CHARACTERS_PER_SECOND if growing else 0
        return spread_words(line.text, max(line.seconds, expected))
