"""A microphone whose audio is pushed to it, as from a socket: in bursts, with gaps, or not at all."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field

from backchat.audio_io.audio import Audio, silence
from backchat.audio_io.devices import Gap, Stalled
from backchat.audio_io.lull import BATCH_SECONDS

# This much silence pushes the last of a turn through the listener's resampler and framer.
FLUSH_SECONDS = 0.08


@dataclass(frozen=True)
class _Mark:
    hold: asyncio.Event | None
    flush: bool
    reached: asyncio.Event = field(default_factory=asyncio.Event)


class AudioQueue:
    """It has no bound of its own: whoever puts audio in limits how much."""

    def __init__(self, flush_seconds: float = FLUSH_SECONDS) -> None:
        self._flush_seconds = flush_seconds
        self.stall_timeout: float | None = None
        """The turn ends if no audio comes for this long."""
        self.padding = 0.0
        """The seconds of silence that flushing has added to the audio."""
        self._items: asyncio.Queue[Iterable[Audio | Gap] | _Mark] = asyncio.Queue()
        self._waiting: list[Iterable[Audio | Gap]] = []
        self._batch_timer: asyncio.TimerHandle | None = None
        self._unheard = 0
        self._unflushed_rate = 0
        """The rate of the audio since the last flush, or 0 if there was none."""

    @property
    def is_drained(self) -> bool:
        """Whether the listener has heard all that was put in."""
        return not self._unheard

    def put(self, pieces: Iterable[Audio | Gap], *, may_wait: bool = False) -> None:
        """`pieces` is read only when its turn comes, so it may decode lazily.

        With `may_wait`, it is held for up to `BATCH_SECONDS`, or until something comes that may not wait.
        """
        self._unheard += 1
        self._waiting.append(pieces)
        if not may_wait:
            self._release()
        elif self._batch_timer is None:
            self._batch_timer = asyncio.get_running_loop().call_later(BATCH_SECONDS, self._release)

    def mark(self, hold: asyncio.Event | None, flush: bool) -> asyncio.Event:
        """Returns an event that is set once all audio so far is heard. Later audio waits for `hold`."""
        self._release()
        mark = _Mark(hold, flush)
        self._items.put_nowait(mark)
        return mark.reached

    async def listen(self) -> AsyncGenerator[Audio | Gap | Stalled, None]:
        loop, heard_at = asyncio.get_running_loop(), 0.0
        while True:
            timeout = self.stall_timeout if self._unflushed_rate else None
            try:
                item = await self._next_item(timeout and heard_at + timeout)
            except TimeoutError:
                self._release()
                if self._items.empty():
                    yield self._flush()
                    yield Stalled()
                continue
            if isinstance(item, _Mark):
                if item.flush and self._unflushed_rate:
                    yield self._flush()
                item.reached.set()
                if item.hold:
                    await item.hold.wait()
                continue
            for piece in item:
                if isinstance(piece, Audio):
                    self._unflushed_rate = piece.rate
                yield piece
            self._unheard -= 1
            heard_at = loop.time()

    async def _next_item(self, until: float | None) -> Iterable[Audio | Gap] | _Mark:
        if not self._items.empty():  # a timer for each piece of a batch would cost more than the piece
            return self._items.get_nowait()
        async with asyncio.timeout_at(until):
            return await self._items.get()

    def _release(self) -> None:
        if self._batch_timer:
            self._batch_timer.cancel()
        waiting, self._waiting, self._batch_timer = self._waiting, [], None
        for pieces in waiting:
            self._items.put_nowait(pieces)

    def _flush(self) -> Audio:
        rate, self._unflushed_rate = self._unflushed_rate, 0
        self.padding += self._flush_seconds
        return Audio(silence(round(self._flush_seconds * rate)), rate)
