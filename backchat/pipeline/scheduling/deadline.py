"""How urgent a piece of work is."""

import asyncio
import time
from dataclasses import dataclass
from enum import IntEnum

# With more speech than this in hand, a stream can wait for the longest clause and still be on time.
PRESSING_SECONDS = 3.0


class WorkPriority(IntEnum):
    """Work waits for all work of an earlier rank, whatever their deadlines."""

    FOREGROUND = 0
    BACKGROUND = 1
    IDLE = 2


@dataclass
class Deadline:
    """When a stream's next result is needed, on the event loop's clock. Its owner moves it along."""

    at: float
    priority: WorkPriority = WorkPriority.FOREGROUND
    hands_over: bool = False
    """Until it is extended, any result may be the one that a more urgent stage is waiting for."""

    @classmethod
    def now(cls, priority: WorkPriority = WorkPriority.FOREGROUND) -> "Deadline":
        return cls(asyncio.get_running_loop().time(), priority)

    @property
    def order(self) -> tuple[WorkPriority, float]:
        """The least is served first."""
        return self.priority, self.at

    def is_pressing(self) -> bool:
        """Whether a player would notice a wait. For any thread: asyncio's clock is the monotonic one."""
        return self.priority == WorkPriority.FOREGROUND and self.at < time.monotonic() + PRESSING_SECONDS

    def is_overdue(self) -> bool:
        """Whether a player is waiting already."""
        return self.priority == WorkPriority.FOREGROUND and self.at <= time.monotonic()

    def extend(self, seconds: float) -> None:
        """`seconds` more of speech are in hand, so the next result is needed that much later."""
        self.at = max(self.at, asyncio.get_running_loop().time()) + seconds
        self.hands_over = False
