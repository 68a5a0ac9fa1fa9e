"""Internal events, finer than the public ones, for a protocol that mirrors the history item by item.

Their times are seconds into the microphone's own audio.
"""

from dataclasses import dataclass

from backchat.events import RequestId


@dataclass(frozen=True)
class SpeechStarted:
    start: float
    over_reply: bool = False
    """Whether it has paused a reply, and may yet prove to be a backchannel."""


@dataclass(frozen=True)
class SpeechConfirmed:
    """The speech is more than noise or a backchannel."""


@dataclass(frozen=True)
class WordsSettled:
    """The beginning of the open turn on which the last two transcripts agree. It seldom changes again."""

    text: str


@dataclass(frozen=True)
class IdleTimedOut:
    """Nobody spoke from `since` until `now`. The `TurnClosed` of an empty turn follows."""

    since: float
    now: float


@dataclass(frozen=True)
class TurnClosed:
    """`entry` is the turn's id in the history, or None if the speech made no turn."""

    microphone: str
    now: float
    entry: str | None = None
    text: str = ""


@dataclass(frozen=True)
class ReplyCommitted:
    """A reply has its `entry` in the history, and is no longer a draft."""

    reply: int
    character: str
    entry: str
    id: RequestId


InputSignal = SpeechStarted | SpeechConfirmed | WordsSettled | IdleTimedOut | TurnClosed
Signal = InputSignal | ReplyCommitted
