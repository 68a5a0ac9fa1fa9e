"""The partial transcripts of one turn: when to ask for the next, and which words have settled."""

from dataclasses import dataclass
from itertools import takewhile

from backchat.pipeline.text.word_errors import words_of
from backchat.pipeline.voice.speech import split_words

# The least speech between one answer and the next request.
REST_SECONDS = 0.3


@dataclass
class Partials:
    """Times are seconds into the microphone's audio."""

    text: str = ""
    settled: str = ""
    """The beginning of `text` that the transcript before it had too."""
    caption: str = ""
    """The text of the last `user.partial`."""
    prefilled: str = ""
    """The words that the LLM was last asked to read."""
    _asked_at: float | None = None
    _rests_until: float = 0.0

    @property
    def whole_words(self) -> str:
        """`text` without its last word, which the end of the audio has probably cut."""
        return "".join(split_words(self.text)[:-1]).rstrip()

    def ask(self, turn_start: float, now: float) -> bool:
        """Whether to ask now. If so, no more is asked until `answer` or `cancel`."""
        is_due = self._asked_at is None and now >= max(self._rests_until, turn_start + REST_SECONDS)
        if is_due:
            self._asked_at = now
        return is_due

    def answer(self, asked_at: float, now: float) -> bool:
        """Whether this answer was awaited. A slow one earns a longer rest, so that it takes half the time."""
        if asked_at != self._asked_at:
            return False
        self._asked_at, self._rests_until = None, now + max(REST_SECONDS, now - asked_at)
        return True

    def cancel(self, now: float) -> None:
        self._asked_at, self._rests_until = None, now + REST_SECONDS

    def revise(self, text: str) -> None:
        pairs = zip(split_words(text), split_words(self.text), strict=False)
        agreed = [word for word, _ in takewhile(lambda pair: words_of(pair[0]) == words_of(pair[1]), pairs)]
        self.text, self.settled = text, "".join(agreed).rstrip()
