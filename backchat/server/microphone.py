"""A microphone at the far end of a socket. Its audio may come in bursts, with gaps, or not at all."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from backchat.agent.messages import commands, observations
from backchat.agent.runtime.listener import Mark
from backchat.audio_io import pcm
from backchat.audio_io.audio import Audio, silence
from backchat.errors import ProtocolError

# Anything shorter is the network's jitter.
SHORTEST_GAP = 0.25
# Pushes the last of a turn through the resampler and the framer.
FLUSH_SECONDS = 0.08
PIECE_SECONDS = 0.5
# Keeps a stream of tiny frames from costing more than its audio says.
LEAST_CHARGE = 0.002


@dataclass(frozen=True)
class Format:
    rate: int = 24_000
    encoding: pcm.Encoding = "pcm16"

    @property
    def bytes_per_second(self) -> int:
        return self.rate * pcm.SAMPLE_BYTES[self.encoding]


class SocketMicrophone:
    """Its audio may get `most_ahead` seconds ahead of a clock that runs `catch_up` times too fast."""

    def __init__(self, name: str, clock: Callable[[], float], most_ahead: float, catch_up: float) -> None:
        self.name = name
        self.format = Format()
        self.patience: float | None = None
        """A turn ends if no audio comes for this long."""
        self.seconds = 0.0
        self.padding = 0.0
        """How much of `seconds` is silence that was added here."""
        self._clock = clock
        self._most_ahead = most_ahead
        self._catch_up = catch_up
        self._debt = 0.0
        self._backlog = 0.0
        self._fed_at = 0.0
        self._offset: float | None = None
        self._odd_byte = b""
        self._queue: asyncio.Queue[tuple[bytes, Format] | Mark] = asyncio.Queue()

    @property
    def is_streaming(self) -> bool:
        return self._offset is not None and self._clock() - self._fed_at < 1

    def feed(self, data: bytes) -> bytes:
        """`data` may end in the middle of a sample. Returns the samples that are whole."""
        now, seconds = self._clock(), len(data) / self.format.bytes_per_second
        self._debt = max(0.0, self._debt - (now - self._fed_at) * self._catch_up)
        self._fed_at = now
        if max(self._debt, self._backlog) + seconds > self._most_ahead:
            raise ProtocolError(
                "audio_too_fast",
                f"audio is dropped while it is over {self._most_ahead:g} s ahead: check its sample rate",
            )
        self._debt += max(seconds, LEAST_CHARGE)
        offset = max(0.0, now - seconds - self.seconds)
        if self._offset is None or offset > self._offset + SHORTEST_GAP:
            self._offset = offset
            self._queue.put_nowait(observations.GapPassed(self.name, offset))
        data = self._odd_byte + data
        whole = len(data) - len(data) % pcm.SAMPLE_BYTES[self.format.encoding]
        self._odd_byte = data[whole:]
        self.seconds += seconds
        self._backlog += whole / self.format.bytes_per_second
        self._queue.put_nowait((data[:whole], self.format))
        return data[:whole]

    def mark(self, mark: Mark) -> None:
        if not isinstance(mark, commands.OpenMicrophone):
            self._odd_byte = b""
        self._queue.put_nowait(mark)

    async def heard_out(self) -> None:
        """Wait until all that was fed has been listened to."""
        await self._queue.join()

    async def listen(self) -> AsyncGenerator[Audio | Mark, None]:
        rate = None  # set while there is audio that no mark has closed
        while True:
            try:
                async with asyncio.timeout(self.patience if rate else None):
                    item = await self._queue.get()
            except TimeoutError:
                self._queue.put_nowait(commands.EndTurn(self.name))
                continue
            if isinstance(item, tuple):
                data, form = item
                rate = form.rate
                step = round(PIECE_SECONDS * rate) * pcm.SAMPLE_BYTES[form.encoding]
                for at in range(0, len(data), step):
                    audio = Audio(pcm.decode(data[at : at + step], form.encoding), rate)
                    self._backlog -= audio.seconds
                    yield audio
            else:
                if rate and isinstance(item, commands.EndTurn | commands.AbandonTurn):
                    self.seconds += FLUSH_SECONDS
                    self.padding += FLUSH_SECONDS
                    yield Audio(silence(round(FLUSH_SECONDS * rate)), rate)
                    rate = None
                yield item
            self._queue.task_done()
