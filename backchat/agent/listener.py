"""Runs the listening models on one microphone, and keeps the recent audio that the core may ask about."""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from backchat.agent import inbox
from backchat.agent.commands import JudgeEnding, Transcribe
from backchat.agent.turns import AHEAD_SECONDS, FRAME_SECONDS, TAIL_FRAMES
from backchat.agent.witness import Witness
from backchat.audio_io.audio import LISTENING_RATE, Audio, Framer, Resampler, Samples, rms, silence
from backchat.audio_io.devices import endless_silence
from backchat.config.settings import Settings
from backchat.errors import describe
from backchat.pipeline.duplex import DuplexOutput
from backchat.pipeline.gate import Deadline
from backchat.pipeline.interfaces import VAD_FRAME, Recogniser, TurnModel, VoiceDetector, VoiceStream
from backchat.pipeline.reports import StageFailed, Trouble
from backchat.pipeline.watchdog import Watchdog

# Kept beyond the longest turn, for a recogniser that is running late.
SPARE_SECONDS = 30

Mark = inbox.MicrophoneOpened | inbox.GapPassed | inbox.TurnEnded | inbox.TurnAbandoned
"""Something that takes effect at its place in a microphone's audio."""


class Source(Protocol):
    def listen(self) -> AsyncGenerator[Audio | Mark, None]: ...


@dataclass(frozen=True)
class Ears:
    detector: VoiceDetector
    recogniser: Recogniser
    turn_model: TurnModel | None


class Host(Protocol):
    clock: Callable[[], float]
    witness: Witness

    def post(self, observation: inbox.Observation) -> None: ...

    def decided(self, microphone: str) -> Awaitable[None]:
        """Wait until the core knows whether the microphone's turn is over."""


class Listener:
    """With `ears` it finds turns, and with `duplex` it lets that model hear everything."""

    def __init__(
        self, name: str, ears: Ears | None, duplex: DuplexOutput | None, settings: Settings, host: Host
    ) -> None:
        self.muted = False
        self._name = name
        self._recogniser = ears.recogniser if ears else None
        self._turn_model = ears.turn_model if ears else None
        self._detector = ears.detector.stream() if ears else None
        self._duplex = duplex
        self._host = host
        self._post = host.post
        self._resampler = Resampler(LISTENING_RATE, live=True)
        self._framer = Framer(VAD_FRAME)
        self._timeout = settings.runtime.timeout
        self._detector_failing = False
        kept_seconds = settings.turn.max_length + SPARE_SECONDS
        self._frames: deque[Samples] = deque(maxlen=round(kept_seconds / FRAME_SECONDS))
        self._count = 0
        self._offset = 0.0

    @property
    def level(self) -> float:
        return rms(self._frames[-1]) if self._frames else 0.0

    def as_heard(self, audio: Audio) -> Audio:
        return Audio(silence(len(audio.samples)), audio.rate) if self.muted else audio

    async def run(self, source: Source) -> None:
        async with aclosing(source.listen()) as stream:
            async for item in stream:
                await (self._hear(item) if isinstance(item, Audio) else self._pass_on(item))
        # The last turn ends as any other does: in silence.
        ended, seconds = False, 0.0
        async with aclosing(endless_silence(LISTENING_RATE)) as quiet:
            async for audio in quiet:
                await self._hear(audio)
                seconds += audio.seconds
                if not ended and not (self._duplex and self._duplex.may_still_answer(seconds)):
                    ended = True
                    self._post(inbox.InputEnded())

    async def transcribe(self, request: Transcribe) -> None:
        samples = self._between(request.start, request.until)
        text = ""
        try:
            if self._recogniser:
                async with Watchdog("the recogniser", self._timeout):
                    text = await self._recogniser.transcribe(samples, request.hints, Deadline.now())
        except Exception as error:
            self._post(inbox.Transcribed(self._name, "", describe(error)))
        else:
            self._post(inbox.Transcribed(self._name, text))

    async def judge(self, request: JudgeEnding) -> None:
        probability = None
        try:
            if self._turn_model:
                samples = self._between(request.start, request.until + TAIL_FRAMES * FRAME_SECONDS)
                async with Watchdog("it", self._timeout):
                    probability = await self._turn_model.finished(samples, Deadline.now())
        except Exception as error:
            self._post(Trouble(f"the turn model failed ({describe(error)}); check turn.model"))
        self._post(inbox.EndingJudged(self._name, request.until, probability))

    async def _pass_on(self, mark: Mark) -> None:
        if isinstance(mark, inbox.GapPassed):
            self._offset = mark.offset
        self._post(mark)
        if isinstance(mark, inbox.TurnEnded):
            await self._host.decided(self._name)

    async def _hear(self, audio: Audio) -> None:
        audio = self.as_heard(audio)
        if self._duplex:
            await self._duplex.hear(audio)
        for frame in self._framer.cut(self._resampler.convert(audio)):
            at = self._count * FRAME_SECONDS + self._offset
            if at > self._host.clock() + AHEAD_SECONDS:
                # Or a recording would run past the ends of its turns while the models are still at work.
                await self._host.decided(self._name)
            self._host.witness.heard(self._name, at, Audio(frame, LISTENING_RATE))
            self._frames.append(frame)
            self._count += 1
            if self._detector:
                probability = await self._detect(self._detector, frame)
                self._post(inbox.FrameHeard(self._name, self._count * FRAME_SECONDS, probability))

    async def _detect(self, detector: VoiceStream, frame: Samples) -> float:
        """A frame that cannot be judged counts as silence, and a run of them is reported once."""
        try:
            async with Watchdog("the voice detector", self._timeout):
                probability = await detector.probability(frame)
        except Exception as error:
            if not self._detector_failing:
                self._post(StageFailed("recognition_failed", describe(error)))
            self._detector_failing = True
            return 0.0
        self._detector_failing = False
        return probability

    def _between(self, start: float, until: float) -> Samples:
        oldest = self._count - len(self._frames)
        first, last = (max(0, round(moment / FRAME_SECONDS) - oldest) for moment in (start, until))
        return np.concatenate([silence(0), *islice(self._frames, first, last)])
