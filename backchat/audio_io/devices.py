"""What a conversation needs from a microphone and a loudspeaker, real or not."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Protocol

import numpy as np

from backchat.audio_io.audio import LISTENING_RATE, Audio, Samples, silence

BLOCKS_PER_SECOND = 50
"""How often a device, real or not, gives or takes audio. More often costs CPU, and less often delay."""
BLOCK_SECONDS = 1 / BLOCKS_PER_SECOND
FADE_SAMPLES = 128


class Microphone(Protocol):
    def listen(self) -> AsyncGenerator[Audio, None]:
        """Audio as it happens, without gaps. It ends when the input does."""


class PlayQueue:
    """Samples on their way to a loudspeaker.

    The event loop appends and the device takes. Each side writes only its own counter,
    so a sound-card callback needs no lock.
    """

    def __init__(self) -> None:
        self.appended = 0
        self.taken = 0
        self._pieces: deque[Samples] = deque()
        self._stopped = False
        self._faded = False

    def append(self, samples: Samples) -> None:
        self.appended += len(samples)
        self._pieces.append(samples)

    def stop(self) -> None:
        """Fall silent at the next block."""
        self._stopped = True

    def take(self, count: int) -> Samples:
        """The next `count` samples, padded with silence if there are fewer."""
        block = silence(count)
        if not self._stopped:
            self.taken += self._fill(block)
        elif not self._faded:
            # A waveform cut off in mid-swing clicks.
            self._faded = True
            tail = block[:FADE_SAMPLES]
            self._fill(tail)
            tail *= np.linspace(1, 0, len(tail), dtype=np.float32)
        return block

    def _fill(self, block: Samples) -> int:
        filled = 0
        while self._pieces and filled < len(block):
            piece = self._pieces.popleft()
            used = min(len(piece), len(block) - filled)
            block[filled : filled + used] = piece[:used]
            filled += used
            if used < len(piece):
                self._pieces.appendleft(piece[used:])
        return filled


class Loudspeaker(Protocol):
    """Takes samples from `queue` at its own pace, whichever queue that is at the moment."""

    rate: int
    queue: PlayQueue
    tap: Callable[[Audio], None] | None
    """Is shown each block that is taken, on the device's thread."""

    async def run(self) -> None:
        """Play until cancelled."""


class Pacer:
    """Keeps a stream that has no hardware clock in step with the event loop's."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due = self._loop.time()

    async def let_pass(self, seconds: float) -> None:
        self._due += seconds
        await asyncio.sleep(self._due - self._loop.time())


async def endless_silence(rate: int) -> AsyncGenerator[Audio, None]:
    pacer = Pacer()
    block = Audio(silence(rate // BLOCKS_PER_SECOND), rate)
    while True:
        await pacer.let_pass(block.seconds)
        yield block


class SilentMicrophone:
    def listen(self) -> AsyncGenerator[Audio, None]:
        return endless_silence(LISTENING_RATE)
