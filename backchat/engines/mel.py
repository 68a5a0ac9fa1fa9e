"""Whisper's log-mel spectrogram, which Smart Turn takes too."""

from functools import cache

import numpy as np
from faster_whisper.feature_extractor import FeatureExtractor
from numpy.lib.stride_tricks import sliding_window_view

from backchat.audio_io.audio import LISTENING_RATE, Samples

HOP = 160
WINDOW = 400
FRAMES_PER_SECOND = LISTENING_RATE // HOP


@cache
def _filters(bands: int) -> Samples:
    return np.asarray(FeatureExtractor.get_mel_filters(LISTENING_RATE, WINDOW, bands), np.float32)


def log_mel(samples: Samples, bands: int, frames: int) -> Samples:
    """[bands, frames] for `samples` followed by silence. Only the frames with sound in them are computed."""
    sounding = np.pad(samples, (0, min(WINDOW, frames * HOP - len(samples))))
    windows = sliding_window_view(np.pad(sounding, WINDOW // 2, mode="reflect"), WINDOW)[::HOP][:frames]
    power = np.abs(np.fft.rfft(windows * np.hanning(WINDOW + 1)[:-1])).astype(np.float32) ** 2
    mel = np.zeros((bands, frames), np.float32)
    # Not a matrix product: BLAS would leave its threads spinning on the cores that the model needs next.
    mel[:, : len(power)] = np.einsum("bf,tf->bt", _filters(bands), power)
    level = np.log10(mel.clip(min=1e-10))
    return np.asarray((level.clip(min=level.max() - 8) + 4) / 4, np.float32)
