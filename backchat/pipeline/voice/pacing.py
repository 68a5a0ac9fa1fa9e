"""Keeps a reply from stalling, by measuring how fast its LLM and its voice are running just now.

It decides two things: when the reply has enough audio to start, and when a clause must go to the voice
unfinished, because the audio before it is running out.
"""

from collections import deque
from collections.abc import Callable

from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, Speech

SHORTEST_CLAUSE = 20
"""In characters. No clause is cut shorter to save time."""
# A voice takes as long to begin any clause as it takes for this many more characters.
CLAUSE_OVERHEAD = 10
# Margins on the measurements: for the wait for one clause, and for the speed over a whole reply.
DELAY_MARGIN, SPEED_MARGIN = 1.5, 1.25
# The length of a reply is not known at its start. This is a long one, in seconds.
EXPECTED_SECONDS = 10.0


class _Ratio:
    """Seconds spent for each unit of output."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: float) -> None:
        self._seconds, self._units = self._seconds + seconds, self._units + units

    def __float__(self) -> float:
        return self._seconds / self._units if self._units else 0.0


class ReplyPace:
    """The times are on the clock, so they include waiting for cores that others are using."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._writing = _Ratio()
        """For each character."""
        self._clause_start = _Ratio()
        """From a clause to its first audio, for each character."""
        self._clause_rest = _Ratio()
        """For each second of audio after a clause's first piece."""
        self._voicing = _Ratio()
        """For each second of any audio."""
        self._written_at: float | None = None
        self._voiced_at = 0.0
        self._unvoiced: deque[tuple[float, str]] = deque()
        self._is_measuring_llm = True
        self._seconds_made = 0.0
        self._seconds_begun = 0.0
        """The length of the clauses whose first piece has come."""
        self._started_at: float | None = None

    def note_text(self, text: str) -> None:
        now = self._clock()
        if self._written_at is not None and self._is_measuring_llm:
            self._writing.add(now - self._written_at, len(text))
        self._written_at = now

    def note_clause(self, text: str) -> None:
        self._is_measuring_llm = False  # from here on it may be waiting for the voice, or for the loudspeaker
        self._unvoiced.append((self._clock(), text))

    def note_speech(self, speech: Speech) -> None:
        now, seconds = self._clock(), speech.audio.seconds
        if speech.text:
            written_at = self._unvoiced.popleft()[0] if self._unvoiced else now
            took = now - max(written_at, self._voiced_at)
            length = speech.words[-1].end if speech.words else len(speech.text) / CHARACTERS_PER_SECOND
            self._seconds_begun = self._seconds_made + length
        else:
            took = now - self._voiced_at
        if not self.has_started:
            self._voicing.add(took, seconds)
            if speech.text:
                self._clause_start.add(took, len(speech.text) + CLAUSE_OVERHEAD)
            else:
                self._clause_rest.add(took, seconds)
        self._voiced_at = now
        self._seconds_made += seconds
        self._seconds_begun = max(self._seconds_begun, self._seconds_made)

    def start(self) -> None:
        """The audio may play from now on."""
        self._started_at = self._clock()

    def postpone(self) -> None:
        """The audio has not begun to play after all."""
        if self.has_started:
            self.start()

    @property
    def has_started(self) -> bool:
        return self._started_at is not None

    @property
    def can_play_through(self) -> bool:
        """Whether the rest of the reply is expected to keep ahead of playback, if that began now."""
        shortfall = max(0.0, SPEED_MARGIN * self._real_time_factor - 1) * EXPECTED_SECONDS
        next_clause = SHORTEST_CLAUSE * float(self._writing) + self._time_to_voice(SHORTEST_CLAUSE)
        return self._seconds_made >= shortfall and self._seconds_begun >= DELAY_MARGIN * next_clause

    def is_clause_due(self, length: int) -> bool:
        """Whether a clause of so many characters cannot wait for more."""
        # Models that are slower than speech pause in any case, and that sounds best between sentences.
        if self._started_at is None or length < SHORTEST_CLAUSE or self._real_time_factor >= 1:
            return False
        queued = sum(len(text) for _, text in self._unvoiced) / CHARACTERS_PER_SECOND
        unmade = self._seconds_begun - self._seconds_made + queued
        next_word = CLAUSE_OVERHEAD * float(self._writing)
        needed = unmade * float(self._voicing) + next_word + self._time_to_voice(length)
        return self._clock() + DELAY_MARGIN * needed >= self._started_at + self._seconds_begun + queued

    @property
    def _real_time_factor(self) -> float:
        """Seconds of work for a second of speech. The two models may share their cores, so they add up."""
        voice = float(self._clause_rest) or float(self._voicing)
        return CHARACTERS_PER_SECOND * float(self._writing) + voice

    def _time_to_voice(self, length: int) -> float:
        return (length + CLAUSE_OVERHEAD) * float(self._clause_start)
