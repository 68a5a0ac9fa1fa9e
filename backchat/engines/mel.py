"""Whisper's log-mel spectrogram, which Smart Turn takes too."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from backchat.audio_io.audio import LISTENING_RATE, Samples

HOP = 160
WINDOW = 400
FRAMES_PER_SECOND = LISTENING_RATE // HOP


@cache
def _filters(bands: int) -> Samples:
    """Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz and logarithmic above.

    faster-whisper has the same, but importing it loads CTranslate2 and FFmpeg.
    """
    mels_per_log = 27 / np.log(6.4)
    mels = np.linspace(0, 15 + mels_per_log * np.log(LISTENING_RATE / 2 / 1000), bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) / mels_per_log))[:, np.newaxis]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(WINDOW, 1 / LISTENING_RATE)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(min=0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


def log_mel(samples: Samples, bands: int, frames: int) -> Samples:
    """[bands, frames] for `samples` followed by silence."""
    levels = mel_levels(samples, bands, frames)
    return normalised(levels, levels.max())


def normalised(levels: Samples, loudest: float) -> Samples:
    return np.asarray((levels.clip(min=loudest - 8) + 4) / 4, np.float32)


def mel_levels(samples: Samples, bands: int, frames: int) -> Samples:
    """The logarithm of each band's power. Only the frames with sound in them are computed."""
    sounding = np.pad(samples, (0, min(WINDOW, frames * HOP - len(samples))))
    windows = sliding_window_view(np.pad(sounding, WINDOW // 2, mode="reflect"), WINDOW)[::HOP][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(WINDOW + 1)[:-1])).astype(np.float32) ** 2
    mel = np.zeros((bands, frames), np.float32)
    # Not a matrix product: BLAS would leave its threads spinning on the cores that the model needs next.
    mel[:, : len(power)] = np.einsum("bf,tf->bt", _filters(bands), power)
    return np.asarray(np.log10(mel.clip(min=1e-10)))
