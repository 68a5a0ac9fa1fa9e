"""Finer news than the public events, for a protocol that mirrors the conversation item by item."""

from dataclasses import dataclass

from backchat.events import RequestId


@dataclass(frozen=True)
class SpeechStarted:
    """`start` is counted in the microphone's own audio, as is `TurnClosed.now`."""

    start: float


@dataclass(frozen=True)
class SpeechConfirmed:
    """The speech is more than noise or a murmur."""


@dataclass(frozen=True)
class TurnClosed:
    """`entry` is its place in the history, or None if it made no turn."""

    microphone: str
    now: float
    entry: str | None = None
    text: str = ""


@dataclass(frozen=True)
class ReplyCommitted:
    reply: int
    character: str
    entry: str
    id: RequestId


Signal = SpeechStarted | SpeechConfirmed | TurnClosed | ReplyCommitted
