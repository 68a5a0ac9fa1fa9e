"""A program's own audio as a microphone and a loudspeaker: an async iterable in, and a sink out."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import aclosing
from typing import Protocol

from backchat.audio_io.audio import HIGHEST_RATE, LISTENING_RATE, LOWEST_RATE, Audio, checked_audio, silence
from backchat.audio_io.devices import BLOCK_SECONDS, BLOCKS_PER_SECOND, Gap, GapDetector, PlayQueue
from backchat.audio_io.files import FILE_RATE
from backchat.errors import BackchatError, InputError

STALL_SECONDS = 2.0
"""An input that gives nothing for this long is taken to be silent until it gives more."""
# A live input's clock may run a little faster than ours. Without this allowance, a delay would build up.
MAX_SPEED = 1.001
LEAD_SECONDS = 0.1
"""How far ahead of real time a sink is written to, so that it does not run dry between writes."""
TICK_SECONDS = 0.01


class AudioSink(Protocol):
    """It gets audio at 24 kHz, or at its `rate` if it has one."""

    async def write(self, audio: Audio) -> None:
        """Play this after what was written before."""

    def clear(self) -> Awaitable[None] | None:
        """Discard whatever was written and has not been played yet."""


class StreamMicrophone:
    """Reads no faster than real time, as from a file, but catches up after the input has been late."""

    def __init__(self, stream: AsyncIterable[Audio]) -> None:
        if not isinstance(stream, AsyncIterable):
            raise InputError(
                f"input should be a file's path, or an async iterable of Audio, not {type(stream).__name__}"
            )
        self.tap: Callable[[Audio], None] | None = None
        self._stream = stream

    async def listen(self) -> AsyncGenerator[Audio | Gap, None]:
        loop, gaps, seconds = asyncio.get_running_loop(), GapDetector(), 0.0
        began = loop.time()
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                if gap := gaps.before(loop.time() - began - chunk.seconds - seconds):
                    yield gap
                step = chunk.rate // BLOCKS_PER_SECOND
                for at in range(0, len(chunk.samples), step):
                    block = Audio(chunk.samples[at : at + step], chunk.rate)
                    seconds += block.seconds
                    await asyncio.sleep(began + seconds / MAX_SPEED - loop.time())
                    if self.tap:
                        self.tap(block)
                    yield block

    async def _chunks(self) -> AsyncGenerator[Audio, None]:
        """The stream's audio, with silence in real time wherever it has stalled."""
        chunks: asyncio.Queue[Audio | Exception | None] = asyncio.Queue(1)
        # One task reads the whole stream, so that a timeout here never cancels the user's code.
        reading = asyncio.create_task(self._read_into(chunks))
        timeout, rate = STALL_SECONDS, LISTENING_RATE
        try:
            while True:
                try:
                    async with asyncio.timeout(timeout):
                        chunk = await chunks.get()
                except TimeoutError:
                    timeout = BLOCK_SECONDS
                    yield Audio(silence(rate // BLOCKS_PER_SECOND), rate)
                    continue
                if chunk is None:
                    return
                if isinstance(chunk, Exception):
                    raise chunk
                timeout, rate = STALL_SECONDS, chunk.rate
                yield chunk
        finally:
            reading.cancel()
            await asyncio.wait([reading])

    async def _read_into(self, chunks: asyncio.Queue[Audio | Exception | None]) -> None:
        try:
            async for value in self._stream:
                if len((chunk := checked_audio(value, "the input")).samples):
                    await chunks.put(chunk)
                else:
                    await asyncio.sleep(0)  # a source that polls must not keep the event loop to itself
        except Exception as error:
            await chunks.put(error)
        else:
            await chunks.put(None)
        finally:
            if isinstance(self._stream, AsyncGenerator):
                await self._stream.aclose()


class SinkLoudspeaker:
    """Writes speech to a sink in real time, and counts it as heard when the sink will have played it."""

    def __init__(self, sink: AudioSink, timeout: float) -> None:
        for method in ("write", "clear"):
            if not callable(getattr(sink, method, None)):
                raise InputError(
                    "output should be a file's path, or an object with `async write(audio)` and `clear()`: "
                    f"{type(sink).__name__} has no {method}"
                )
        rate = getattr(sink, "rate", FILE_RATE)
        if not isinstance(rate, int) or not LOWEST_RATE <= rate <= HIGHEST_RATE:
            raise InputError(f"the output's rate should be {LOWEST_RATE} to {HIGHEST_RATE} Hz, not {rate!r}")
        self.rate = rate
        self.queue = PlayQueue()
        self.tap: Callable[[Audio], None] | None = None
        self._sink = sink
        self._timeout = timeout
        self._sounds_until = 0.0

    async def run(self) -> None:
        while True:
            queue = self.queue
            try:
                while queue is self.queue and not queue.stopped:
                    if not await self._write_block(queue):
                        await asyncio.sleep(TICK_SECONDS)
            finally:
                if queue.taken and queue.heard < queue.appended:
                    self._sounds_until = 0.0
                    await self._call(self._sink.clear)
            while queue is self.queue:  # noqa: ASYNC110 - the queue is swapped by plain assignment
                await asyncio.sleep(TICK_SECONDS)

    async def _write_block(self, queue: PlayQueue) -> bool:
        """Returns false if there is no audio to write, or no room for it yet."""
        now = asyncio.get_running_loop().time()
        ahead = max(0.0, self._sounds_until - now)
        queue.buffered = min(queue.taken, round(ahead * self.rate))
        count = min(self.rate // BLOCKS_PER_SECOND, queue.appended - queue.taken)
        if not count or ahead + count / self.rate > LEAD_SECONDS:
            return False
        block = Audio(queue.take(count), self.rate)
        queue.buffered += count
        self._sounds_until = now + ahead + block.seconds
        if self.tap:
            self.tap(Audio(block.samples.copy(), self.rate))  # the sink may change its own
        await self._call(lambda: self._sink.write(block))
        return True

    async def _call(self, method: Callable[[], object]) -> None:
        if not inspect.isawaitable(result := method()):
            return
        try:
            async with asyncio.timeout(self._timeout) as limit:
                await result
        except TimeoutError:
            if not limit.expired():
                raise
            raise BackchatError(
                f"the output took no audio for {self._timeout:g} s (runtime.timeout)"
            ) from None
