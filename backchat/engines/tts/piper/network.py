"""Piper's model in two steps: a whole clause becomes frames, and any stretch of those becomes sound."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from piper import PiperConfig

from backchat.audio_io.audio import Samples
from backchat.engines.onnx_call import RunOptions, run_session
from backchat.engines.onnx_session import open_session
from backchat.engines.tts.piper.files import MODEL, VOCODER

CONTEXT_FRAMES = 13
"""How far, each way, a frame's sound depends on its neighbours. It is 10 in all but the `high` voices."""


@dataclass(frozen=True)
class ClauseFrames:
    frames: Samples
    """The sound itself, from a model that has no separate vocoder."""
    size: int
    lengths: NDArray[np.int64]
    """Of each phoneme id. Like `size`, in samples."""
    speaker: dict[str, NDArray[np.int64]]


class Network:
    """Piper's own call can neither be stopped nor give its sound in pieces."""

    def __init__(self, folder: Path, config: PiperConfig, threads: int) -> None:
        self._config = config
        self.rate = config.sample_rate
        self.vocoder_speed = 0.0
        """Seconds of sound made per second, at best."""
        self.session = open_session(folder / MODEL, threads, share_memory=True)
        has_vocoder = (folder / VOCODER).exists()
        self._vocoder = open_session(folder / VOCODER, threads, share_memory=True) if has_vocoder else None

    def encode(
        self, ids: list[int], speed: float, speaker: int | None, run: RunOptions = None
    ) -> ClauseFrames:
        config = self._config
        scales = [config.noise_scale, config.length_scale / speed, config.noise_w_scale]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        number = config.default_speaker_id if speaker is None else speaker
        chosen = {"sid": np.array([number], np.int64)} if config.num_speakers > 1 else {}
        frames, lengths, *_ = run_session(self.session, inputs | chosen, run)
        size = frames.shape[-1] * (config.hop_length if self._vocoder else 1)
        return ClauseFrames(frames, size, (lengths.ravel() * config.hop_length).astype(np.int64), chosen)

    def vocode(self, encoded: ClauseFrames, start: int, stop: int, run: RunOptions = None) -> Samples:
        if self._vocoder is None:
            return encoded.frames.ravel()[start:stop]
        hop = self._config.hop_length
        first = max(0, start // hop - CONTEXT_FRAMES)
        frames = encoded.frames[..., first : -(-stop // hop) + CONTEXT_FRAMES]
        began = time.perf_counter()
        [samples] = run_session(
            self._vocoder, {self._vocoder.get_inputs()[0].name: frames} | encoded.speaker, run
        )
        self.vocoder_speed = max(self.vocoder_speed, samples.size / self.rate / (time.perf_counter() - began))
        return samples.ravel()[start - first * hop : stop - first * hop]
