"""Turns a stage that hangs into one that fails."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType

from backchat.errors import BackchatError
from backchat.pipeline.scheduling.deadline import WorkPriority

LOW_PRIORITY_FACTOR = 10
"""Work of a later rank may wait long for its turn at a model that is in good health."""

_watching: ContextVar["Watchdog | None"] = ContextVar("watchdog", default=None)


def note_progress() -> None:
    """For a stage that is at work but holds its results back. Its task must end within the watched block."""
    if watchdog := _watching.get():
        watchdog.feed()


class Watchdog:
    """Breaks off its block with a `BackchatError`, once that has gone `seconds` without progress."""

    def __init__(self, stage: str, seconds: float, priority: WorkPriority = WorkPriority.FOREGROUND) -> None:
        self._stage = stage
        self._seconds = seconds if priority == WorkPriority.FOREGROUND else seconds * LOW_PRIORITY_FACTOR

    async def __aenter__(self) -> None:
        self._timeout = await asyncio.timeout(self._seconds).__aenter__()
        self._token = _watching.set(self)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        _watching.reset(self._token)
        try:
            await self._timeout.__aexit__(kind, error, trace)
        except TimeoutError:
            advice = "If it is only slow, raise runtime.timeout"
            raise BackchatError(f"{self._stage} gave nothing for {self._seconds:g} s. {advice}") from None

    def feed(self) -> None:
        if self._timeout.when() is not None:
            self._wake_in(self._seconds)

    @contextmanager
    def resting(self) -> Iterator[None]:
        """For a wait that is no stage's fault."""
        self._wake_in(None)
        yield
        self._wake_in(self._seconds)

    def _wake_in(self, seconds: float | None) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(seconds and asyncio.get_running_loop().time() + seconds)
