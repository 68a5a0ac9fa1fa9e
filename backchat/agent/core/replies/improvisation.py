"""A reply that a duplex model begins by itself, known only word by word as it is said."""

from dataclasses import dataclass, field
from itertools import pairwise

from backchat.agent.core.replies.timed_text import TimedText
from backchat.agent.messages.commands import ReportPlayback
from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND


@dataclass
class Improvisation:
    id: int
    started_at: float
    words: list[tuple[float, str]] = field(default_factory=list)
    """Each with its start, in seconds into the reply."""
    report: ReportPlayback | None = None

    @property
    def text(self) -> str:
        return " ".join(word for _, word in self.words)

    def timed(self) -> TimedText:
        """A word lasts until the next begins, and the last one as long as its spelling suggests."""
        timed, (_, last_word) = TimedText(), self.words[-1]
        for (start, word), (end, _) in pairwise(self.words):
            timed.add_speech(end - start, word, ())
        timed.add_speech(len(last_word) / CHARACTERS_PER_SECOND, last_word, ())
        timed.complete = True
        return timed
