"""The reports that an audio output sends to the core."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Played:
    """The playback position in a reply, and the number of underruns so far."""

    reply: int
    seconds: float
    finished: bool = False
    underruns: int = 0


@dataclass(frozen=True)
class DuplexWord:
    """A duplex model said a word that was not forced."""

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
    """A long-running model failed. If it is the output of a `character`, that character's reply ends."""

    code: str
    message: str
    character: str | None = None


OutputReport = Played | DuplexWord | DuplexFellSilent | DuplexRestarted | NoticeRaised | StageFailed
Report = Callable[[OutputReport], None]
