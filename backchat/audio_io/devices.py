"""What a conversation needs from a microphone and a loudspeaker, real or not."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from backchat.audio_io.audio import LISTENING_RATE, Audio, Samples, silence

BLOCKS_PER_SECOND = 50
"""How often a device, real or not, gives or takes audio. More often costs CPU, and less often delay."""
BLOCK_SECONDS = 1 / BLOCKS_PER_SECOND
FADE_SAMPLES = 128
# Anything shorter is a network's jitter.
SHORTEST_GAP = 0.25


@dataclass(frozen=True)
class Gap:
    """No audio came for a while. From here on, the microphone's time plus `offset` is the session's."""

    offset: float


class Stalled:
    """No audio has come for so long that an open turn should end."""


class GapDetector:
    def __init__(self) -> None:
        self._offset = -math.inf

    def before(self, lag: float) -> Gap | None:
        """The gap, if any, before audio that starts `lag` seconds later than its place in the stream."""
        if max(0.0, lag) <= self._offset + SHORTEST_GAP:
            return None
        self._offset = max(0.0, lag)
        return Gap(self._offset)


class Microphone(Protocol):
    def listen(self) -> AsyncGenerator[Audio | Gap | Stalled, None]:
        """Audio as it happens. It ends when the input does."""


class PlayQueue:
    """Samples on their way to a loudspeaker.

    The event loop appends and the device takes. Each side writes only its own counter,
    so a sound-card callback needs no lock.
    """

    def __init__(self) -> None:
        self.appended = 0
        self.taken = 0
        self.buffered = 0
        """How many of the samples taken the device has yet to play, if it can tell."""
        self._pieces: deque[Samples] = deque()
        self.stopped = False
        self._faded = False

    @property
    def heard(self) -> int:
        return self.taken - self.buffered

    @property
    def is_sounding(self) -> bool:
        return not self.stopped and self.heard < self.appended

    def append(self, samples: Samples) -> None:
        self.appended += len(samples)
        self._pieces.append(samples)

    def stop(self) -> None:
        """Fall silent at the next block."""
        self.stopped = True

    def take(self, count: int) -> Samples:
        """The next `count` samples, padded with silence if there are fewer."""
        block = silence(count)
        if not self.stopped:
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
    """It is called with each block that is taken, on the device's thread."""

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

    def catch_up(self, step: float) -> int:
        """Skip ahead to the first step that is not yet due, and return how many were skipped."""
        steps = max(0, math.ceil((self._loop.time() - self._due) / step))
        self._due += steps * step
        return steps


async def endless_silence(rate: int) -> AsyncGenerator[Audio, None]:
    pacer = Pacer()
    block = Audio(silence(rate // BLOCKS_PER_SECOND), rate)
    while True:
        await pacer.let_pass(block.seconds)
        yield block


class SilentMicrophone:
    def listen(self) -> AsyncGenerator[Audio, None]:
        return endless_silence(LISTENING_RATE)
