"""Keeps the agent from hearing itself through open loudspeakers."""

from collections import deque

import numpy as np
from pywebrtc_audio import EchoCanceller

from backchat.audio_io.audio import LISTENING_RATE, Audio, Framer, Resampler, Samples, rms, silence

FRAME = LISTENING_RATE // 100
MAX_WAITING_FRAMES = 10
LONGEST_ECHO_FRAMES = 200
LEVEL_FRAMES, FEWEST_LEVELS = 100, 50
SOUNDING = 0.01
FAINTEST_ECHO = 0.0001
# Until it has heard this much played sound, the canceller lets whole syllables of the echo through.
LEARNING_FRAMES = 200
# Meanwhile, until a sound's echo has faded, a person must be this many times louder, and is then let through.
OVER_THE_ECHO, FADING_FRAMES, LET_THROUGH_FRAMES = 2.0, 40, 100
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
        self._silent_frames = LONGEST_ECHO_FRAMES
        self._levels_in_silence: deque[float] = deque(maxlen=LEVEL_FRAMES)
        self._levels_in_sound: deque[float] = deque(maxlen=LEVEL_FRAMES)
        self._sounding_frames = 0
        self._frames_to_let_through = 0

    def played(self, audio: Audio) -> None:
        self._played.extend(audio)

    def clean(self, heard: Audio) -> Audio:
        self._heard.extend(heard)
        near, far = self._heard.frames, self._played.frames
        cleaned = [silence(0)]
        while near and (far or len(near) > MAX_WAITING_FRAMES):
            cleaned.append(self._cancel(near.pop(0), far.pop(0) if far else silence(FRAME)))
            self._follow_drift()
        return Audio(np.concatenate(cleaned), LISTENING_RATE)

    def _cancel(self, near: Samples, far: Samples) -> Samples:
        self._silent_frames = 0 if far.any() else self._silent_frames + 1
        if self._silent_frames > LONGEST_ECHO_FRAMES:
            # The last echo has died away, so the canceller rests.
            self._levels_in_silence.append(rms(near))
            return near
        if rms(far) > SOUNDING:
            self._levels_in_sound.append(rms(near))
            self._sounding_frames += 1
        cleaned = self._canceller.process(near, far)
        if not self._may_have_echo():
            return near
        return silence(FRAME) if self._may_be_a_leak(cleaned) else cleaned

    def _may_have_echo(self) -> bool:
        """False with headphones, where the canceller would only swallow the first word of an interruption."""
        if self._sounding_frames < FEWEST_LEVELS:
            return True
        room = _quantile(self._levels_in_silence, 0.2)
        return _quantile(self._levels_in_sound, 0.75) > max(FAINTEST_ECHO, 1.25 * room)

    def _may_be_a_leak(self, cleaned: Samples) -> bool:
        is_learning = FEWEST_LEVELS <= self._sounding_frames < LEARNING_FRAMES
        if not is_learning or self._silent_frames > FADING_FRAMES:
            return False
        if rms(cleaned) > OVER_THE_ECHO * _quantile(self._levels_in_sound, 0.9):
            self._frames_to_let_through = LET_THROUGH_FRAMES
        self._frames_to_let_through -= 1
        return self._frames_to_let_through < 0

    def _follow_drift(self) -> None:
        """Drop played frames that never run out: the two devices' clocks have parted."""
        self._backlogs.append(len(self._played.frames))
        if len(self._backlogs) == DRIFT_WINDOW_FRAMES:
            del self._played.frames[: max(0, min(self._backlogs) - DRIFT_MARGIN_FRAMES)]
            self._backlogs.clear()


def _quantile(levels: deque[float], share: float) -> float:
    return sorted(levels)[int(len(levels) * share)] if levels else 0.0


class _Frames:
    def __init__(self) -> None:
        self.frames: list[Samples] = []
        self._resampler = Resampler(LISTENING_RATE, live=True)
        self._framer = Framer(FRAME)

    def extend(self, audio: Audio) -> None:
        self.frames += self._framer.cut(self._resampler.convert(audio))
