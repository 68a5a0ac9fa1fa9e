"""What a character can do besides talking, declared with JSON Schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Action:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Call:
    """`arguments` is a JSON object. In a history, `result` is what came of the call, once that is known."""

    name: str
    arguments: str
    result: str | None = None


def check_actions(actions: Sequence[Action]) -> None:
    """Raise `InputError` for a declaration that could not be honoured."""
