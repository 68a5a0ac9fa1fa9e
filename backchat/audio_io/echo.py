"""Keeps the agent from hearing itself through open loudspeakers."""

import numpy as np
from pywebrtc_audio import EchoCanceller

from backchat.audio_io.audio import LISTENING_RATE, Audio, Framer, Resampler, Samples, silence

FRAME = LISTENING_RATE // 100
MOST_WAITING_FRAMES = 10
DRIFT_WINDOW_FRAMES = 200
DRIFT_MARGIN_FRAMES = 2


class EchoFilter:
    """Pairs what was played with what the microphone heard, for WebRTC's canceller.

    The canceller finds the echo's delay by itself, provided that the pairing stays steady
    and the played sound never comes later than its echo.
    """

    def __init__(self) -> None:
        self._canceller = EchoCanceller(LISTENING_RATE)
        self._played = _Frames()
        self._heard = _Frames()
        self._backlogs: list[int] = []

    def played(self, audio: Audio) -> None:
        self._played.extend(audio)

    def clean(self, heard: Audio) -> Audio:
        self._heard.extend(heard)
        near, far = self._heard.frames, self._played.frames
        cleaned = [silence(0)]
        while near and (far or len(near) > MOST_WAITING_FRAMES):
            cleaned.append(self._canceller.process(near.pop(0), far.pop(0) if far else silence(FRAME)))
            self._follow_drift()
        return Audio(np.concatenate(cleaned), LISTENING_RATE)

    def _follow_drift(self) -> None:
        """Drop played frames that never run out: the two devices' clocks have parted."""
        self._backlogs.append(len(self._played.frames))
        if len(self._backlogs) == DRIFT_WINDOW_FRAMES:
            del self._played.frames[: max(0, min(self._backlogs) - DRIFT_MARGIN_FRAMES)]
            self._backlogs.clear()


class _Frames:
    def __init__(self) -> None:
        self.frames: list[Samples] = []
        self._resampler = Resampler(LISTENING_RATE, live=True)
        self._framer = Framer(FRAME)

    def extend(self, audio: Audio) -> None:
        self.frames += self._framer.cut(self._resampler.convert(audio))
