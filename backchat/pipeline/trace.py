"""Lets a stage send trace data to the active recorder, through a context variable."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Tracer = Callable[[str, dict[str, Any]], None]

tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
reply_id: ContextVar[int | None] = ContextVar("reply_id", default=None)


def trace(stage: str, **details: Any) -> None:
    """Record `details`, if tracing is on. They must not change afterwards: another thread reads them."""
    if record := tracer.get():
        record(stage, {"reply": reply_id.get(), **details})
