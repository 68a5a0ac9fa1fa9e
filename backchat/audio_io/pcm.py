"""Encodes and decodes samples as little-endian PCM16 or G.711."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from backchat.audio_io.audio import Samples
from backchat.errors import InputError

Encoding = Literal["pcm16", "mulaw", "alaw"]
SAMPLE_BYTES: dict[Encoding, int] = {"pcm16": 2, "mulaw": 1, "alaw": 1}

FULL_SCALE = 32768
_MULAW_BIAS = 132


class _Law:
    """Lookup tables for a G.711 law, built from its 128 magnitude ranges. Each decodes to its midpoint."""

    def __init__(self, edges: NDArray[np.int64], positive: int) -> None:
        steps = np.arange(128)
        middles = (edges[:-1] + edges[1:]) / 2 / FULL_SCALE
        self.levels = np.zeros(256, np.float32)
        self.levels[steps ^ positive], self.levels[steps ^ positive ^ 0x80] = middles, -middles
        # Indexed by the sample itself, so the negative ones come last. As in the ITU's reference
        # coder, their magnitude is the one's complement.
        codes = (np.searchsorted(edges[1:-1], np.arange(FULL_SCALE), "right") ^ positive).astype(np.uint8)
        self.codes = np.concatenate([codes, codes[::-1] ^ 0x80])


_SEGMENT, _STEP = np.divmod(np.arange(129), 16)
_DOUBLING = (16 + _STEP) << (_SEGMENT + 3)
_LAWS = {
    "mulaw": _Law(_DOUBLING - _MULAW_BIAS, positive=0xFF),
    "alaw": _Law(np.where(_SEGMENT == 0, 16 * _STEP, _DOUBLING), positive=0xD5),
}


def encode(samples: Samples, encoding: Encoding) -> bytes:
    """Encode samples. Those beyond full scale are clipped, and NaN becomes silence."""
    scaled = np.rint(np.nan_to_num(samples).clip(-1, 1) * FULL_SCALE)
    whole = np.minimum(scaled, FULL_SCALE - 1).astype("<i2")
    return bytes((whole if encoding == "pcm16" else _LAWS[encoding].codes[whole]).data)


def decode(data: bytes | bytearray | memoryview, encoding: Encoding) -> Samples:
    if encoding != "pcm16":
        return _LAWS[encoding].levels[np.frombuffer(data, np.uint8)]
    if len(data) % 2:
        raise InputError(f"PCM16 audio has two bytes a sample, so it cannot be {len(data)} bytes long")
    return np.frombuffer(data, "<i2").astype(np.float32) / np.float32(FULL_SCALE)
