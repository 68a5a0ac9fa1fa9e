"""Acoustic echo cancellation, so that the agent does not hear itself through open loudspeakers."""

from collections import deque

import numpy as np
from pywebrtc_audio import EchoCanceller

from backchat.audio_io.audio import LISTENING_RATE, Audio, Framer, Samples, rms, silence
from backchat.audio_io.polyphase import PolyphaseResampler

FRAME = LISTENING_RATE // 100
MAX_WAITING_FRAMES = 10
MAX_ECHO_FRAMES = 200
LEVEL_FRAMES, MIN_LEVEL_FRAMES = 100, 50
ACTIVE_RMS = 0.01
MIN_ECHO_RMS = 0.0001
# The canceller needs this many frames of played sound to converge. Until then it leaks whole syllables.
CONVERGENCE_FRAMES = 200
# Until it converges, the microphone is muted during playback and for ECHO_TAIL_FRAMES after it. Input that is
# BARGE_IN_RATIO times louder than the echo unmutes it for UNMUTE_FRAMES.
BARGE_IN_RATIO, ECHO_TAIL_FRAMES, UNMUTE_FRAMES = 2.0, 40, 100
DRIFT_WINDOW_FRAMES = 200
DRIFT_MARGIN_FRAMES = 2


class EchoFilter:
    """Pairs played (far-end) frames with microphone (near-end) frames, for WebRTC's echo canceller.

    The canceller finds the echo's delay by itself, provided that the pairing stays steady and a played frame
    never arrives later than its echo.
    """

    def __init__(self) -> None:
        self._canceller = EchoCanceller(LISTENING_RATE)
        self._played = _Frames()
        self._heard = _Frames()
        self._backlogs: list[int] = []
        self._silent_frames = MAX_ECHO_FRAMES
        self._levels_in_silence: deque[float] = deque(maxlen=LEVEL_FRAMES)
        self._levels_in_playback: deque[float] = deque(maxlen=LEVEL_FRAMES)
        self._active_frames = 0
        self._unmuted_frames_left = 0

    def played(self, audio: Audio) -> None:
        self._played.extend(audio)

    def clean(self, heard: Audio) -> Audio:
        self._heard.extend(heard)
        near, far = self._heard.frames, self._played.frames
        cleaned = [silence(0)]
        while near and (far or len(near) > MAX_WAITING_FRAMES):
            cleaned.append(self._cancel(near.pop(0), far.pop(0) if far else silence(FRAME)))
            self._correct_drift()
        return Audio(np.concatenate(cleaned), LISTENING_RATE)

    def _cancel(self, near: Samples, far: Samples) -> Samples:
        self._silent_frames = 0 if far.any() else self._silent_frames + 1
        if self._silent_frames > MAX_ECHO_FRAMES:
            # The last echo has faded, so bypass the canceller.
            self._levels_in_silence.append(rms(near))
            return near
        if rms(far) > ACTIVE_RMS:
            self._levels_in_playback.append(rms(near))
            self._active_frames += 1
        cleaned = self._canceller.process(near, far)
        if not self._may_have_echo():
            return near
        return silence(FRAME) if self._may_be_a_leak(cleaned) else cleaned

    def _may_have_echo(self) -> bool:
        """False with headphones, where the canceller would only suppress the first word of a barge-in."""
        if self._active_frames < MIN_LEVEL_FRAMES:
            return True
        noise_floor = _quantile(self._levels_in_silence, 0.2)
        return _quantile(self._levels_in_playback, 0.75) > max(MIN_ECHO_RMS, 1.25 * noise_floor)

    def _may_be_a_leak(self, cleaned: Samples) -> bool:
        is_converging = MIN_LEVEL_FRAMES <= self._active_frames < CONVERGENCE_FRAMES
        if not is_converging or self._silent_frames > ECHO_TAIL_FRAMES:
            return False
        if rms(cleaned) > BARGE_IN_RATIO * _quantile(self._levels_in_playback, 0.9):
            self._unmuted_frames_left = UNMUTE_FRAMES
        self._unmuted_frames_left -= 1
        return self._unmuted_frames_left < 0

    def _correct_drift(self) -> None:
        """Drop a persistent backlog of played frames, which means that the devices' clocks have drifted."""
        self._backlogs.append(len(self._played.frames))
        if len(self._backlogs) == DRIFT_WINDOW_FRAMES:
            del self._played.frames[: max(0, min(self._backlogs) - DRIFT_MARGIN_FRAMES)]
            self._backlogs.clear()


def _quantile(levels: deque[float], share: float) -> float:
    return sorted(levels)[int(len(levels) * share)] if levels else 0.0


class _Frames:
    """One device's audio, whose rate never changes."""

    def __init__(self) -> None:
        self.frames: list[Samples] = []
        self._resampler: PolyphaseResampler | None = None
        self._framer = Framer(FRAME)

    def extend(self, audio: Audio) -> None:
        self._resampler = self._resampler or PolyphaseResampler(audio.rate, LISTENING_RATE)
        self.frames += self._framer.cut(self._resampler.convert(audio.samples))
