"""Mono float audio, and the few things done to it everywhere."""

from dataclasses import dataclass

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]

LISTENING_RATE = 16_000
"""The rate that the recogniser, the voice detector and the turn model all expect."""


def silence(count: int) -> Samples:
    return np.zeros(count, np.float32)


def rms(samples: Samples) -> float:
    return float(np.sqrt(np.mean(np.square(samples)))) if len(samples) else 0.0


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono samples between -1 and 1, and how many of them make a second."""

    samples: Samples
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def resampled(self, rate: int) -> "Audio":
        return self if rate == self.rate else Audio(soxr.resample(self.samples, self.rate, rate), rate)


class Resampler:
    """Converts a stream piece by piece, with the same result as converting it in one go."""

    def __init__(self, rate: int, *, live: bool = False) -> None:
        self._rate = rate
        # soxr's better filters hold back twice as much, which a microphone would add to every turn.
        self._quality = "LQ" if live else "HQ"
        self._source_rate = rate
        self._stream: soxr.ResampleStream | None = None

    def convert(self, audio: Audio) -> Samples:
        tail = silence(0)
        if audio.rate != self._source_rate:
            tail = self.flush()
            self._source_rate = audio.rate
        samples = np.ascontiguousarray(audio.samples, np.float32)
        if audio.rate != self._rate:
            if self._stream is None:
                self._stream = soxr.ResampleStream(audio.rate, self._rate, 1, quality=self._quality)
            samples = self._stream.resample_chunk(samples)
        return np.concatenate([tail, samples])

    def flush(self) -> Samples:
        """The samples still held back. The next piece begins a new stream."""
        stream, self._stream = self._stream, None
        return silence(0) if stream is None else stream.resample_chunk(silence(0), last=True)


class Framer:
    """Regroups pieces of any length into frames of one length."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._rest = silence(0)

    def cut(self, samples: Samples) -> list[Samples]:
        joined = np.concatenate([self._rest, samples])
        whole = len(joined) - len(joined) % self._length
        self._rest = joined[whole:]
        return list(joined[:whole].reshape(-1, self._length))
