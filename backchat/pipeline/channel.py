"""The bounded queue that joins two stages."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Bound:
    """How much a channel holds before its sender waits: a count of items, or a sum of their weights."""

    limit: float
    weigh: Callable[[Any], float] = lambda _: 1


class Channel(Generic[T]):
    """An empty channel always accepts an item, so the load may exceed the bound by less than one item."""

    def __init__(self, bound: Bound) -> None:
        self._bound = bound
        self._items: deque[T] = deque()
        self._load = 0.0
        self._closed = False
        self._changed = asyncio.Event()

    @property
    def full(self) -> bool:
        return bool(self._items) and self._load >= self._bound.limit

    async def send(self, item: T) -> None:
        while self.full:
            await self._next_change()
        self.push(item)

    def push(self, item: T) -> None:
        """Add an item without waiting. If the channel is full, the oldest items are dropped."""
        while self.full:
            self._pop()
        self._items.append(item)
        self._load += self._bound.weigh(item)
        self._changed.set()

    def close(self) -> None:
        """End the stream. The receiver still gets the items that are queued."""
        self._closed = True
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                raise StopAsyncIteration
            await self._next_change()
        return self._pop()

    def _pop(self) -> T:
        item = self._items.popleft()
        self._load -= self._bound.weigh(item)
        self._changed.set()
        return item

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
