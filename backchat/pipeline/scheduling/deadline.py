"""The priority and the deadline by which the scheduler orders model calls."""

import asyncio
from dataclasses import dataclass
from enum import IntEnum

URGENT_SECONDS = 3.0
"""A deadline nearer than this is urgent. With more audio buffered, a stream can wait for any clause."""


class WorkPriority(IntEnum):
    """A lower value runs first, whatever the deadlines."""

    FOREGROUND = 0
    BACKGROUND = 1
    IDLE = 2


@dataclass
class Deadline:
    """When a stream's next result is needed, on the event loop's clock. The stream's owner extends it."""

    at: float
    priority: WorkPriority = WorkPriority.FOREGROUND
    awaits_first_output: bool = False
    """Whether the next stage is waiting for this stream's first output. `extend` clears it."""

    @classmethod
    def now(cls, priority: WorkPriority = WorkPriority.FOREGROUND) -> "Deadline":
        return cls(asyncio.get_running_loop().time(), priority)

    @property
    def order(self) -> tuple[WorkPriority, float]:
        """The sort key: the smallest runs first."""
        return self.priority, self.at

    def is_urgent(self, now: float) -> bool:
        """Whether this is foreground work that is due soon, so that a player would notice a delay."""
        return self.priority == WorkPriority.FOREGROUND and self.at < now + URGENT_SECONDS

    def is_overdue(self, now: float) -> bool:
        """Whether this is foreground work that a player is already waiting for."""
        return self.priority == WorkPriority.FOREGROUND and self.at <= now

    def extend(self, seconds: float) -> None:
        """Move the deadline later, because `seconds` more of audio have been buffered."""
        self.at = max(self.at, asyncio.get_running_loop().time()) + seconds
        self.awaits_first_output = False
