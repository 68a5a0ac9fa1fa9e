"""The thread that owns a model, and batching on top of it."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from backchat.errors import ModelsClosed
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.scheduling.scheduler import ComputeScheduler

T = TypeVar("T")
Item = TypeVar("Item")
MAX_RESTARTS = 3


class Preempted(Exception):
    """Raised by an `PreemptibleCall` that was stopped."""


@dataclass(frozen=True)
class PreemptibleCall(Generic[T]):
    """A call that can be broken off. `stop` may come from any thread, before, during or after `work`."""

    work: Callable[[], T]
    stop: Callable[[], None]


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    deadline: Deadline
    stop: Callable[[], None] | None = None
    result: Future[Any] = field(default_factory=Future)


class Worker:
    """The one thread that owns a model. Work that is cancelled before it starts never runs."""

    def __init__(self, name: str, compute: ComputeScheduler) -> None:
        self._compute = compute
        self._jobs: list[_Job] = []
        self._running: _Job | None = None
        self._choosing = threading.Lock()
        self._closed = False
        self._pending = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._serve, name=f"backchat-{name}", daemon=True)
        self._thread.start()

    async def run(self, work: Callable[[], T], deadline: Deadline) -> T:
        return await asyncio.wrap_future(self.post(work, deadline))

    async def run_preemptible(self, prepare: Callable[[], PreemptibleCall[T]], deadline: Deadline) -> T:
        """Work of a later rank is broken off for a pressing call and begun again, but only a few times.

        Whatever its rank, it is broken off when it is cancelled.
        """
        restarts = 0
        while True:
            attempt = prepare()
            job = _Job(attempt.work, deadline, attempt.stop if restarts < MAX_RESTARTS else None)
            try:
                result: T = await asyncio.wrap_future(self._queue(job))
                return result
            except Preempted:
                restarts += 1
            finally:
                attempt.stop()

    def post(self, work: Callable[[], T], deadline: Deadline) -> Future[T]:
        return self._queue(_Job(work, deadline))

    def close(self) -> None:
        self._closed = True
        self._pending.release()
        self._thread.join()

    def _queue(self, job: _Job) -> Future[Any]:
        if self._closed:
            raise ModelsClosed
        with self._choosing:
            self._jobs.append(job)
            if job.deadline.is_pressing():
                self._give_way()
        self._pending.release()
        return job.result

    def _give_way(self) -> bool:
        job = self._running
        if job is None or job.stop is None or job.deadline.priority == WorkPriority.FOREGROUND:
            return False
        job.stop()
        return True

    def _most_urgent(self) -> _Job:
        return min(self._jobs, key=lambda job: job.deadline.order)

    def _serve(self) -> None:
        while self._pending.acquire() and self._jobs:
            with self._compute.admit(lambda: self._most_urgent().deadline, self._give_way):
                with self._choosing:
                    job = self._running = self._most_urgent()
                    self._jobs.remove(job)
                if job.result.set_running_or_notify_cancel():
                    try:
                        job.result.set_result(job.work())
                    except Exception as error:
                        job.result.set_exception(error)
                self._running = None


class Batcher(Generic[Item, T]):
    """Hands a worker all the items that are waiting, in one call."""

    def __init__(self, worker: Worker, work: Callable[[list[Item]], list[T]]) -> None:
        self._worker = worker
        self._work = work
        self._waiting: deque[tuple[Item, Future[T]]] = deque()

    async def submit(self, item: Item, deadline: Deadline) -> T:
        result: Future[T] = Future()
        self._waiting.append((item, result))
        try:
            await asyncio.sleep(0)  # streams that woke together get into one batch
            if not result.running() and not result.done():
                self._worker.post(self._drain, deadline)
            return await asyncio.wrap_future(result)
        finally:
            result.cancel()

    def _drain(self) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        batch = [(item, result) for item, result in waiting if result.set_running_or_notify_cancel()]
        try:
            outputs = self._work([item for item, _ in batch]) if batch else []
        except Exception as error:
            for _, result in batch:
                result.set_exception(error)
        else:
            for (_, result), output in zip(batch, outputs, strict=True):
                result.set_result(output)
