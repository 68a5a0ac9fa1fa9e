"""Model calls run on their own threads and, when cores are short, in order of deadline."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority

RECHECK_SECONDS = 0.01
HANDOVER_SECONDS = 0.01
"""Time enough for one stage's result to become the next stage's call."""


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


class ComputeScheduler:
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
        if deadline.priority > WorkPriority.FOREGROUND:
            return len(self._kept_for)
        return sum(other.overdue and now < other.left + HANDOVER_SECONDS for other in self._kept_for)
