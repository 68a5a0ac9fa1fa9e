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
class Improvised:
    """A duplex model said a word of its own."""

    character: str
    word: str


@dataclass(frozen=True)
class FellSilent:
    character: str


@dataclass(frozen=True)
class StartedAfresh:
    character: str
    reason: str
    steps: int


@dataclass(frozen=True)
class Trouble:
    message: str


News = Played | Improvised | FellSilent | StartedAfresh | Trouble
Report = Callable[[News], None]
