"""Limits how many model calls run at once, and starts the waiting ones by priority and deadline."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority

RECHECK_SECONDS = 0.005
HANDOFF_SECONDS = 0.01
"""Enough time for one stage's result to become the next stage's call."""


@dataclass(eq=False)
class _Call:
    deadline: Callable[[], Deadline]
    preempt: Callable[[], bool]
    clock: Callable[[], float]
    queued_at: float
    admitted: threading.Event = field(default_factory=threading.Event)
    urgent: bool = False
    overdue: bool = False
    started_at: float = math.inf
    ended_at: float = math.inf


class ComputeScheduler:
    """Runs at most `slots` model calls at a time, by priority and then earliest deadline first.

    A slot stays reserved for a short time after a call, because the same stream's next call usually follows:

    - After an urgent call, background and idle work is kept out for `reserve_seconds`.
    - After an overdue call, foreground work that is not overdue is kept out too, for `HANDOFF_SECONDS`.

    To prevent starvation, a call that has waited for `max_wait_seconds` ignores reservations.
    `clock` must be the clock of the deadlines. The default is asyncio's, in a form that any thread can read.
    """

    _running_in_process: ClassVar[set[_Call]] = set()

    def __init__(
        self,
        slots: float = math.inf,
        reserve_seconds: float = 0.05,
        max_wait_seconds: float = 3.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self._slots = slots
        self._reserve_seconds = reserve_seconds
        self._max_wait_seconds = max_wait_seconds
        self._waiting: list[_Call] = []
        self._running: list[_Call] = []
        self._reservations: list[_Call] = []
        self._lock = threading.Lock()

    @classmethod
    def longest_call(cls) -> float:
        """For how many seconds the oldest model call in this process has been running."""
        return max((call.clock() - call.started_at for call in cls._running_in_process.copy()), default=0.0)

    @property
    def queue_length(self) -> int:
        """How many calls are waiting for a slot."""
        with self._lock:
            return len(self._waiting)

    @contextmanager
    def admit(
        self, deadline: Callable[[], Deadline], preempt: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """Block until a slot is free, and hold it for the body of the `with`.

        `deadline` is polled during the wait, because the caller may have been given more urgent work.
        `preempt` is called when an urgent call finds no slot. It returns whether this call will stop early.
        """
        call = _Call(deadline, preempt, self.clock, queued_at=self.clock())
        with self._lock:
            self._waiting.append(call)
            self._dispatch()
        while not call.admitted.wait(RECHECK_SECONDS):
            with self._lock:
                self._dispatch()
        self._running_in_process.add(call)
        try:
            yield
        finally:
            self._running_in_process.remove(call)
            with self._lock:
                self._running.remove(call)
                if call.urgent:
                    call.ended_at = self.clock()
                    self._reservations.append(call)
                self._dispatch()

    def _dispatch(self) -> None:
        """Give the free slots to waiting calls. Each urgent call that gets none preempts one running call."""
        now = self.clock()
        self._reservations = [
            call for call in self._reservations if now < call.ended_at + self._reserve_seconds
        ]
        queue = [(call.deadline(), call) for call in self._waiting]
        not_yet_asked = iter(self._running.copy())
        for deadline, call in sorted(queue, key=lambda entry: entry[0].order):
            if self._slots - len(self._running) - self._slots_closed_to(call, deadline, now) >= 1:
                call.urgent, call.overdue = deadline.is_urgent(now), deadline.is_overdue(now)
                if call.urgent:
                    del self._reservations[:1]
                self._waiting.remove(call)
                call.started_at = now
                self._running.append(call)
                call.admitted.set()
            elif deadline.is_urgent(now):
                any(other.preempt() for other in not_yet_asked)

    def _slots_closed_to(self, call: _Call, deadline: Deadline, now: float) -> int:
        """How many reserved slots this call may not take."""
        if deadline.is_overdue(now) or now - call.queued_at > self._max_wait_seconds:
            return 0
        if deadline.priority > WorkPriority.FOREGROUND:
            return len(self._reservations)
        return sum(other.overdue and now < other.ended_at + HANDOFF_SECONDS for other in self._reservations)
