"""A resampler that holds nothing back. soxr works in batches, which keep a microphone up to 20 ms behind."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from backchat.audio_io.audio import Samples, silence

HALF_WIDTH = 20
"""Of the filter, in samples at the lower rate. It is also the delay: 1.25 ms at 16 kHz."""
# The filter falls off from two thirds of the lower Nyquist frequency, and is 90 dB down at it.
CUTOFF, KAISER_BETA = 0.84, 9.0
MAX_PIECE = 4096
"""Longer pieces are split, since each output sample takes a copy of its inputs."""


class PolyphaseResampler:
    """Converts a stream piece by piece. What comes out lasts as long as what has gone in."""

    def __init__(self, source_rate: int, rate: int) -> None:
        common = math.gcd(source_rate, rate)
        self._up, self._down = rate // common, source_rate // common
        self._history = silence(_kernels(self._up, self._down).shape[1] - 1)
        self._phase = 0
        """How far into the next piece its first output sample lies, in `1 / _up` of an input sample."""

    def convert(self, samples: Samples) -> Samples:
        if self._up == self._down or not len(samples):
            return samples
        if len(samples) > MAX_PIECE:
            pieces = (samples[at : at + MAX_PIECE] for at in range(0, len(samples), MAX_PIECE))
            return np.concatenate([self.convert(piece) for piece in pieces])
        starts, kernels = _plan(self._up, self._down, self._phase, len(samples))
        joined = np.concatenate([self._history, samples], dtype=np.float32)
        self._history = joined[len(samples) :]
        self._phase += len(starts) * self._down - len(samples) * self._up
        if not np.count_nonzero(joined):  # as from an idle loudspeaker
            return silence(len(starts))
        windows = np.ndarray((len(samples), kernels.shape[1]), np.float32, joined, strides=joined.strides * 2)
        # Not a matrix product: BLAS would leave its threads spinning.
        converted: Samples = np.einsum("ij,ij->i", windows[starts], kernels)
        return converted


@lru_cache(maxsize=16)
def _plan(up: int, down: int, phase: int, length: int) -> tuple[NDArray[np.int64], Samples]:
    """Where each output sample's inputs start, and their weights. It is the same for most blocks."""
    starts, phases = np.divmod(np.arange(phase, length * up, down), up)
    return starts, _kernels(up, down)[phases]


@lru_cache(maxsize=4)
def _kernels(up: int, down: int) -> Samples:
    """A Kaiser-windowed sinc for each of the `up` places between two input samples."""
    stretch = max(1.0, down / up)
    half = math.ceil(HALF_WIDTH * stretch)
    offsets = np.arange(1 - half, half + 1) - np.arange(up)[:, np.newaxis] / up
    kernels = np.sinc(CUTOFF * offsets / stretch) * np.i0(KAISER_BETA * np.sqrt(1 - (offsets / half) ** 2))
    return np.asarray(kernels / kernels.sum(axis=1, keepdims=True), np.float32)
