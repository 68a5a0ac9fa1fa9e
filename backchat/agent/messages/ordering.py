"""Where a piece of work goes among a session's commands."""

from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any

Step = Callable[[], Coroutine[Any, Any, None] | None]
"""A piece of work. If it returns a coroutine, it keeps its place until that has ended."""


@dataclass(frozen=True)
class Ordering:
    """A step waits for earlier steps that name the same character, scene or microphone."""

    characters: Collection[str]
    scene: str | None = None
    microphone: str | None = None
    """Its later audio waits for the step."""
    flushes: bool = False
    """The audio of `microphone` is pushed through to its last sample first."""
    awaits_turns: bool = False
    """The step would discard an open turn, so it first lets the models decide if a pause has ended one."""
    holds_audio: bool = False
    """All later audio for `characters` waits for the step."""
    silences: bool = False
    """The characters are silent while the step waits."""
    size: int = 0
    """The bytes that the step keeps in memory while it waits."""
