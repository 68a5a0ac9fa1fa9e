"""Everything the core can ask for."""

from dataclasses import dataclass

from backchat.agent.history import Prompt


@dataclass(frozen=True)
class Transcribe:
    player: str
    start: float
    until: float
    hints: tuple[str, ...]


@dataclass(frozen=True)
class JudgeEnding:
    player: str
    start: float
    until: float


@dataclass(frozen=True)
class Prepare:
    """Warm the LLM for this character's next turn."""

    character: str
    prompt: Prompt


@dataclass(frozen=True)
class Generate:
    """Write and voice a reply, and hold its audio until `Play`."""

    character: str
    reply: int
    prompt: Prompt


@dataclass(frozen=True)
class Play:
    character: str
    reply: int
    at: float


@dataclass(frozen=True)
class Pause:
    character: str


@dataclass(frozen=True)
class Drop:
    """End the reply's work and throw away whatever is left of its audio."""

    character: str
    reply: int


@dataclass(frozen=True)
class Finish:
    pass


Command = Transcribe | JudgeEnding | Prepare | Generate | Play | Pause | Drop | Finish
