"""Who a character is, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from backchat.pipeline.chat import PLAIN, GenerationOptions

Medium = Literal["speech", "captions", "text"]
"""A reply is spoken; or cut into the clauses that would be spoken; or passed on just as the LLM wrote it."""


@dataclass(frozen=True)
class Persona:
    instructions: str = ""
    name: str = ""
    """What others call it. Only a character in a game has one."""
    voice: str | None = None
    speed: float = 1.0
    lexicon: dict[str, str] = field(default_factory=dict)
    medium: Medium = "speech"
    options: GenerationOptions = PLAIN
    awaits_results: bool = False
    """Whether every action is sure to get a result, which the conversation then waits for."""
    background: bool = False
    """Whether what it says to no player gives way to all other work."""
