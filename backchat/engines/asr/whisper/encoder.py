"""Whisper's encoder, run a slice at a time as the audio grows.

Whisper was trained on a 30 s window that is padded with silence. Here the keys and values of earlier audio
are kept, and those of the padding are made once, so that an update computes only the newest positions.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backchat.audio_io.audio import Samples
from backchat.engines.asr.whisper.graph_cache import Graph
from backchat.engines.asr.whisper.weights import Weights
from backchat.engines.mel import HOP, log_mel, mel_levels, normalised
from backchat.engines.onnx_call import RunOptions, run_session
from backchat.engines.onnx_session import open_session

POSITION = 2 * HOP
"""Samples in one of the encoder's positions: 20 ms. The constants below count positions."""
# Audio is encoded again until this much has followed it, since a sound's meaning depends on what comes next.
# With half as much, the multilingual model makes a quarter more errors.
REVISED = 75
# The silence just after the audio is encoded with it.
AHEAD = 15
# One position stands for this many of the remaining silence, and attention weighs it as all of them.
PADDING_STRIDE = 16
# The window's last positions are all kept. Without them, the decoder loops.
CLOSING = 6
# The convolutions read this far beyond a slice.
MARGIN = 2


@dataclass(frozen=True)
class KeysAndValues:
    """Each array is [keys and values by layer, heads, positions, size]."""

    for_encoder: Samples
    for_decoder: Samples
    bias: Samples
    """What attention adds to the score of each position."""

    def __getitem__(self, span: slice) -> "KeysAndValues":
        return KeysAndValues(self.for_encoder[:, :, span], self.for_decoder[:, :, span], self.bias[span])

    @staticmethod
    def joined(*parts: "KeysAndValues") -> "KeysAndValues":
        return KeysAndValues(
            np.concatenate([part.for_encoder for part in parts], axis=2),
            np.concatenate([part.for_decoder for part in parts], axis=2),
            np.concatenate([part.bias for part in parts]),
        )


@dataclass(frozen=True)
class Encoding:
    window: KeysAndValues
    """The audio's positions, and then the padding's."""
    sample_count: int
    loudest: float
    """The highest mel level so far, from which the spectrogram's floor is measured."""


class RollingEncoder:
    def __init__(self, graph: Graph, weights: Weights, threads: int) -> None:
        self._session = open_session(graph, threads, share_memory=True)
        self._inputs = [given.name for given in self._session.get_inputs()]
        self._position_vectors = weights.floats("encoder/position_encodings/encodings")
        self._length, width = self._position_vectors.shape
        self._bands = weights.floats("encoder/conv1/weight").shape[1]
        heads, layers = weights.count("encoder/num_heads"), len(weights.layers("encoder"))
        self._nothing = np.zeros((2 * layers, heads, 0, width // heads), np.float32)

        closing = self._length - CLOSING
        self._padding_positions = positions = np.r_[0:closing:PADDING_STRIDE, closing : self._length]
        stands_for = np.diff(positions, append=self._length)
        # The floor hangs under the loudest frame, so the silence follows a beep as loud as speech.
        beep = np.asarray(0.2 * np.sin(0.2 * np.arange(1600)) * np.hanning(1600), np.float32)
        features = log_mel(beep, self._bands, 2 * self._length)
        self._padding = self._run(features, 0, positions, self._nothing, np.log(stands_for), None)

    def encode(
        self, samples: Samples, earlier: Encoding | None, whole_window: bool, run: RunOptions = None
    ) -> Encoding:
        """`earlier` is the encoding of audio that began as `samples` do. It may have been longer."""
        if earlier and earlier.sample_count == len(samples):
            return earlier
        known = min(earlier.sample_count, len(samples)) // POSITION if earlier else 0
        first = max(0, known - REVISED)
        last = self._length if whole_window else min(math.ceil(len(samples) / POSITION) + AHEAD, self._length)
        start, stop = max(0, first - MARGIN), min(last + MARGIN, self._length)
        levels = mel_levels(samples[start * POSITION :], self._bands, 2 * (stop - start))
        loudest = max(float(levels.max()), earlier.loudest if earlier else -math.inf)

        before = (earlier.window if earlier else self._padding)[:first]
        after = self._padding[int(np.searchsorted(self._padding_positions, last)) :]
        others = np.concatenate([before.for_encoder, after.for_encoder], axis=2)
        bias = np.concatenate([np.zeros(last), after.bias])
        new = self._run(normalised(levels, loudest), start, np.arange(first, last), others, bias, run)
        return Encoding(KeysAndValues.joined(before, new, after), len(samples), loudest)

    def _run(
        self,
        features: Samples,
        start: int,
        positions: NDArray[np.int64],
        others: Samples,
        bias: NDArray[np.floating],
        run: RunOptions,
    ) -> KeysAndValues:
        """`features` begin at position `start`. `bias` is for `positions`, and then for `others`."""
        bias = bias.astype(np.float32)
        inputs = [
            features[np.newaxis],
            (positions - start).astype(np.int64),
            self._position_vectors[positions],
            np.tile(bias, (1, 1, len(positions), 1)),
            *others[:, np.newaxis],
        ]
        made = run_session(self._session, dict(zip(self._inputs, inputs, strict=True)), run)
        own, for_decoder = np.concatenate(made[: len(others)]), np.concatenate(made[len(others) :])
        return KeysAndValues(own, for_decoder, bias[: len(positions)])
