"""A microphone whose audio is pushed to it, as from a socket: in bursts, with gaps, or not at all."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field

from backchat.audio_io.audio import Audio, silence
from backchat.audio_io.devices import Gap, Stalled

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
        self._unheard = 0
        self._unflushed_rate = 0
        """The rate of the audio since the last flush, or 0 if there was none."""

    @property
    def is_drained(self) -> bool:
        """Whether the listener has heard all that was put in."""
        return not self._unheard

    def put(self, pieces: Iterable[Audio | Gap]) -> None:
        """`pieces` is read only when its turn comes, so it may decode lazily."""
        self._unheard += 1
        self._items.put_nowait(pieces)

    def mark(self, hold: asyncio.Event | None, flush: bool) -> asyncio.Event:
        """Returns an event that is set once all audio so far is heard. Later audio waits for `hold`."""
        mark = _Mark(hold, flush)
        self._items.put_nowait(mark)
        return mark.reached

    async def listen(self) -> AsyncGenerator[Audio | Gap | Stalled, None]:
        loop, heard_at = asyncio.get_running_loop(), 0.0
        while True:
            timeout = self.stall_timeout if self._unflushed_rate else None
            try:
                async with asyncio.timeout_at(timeout and heard_at + timeout):
                    item = await self._items.get()
            except TimeoutError:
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

    def _flush(self) -> Audio:
        rate, self._unflushed_rate = self._unflushed_rate, 0
        self.padding += self._flush_seconds
        return Audio(silence(round(self._flush_seconds * rate)), rate)
