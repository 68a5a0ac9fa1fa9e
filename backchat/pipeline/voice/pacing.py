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
# A listener takes a longer silence for no answer, so models that would need more start at once.
LONGEST_HOLD = 10.0


class _Rate:
    """Seconds spent for each unit of output."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: float) -> None:
        self._seconds, self._units = self._seconds + seconds, self._units + units

    @property
    def mean(self) -> float:
        return self._seconds / self._units if self._units else 0.0


class ReplyPace:
    """The times are on the clock, so they include waiting for cores that others are using."""

    def __init__(self, clock: Callable[[], float], buffer_seconds: float, is_early: bool = False) -> None:
        """An early draft runs only in idle time, so its time does not count until `promote`."""
        self._clock = clock
        self._buffer_seconds = buffer_seconds
        self._counted_from = float("inf") if is_early else clock()
        self._first_clause = _Rate()
        """The LLM's time for each character. Later, it also waits for the voice and the loudspeaker."""
        self._in_model = 0.0
        """The same by the LLM's own account, without any waiting."""
        self._clause_start = _Rate()
        """From a clause to its first audio, for each character."""
        self._clause_rest = _Rate()
        """For each second of audio after a clause's first piece."""
        self._voicing = _Rate()
        """For each second of any audio."""
        self._characters = 0
        self._has_clause = False
        self._written_at = self._voiced_at = 0.0
        self._unvoiced: deque[tuple[float, str]] = deque()
        self._seconds_made = 0.0
        self._seconds_begun = 0.0
        """The length of the clauses whose first piece has come."""
        self._started_at: float | None = None

    def promote(self) -> None:
        self._counted_from = self._clock()

    def start(self) -> None:
        """The audio may play from now on."""
        self._started_at = self._clock()

    @property
    def has_started(self) -> bool:
        return self._started_at is not None

    def note_text(self, text: str, generation_seconds: float) -> None:
        now = self._clock()
        if self._characters and not self._has_clause and self._written_at >= self._counted_from:
            self._first_clause.add(now - self._written_at, len(text))
        self._written_at, self._characters = now, self._characters + len(text)
        self._in_model = generation_seconds / max(1, self._characters)

    def note_clause(self, text: str) -> None:
        self._has_clause = True
        self._unvoiced.append((self._clock(), text))

    def note_speech(self, speech: Speech) -> None:
        now, seconds, began = self._clock(), speech.audio.seconds, self._voiced_at
        if speech.text:
            began = max(began, self._unvoiced.popleft()[0] if self._unvoiced else now)
            length = speech.words[-1].end if speech.words else len(speech.text) / CHARACTERS_PER_SECOND
            self._seconds_begun = self._seconds_made + length
        took = now - max(began, self._counted_from)
        if took >= 0 and self._seconds_made < self._buffer_seconds:  # beyond that, playback sets the pace
            self._voicing.add(took, seconds)
            if speech.text:
                self._clause_start.add(took, len(speech.text) + CLAUSE_OVERHEAD)
            else:
                self._clause_rest.add(took, seconds)
        self._voiced_at = now
        self._seconds_made += seconds
        self._seconds_begun = max(self._seconds_begun, self._seconds_made)

    @property
    def may_start(self) -> bool:
        """Whether the rest of the reply is expected to keep ahead of playback, or waiting cannot help."""
        factor = self._real_time_factor
        shortfall = min(max(0.0, SPEED_MARGIN * factor - 1) * EXPECTED_SECONDS, self._buffer_seconds)
        if self._seconds_made >= self._buffer_seconds or factor * shortfall > LONGEST_HOLD:
            return True
        next_clause = SHORTEST_CLAUSE * self._writing + self._time_to_voice(SHORTEST_CLAUSE)
        return self._seconds_made >= shortfall and self._seconds_begun >= DELAY_MARGIN * next_clause

    def is_clause_due(self, length: int) -> bool:
        """Whether a clause of so many characters cannot wait for more."""
        # Models that are slower than speech pause in any case, and that sounds best between sentences.
        if self._started_at is None or length < SHORTEST_CLAUSE or self._real_time_factor >= 1:
            return False
        queued = sum(len(text) for _, text in self._unvoiced) / CHARACTERS_PER_SECOND
        runs_out = max(self._started_at, self._counted_from) + self._seconds_begun + queued
        backlog = (self._seconds_begun - self._seconds_made + queued) * self._voicing.mean
        next_word = CLAUSE_OVERHEAD * self._writing
        return self._clock() + DELAY_MARGIN * (backlog + next_word + self._time_to_voice(length)) >= runs_out

    @property
    def _writing(self) -> float:
        return max(self._first_clause.mean, self._in_model)

    @property
    def _real_time_factor(self) -> float:
        """Seconds of work for a second of speech. The two models may share their cores, so they add up."""
        return CHARACTERS_PER_SECOND * self._writing + (self._clause_rest.mean or self._voicing.mean)

    def _time_to_voice(self, length: int) -> float:
        return (length + CLAUSE_OVERHEAD) * self._clause_start.mean
