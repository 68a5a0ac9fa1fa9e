"""Lets a stage show its work to whoever is recording, without being handed the recorder."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Tracer = Callable[[str, dict[str, Any]], None]

tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
reply_id: ContextVar[int | None] = ContextVar("reply_id", default=None)


def trace(stage: str, **details: Any) -> None:
    """`details` are read later, on another thread, so they must not change."""
    if record := tracer.get():
        record(stage, {"reply": reply_id.get(), **details})
