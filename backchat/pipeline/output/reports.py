"""What an output tells the core."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Played:
    """How far into a reply the loudspeaker has come, and how often it ran dry on the way."""

    reply: int
    seconds: float
    finished: bool = False
    underruns: int = 0


@dataclass(frozen=True)
class DuplexWord:
    """A duplex model said a word of its own."""

    character: str
    word: str


@dataclass(frozen=True)
class DuplexFellSilent:
    character: str


@dataclass(frozen=True)
class DuplexRestarted:
    character: str
    reason: str
    steps: int


@dataclass(frozen=True)
class NoticeRaised:
    message: str


@dataclass(frozen=True)
class StageFailed:
    """A model that outlives replies has failed. If it is a `character`'s output, that one's reply ends."""

    code: str
    message: str
    character: str | None = None


OutputReport = Played | DuplexWord | DuplexFellSilent | DuplexRestarted | NoticeRaised | StageFailed
Report = Callable[[OutputReport], None]
