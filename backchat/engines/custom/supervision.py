"""Runs a custom engine's code in a task of its own, so that it cannot hang or cancel its caller."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Generic, Self, TypeVar

from backchat.errors import BackchatError, InputError, PromptTooLong, describe, first_cause
from backchat.pipeline.channel import Bound, Channel
from backchat.pipeline.scheduling.deadline import WorkPriority
from backchat.pipeline.scheduling.watchdog import Watchdog

T = TypeVar("T")

CLEANUP_SECONDS = 0.5
"""How long a cancelled engine is waited for. After that its task is left to end by itself."""

_abandoned: set[asyncio.Task[None]] = set()


def engine_error(label: str, error: BaseException, verb: str = "failed") -> BackchatError:
    """`error`, with the engine's name. An `InputError` stays one, so the exit status is kept."""
    cause = first_cause(error)
    if isinstance(cause, PromptTooLong) or (isinstance(cause, BackchatError) and label in str(cause)):
        return cause
    named = (InputError if isinstance(cause, InputError) else BackchatError)(
        f"{label} {verb}: {describe(cause)}"
    )
    named.__cause__ = cause
    return named


class Supervised(Generic[T]):
    """An engine's results. Waiting for one raises `BackchatError` if the engine fails or stalls."""

    def __init__(self, label: str, seconds: float, priority: WorkPriority) -> None:
        self._label = label
        self._seconds = seconds
        self._priority = priority
        self._results: Channel[T] = Channel(Bound(1))
        self._error: BackchatError | None = None
        self.stopped = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        async with Watchdog(self._label, self._seconds, self._priority):
            async for result in self._results:
                return result
        raise self._error or StopAsyncIteration

    async def run(self, source: AsyncGenerator[T, None]) -> None:
        try:
            async with aclosing(source):
                async for result in source:
                    if self.stopped:  # the engine swallowed its cancellation
                        return
                    await self._results.send(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._error = engine_error(self._label, error)
        finally:
            self._results.close()


@asynccontextmanager
async def supervise(
    source: AsyncGenerator[T, None], label: str, seconds: float, priority: WorkPriority
) -> AsyncIterator[Supervised[T]]:
    """Run `source` a little ahead of its reader. Leaving the block cancels and closes it."""
    results: Supervised[T] = Supervised(label, seconds, priority)
    task = asyncio.create_task(results.run(source))
    try:
        yield results
    finally:
        results.stopped = True
        if task.cancel():
            _abandoned.add(task)  # the event loop keeps only a weak reference
            task.add_done_callback(_abandoned.discard)
            await asyncio.wait([task], timeout=CLEANUP_SECONDS)


async def supervised_call(
    call: Callable[[], Awaitable[T]], label: str, seconds: float, priority: WorkPriority
) -> T:
    async def once() -> AsyncGenerator[T, None]:
        yield await call()

    async with supervise(once(), label, seconds, priority) as results:
        return await anext(results)
