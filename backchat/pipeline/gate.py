"""Model calls run on their own threads and, when cores are short, in order of deadline."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, Generic, TypeVar

from backchat.errors import ModelsClosed

T = TypeVar("T")
Item = TypeVar("Item")

# With more speech than this in hand, a stream can wait for the longest clause and still be on time.
PRESSING_SECONDS = 3.0
MOST_RESTARTS = 3
RECHECK_SECONDS = 0.01
HANDOVER_SECONDS = 0.01
"""Time enough for one stage's result to become the next stage's call."""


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
    hands_over: bool = False
    """Until it is extended, any result may be the one that a more urgent stage is waiting for."""

    @classmethod
    def now(cls, rank: Rank = Rank.FOREGROUND) -> "Deadline":
        return cls(asyncio.get_running_loop().time(), rank)

    @property
    def order(self) -> tuple[Rank, float]:
        """The least is served first."""
        return self.rank, self.at

    def is_pressing(self) -> bool:
        """Whether a player would notice a wait. For any thread: asyncio's clock is the monotonic one."""
        return self.rank == Rank.FOREGROUND and self.at < time.monotonic() + PRESSING_SECONDS

    def is_overdue(self) -> bool:
        """Whether a player is waiting already."""
        return self.rank == Rank.FOREGROUND and self.at <= time.monotonic()

    def extend(self, seconds: float) -> None:
        """`seconds` more of speech are in hand, so the next result is needed that much later."""
        self.at = max(self.at, asyncio.get_running_loop().time()) + seconds
        self.hands_over = False


class GivenUp(Exception):
    """Raised by an `Attempt` that was stopped."""


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """A call that can be broken off. `stop` may come from any thread, before, during or after `work`."""

    work: Callable[[], T]
    stop: Callable[[], None]


@dataclass(eq=False)
class _Caller:
    deadline: Callable[[], Deadline]
    give_way: Callable[[], bool]
    arrived: float = field(default_factory=time.monotonic)
    admitted: threading.Event = field(default_factory=threading.Event)
    pressing: bool = False
    overdue: bool = False
    entered: float = math.inf
    left: float = math.inf


class Gate:
    """Admits a limited number of model calls at a time, the one needed soonest first.

    A pressing call's place is kept from later ranks for `linger` seconds after it, since its stream's next
    call is on its way. That no longer holds back a call that has waited for `patience` seconds. An
    overdue call's place is also kept, for a moment, from streams that still have speech in hand.
    """

    _inside_any: ClassVar[set[_Caller]] = set()

    def __init__(self, places: float = math.inf, linger: float = 0.05, patience: float = 3.0) -> None:
        self._places = places
        self._linger = linger
        self._patience = patience
        self._waiting: list[_Caller] = []
        self._inside: list[_Caller] = []
        self._kept_for: list[_Caller] = []
        self._lock = threading.Lock()

    @classmethod
    def longest_call(cls) -> float:
        """For how many seconds the oldest model call in this process has been running."""
        now = time.monotonic()
        return max((now - caller.entered for caller in cls._inside_any.copy()), default=0.0)

    @contextmanager
    def admit(
        self, deadline: Callable[[], Deadline], give_way: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """`deadline` is asked again and again during the wait, since more urgent work may have arrived.

        `give_way` is called when a pressing call has no place, and says whether this one will break off.
        """
        caller = _Caller(deadline, give_way)
        with self._lock:
            self._waiting.append(caller)
            self._hand_over()
        while not caller.admitted.wait(RECHECK_SECONDS):
            with self._lock:
                self._hand_over()
        self._inside_any.add(caller)
        try:
            yield
        finally:
            self._inside_any.remove(caller)
            with self._lock:
                self._inside.remove(caller)
                if caller.pressing:
                    caller.left = time.monotonic()
                    self._kept_for.append(caller)
                self._hand_over()

    def _hand_over(self) -> None:
        now = time.monotonic()
        self._kept_for = [caller for caller in self._kept_for if now < caller.left + self._linger]
        queue = [(caller.deadline(), caller) for caller in self._waiting]
        could_give_way = iter(self._inside.copy())
        for deadline, caller in sorted(queue, key=lambda entry: entry[0].order):
            if self._places - len(self._inside) - self._kept_from(caller, deadline, now) >= 1:
                caller.pressing, caller.overdue = deadline.is_pressing(), deadline.is_overdue()
                if caller.pressing:
                    del self._kept_for[:1]
                self._waiting.remove(caller)
                caller.entered = now
                self._inside.append(caller)
                caller.admitted.set()
            elif deadline.is_pressing():
                any(other.give_way() for other in could_give_way)

    def _kept_from(self, caller: _Caller, deadline: Deadline, now: float) -> int:
        if deadline.is_overdue() or now - caller.arrived > self._patience:
            return 0
        if deadline.rank > Rank.FOREGROUND:
            return len(self._kept_for)
        return sum(other.overdue and now < other.left + HANDOVER_SECONDS for other in self._kept_for)


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    deadline: Deadline
    stop: Callable[[], None] | None = None
    result: Future[Any] = field(default_factory=Future)


class Worker:
    """The one thread that owns a model. Work that is cancelled before it starts never runs."""

    def __init__(self, name: str, gate: Gate) -> None:
        self._gate = gate
        self._jobs: list[_Job] = []
        self._running: _Job | None = None
        self._choosing = threading.Lock()
        self._closed = False
        self._pending = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._serve, name=f"backchat-{name}", daemon=True)
        self._thread.start()

    async def run(self, work: Callable[[], T], deadline: Deadline) -> T:
        return await asyncio.wrap_future(self.post(work, deadline))

    async def run_giving_way(self, prepare: Callable[[], Attempt[T]], deadline: Deadline) -> T:
        """Work of a later rank is broken off for a pressing call and begun again, but only a few times.

        Whatever its rank, it is broken off when it is cancelled.
        """
        restarts = 0
        while True:
            attempt = prepare()
            job = _Job(attempt.work, deadline, attempt.stop if restarts < MOST_RESTARTS else None)
            try:
                result: T = await asyncio.wrap_future(self._queue(job))
                return result
            except GivenUp:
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
        if job is None or job.stop is None or job.deadline.rank == Rank.FOREGROUND:
            return False
        job.stop()
        return True

    def _most_urgent(self) -> _Job:
        return min(self._jobs, key=lambda job: job.deadline.order)

    def _serve(self) -> None:
        while self._pending.acquire() and self._jobs:
            with self._gate.admit(lambda: self._most_urgent().deadline, self._give_way):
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
