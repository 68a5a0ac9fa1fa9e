"""Mono float audio, and the few things done to it everywhere."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import soxr
from numpy.typing import NDArray

from backchat.errors import InputError

Samples = NDArray[np.float32]

LOWEST_RATE, HIGHEST_RATE = 1000, 384_000
LISTENING_RATE = 16_000
"""The rate that the recogniser, the voice detector and the turn model all expect."""
VAD_FRAME = 512
"""Samples in each frame that a voice detector is given: 32 ms."""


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


def checked_audio(value: object, source: str) -> Audio:
    """A clean copy of audio from a user's code. `source` names that code in the error."""
    if not isinstance(value, Audio):
        raise InputError(f"{source} gave {type(value).__name__}, and should give backchat.Audio")
    samples = np.asarray(value.samples)
    if samples.ndim != 1:
        raise InputError(f"{source} gave samples of shape {samples.shape}, and should give one channel")
    if samples.dtype.kind != "f":
        raise InputError(f"{source} gave {samples.dtype} samples, and should give floats from -1 to 1")
    if not isinstance(value.rate, Real) or not LOWEST_RATE <= value.rate <= HIGHEST_RATE:
        raise InputError(
            f"{source} gave a rate of {value.rate!r}, and should give {LOWEST_RATE} to {HIGHEST_RATE} Hz"
        )
    return Audio(np.nan_to_num(samples).clip(-1, 1).astype(np.float32), round(value.rate))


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
