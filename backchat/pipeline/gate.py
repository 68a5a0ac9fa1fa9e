"""Model calls run on their own threads and, when cores are short, in order of deadline."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, TypeVar

from backchat.errors import ModelsClosed

T = TypeVar("T")
Item = TypeVar("Item")


class Rank(IntEnum):
    """Work waits for all work of an earlier rank, whatever their deadlines."""

    FOREGROUND = 0
    BACKGROUND = 1
    IDLE = 2


@dataclass
class Deadline:
    """When a stream's next result is needed, on the event loop's clock. Its owner moves it along."""

    at: float
    rank: Rank = Rank.FOREGROUND

    @classmethod
    def now(cls, rank: Rank = Rank.FOREGROUND) -> "Deadline":
        return cls(asyncio.get_running_loop().time(), rank)

    @property
    def order(self) -> tuple[Rank, float]:
        """The least is served first."""
        return self.rank, self.at

    def extend(self, seconds: float) -> None:
        """`seconds` more of speech are in hand, so the next result is needed that much later."""
        self.at = max(self.at, asyncio.get_running_loop().time()) + seconds


class Gate:
    """Admits a limited number of model calls at a time, the one needed soonest first."""

    def __init__(self, places: float = math.inf) -> None:
        self._free = places
        self._waiting: dict[threading.Event, Callable[[], Deadline]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def admit(self, deadline: Callable[[], Deadline]) -> Iterator[None]:
        """`deadline` is asked each time a place comes free, since more urgent work may have arrived."""
        admitted = threading.Event()
        with self._lock:
            self._waiting[admitted] = deadline
            self._hand_over()
        admitted.wait()
        try:
            yield
        finally:
            with self._lock:
                self._free += 1
                self._hand_over()

    def _hand_over(self) -> None:
        if self._waiting and self._free >= 1:
            soonest = min(self._waiting, key=lambda waiter: self._waiting[waiter]().order)
            del self._waiting[soonest]
            self._free -= 1
            soonest.set()


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    deadline: Deadline
    result: Future[Any]


class Worker:
    """The one thread that owns a model. Work that is cancelled before it starts never runs."""

    def __init__(self, name: str, gate: Gate) -> None:
        self._gate = gate
        self._jobs: list[_Job] = []
        self._closed = False
        self._pending = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._serve, name=f"backchat-{name}", daemon=True)
        self._thread.start()

    async def run(self, work: Callable[[], T], deadline: Deadline) -> T:
        return await asyncio.wrap_future(self.post(work, deadline))

    def post(self, work: Callable[[], T], deadline: Deadline) -> Future[T]:
        if self._closed:
            raise ModelsClosed
        result: Future[T] = Future()
        self._jobs.append(_Job(work, deadline, result))
        self._pending.release()
        return result

    def close(self) -> None:
        self._closed = True
        self._pending.release()
        self._thread.join()

    def _most_urgent(self) -> _Job:
        return min(self._jobs, key=lambda job: job.deadline.order)

    def _serve(self) -> None:
        while self._pending.acquire() and self._jobs:
            with self._gate.admit(lambda: self._most_urgent().deadline):
                job = self._most_urgent()
                self._jobs.remove(job)
                if job.result.set_running_or_notify_cancel():
                    try:
                        job.result.set_result(job.work())
                    except Exception as error:
                        job.result.set_exception(error)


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
