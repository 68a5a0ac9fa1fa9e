"""Runs the listening models on one microphone, and keeps the recent audio that the core may ask about."""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import islice
from typing import Protocol

import numpy as np

from backchat.agent.core.turns.tracker import AHEAD_SECONDS, FRAME_SECONDS, TAIL_FRAMES
from backchat.agent.messages import commands, observations
from backchat.agent.messages.effects import RunTurnModel, Transcribe
from backchat.agent.runtime.engines import InputEngines
from backchat.agent.runtime.observer import Observer
from backchat.audio_io.audio import LISTENING_RATE, VAD_FRAME, Audio, Framer, Resampler, Samples, rms, silence
from backchat.audio_io.devices import endless_silence
from backchat.config.settings import Settings
from backchat.errors import describe
from backchat.pipeline.interfaces import VoiceStream
from backchat.pipeline.output.duplex import DuplexOutput
from backchat.pipeline.output.reports import NoticeRaised, StageFailed
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.watchdog import Watchdog

# Kept beyond the longest turn, for a recogniser that is running late.
SPARE_SECONDS = 30

Mark = commands.OpenMicrophone | observations.GapPassed | commands.EndTurn | commands.AbandonTurn
"""Something that takes effect at its place in a microphone's audio."""


class Source(Protocol):
    def listen(self) -> AsyncGenerator[Audio | Mark, None]: ...


class ListenerContext(Protocol):
    clock: Callable[[], float]
    observer: Observer

    def post(self, observation: observations.Observation) -> None: ...

    def decided(self, microphone: str) -> Awaitable[None]:
        """Wait until the core knows whether the microphone's turn is over."""


class Listener:
    """With `input_engines` it finds turns, and with `duplex` it lets that model hear everything."""

    def __init__(
        self,
        name: str,
        input_engines: InputEngines | None,
        duplex: DuplexOutput | None,
        settings: Settings,
        host: ListenerContext,
    ) -> None:
        self.muted = False
        self._name = name
        self._recogniser = input_engines.recogniser if input_engines else None
        self._turn_model = input_engines.turn_model if input_engines else None
        self._detector = input_engines.detector.stream() if input_engines else None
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
                    self._post(commands.EndInput())

    async def transcribe(self, request: Transcribe) -> None:
        samples = self._between(request.start, request.until)
        text = ""
        try:
            if self._recogniser:
                async with Watchdog("the recogniser", self._timeout):
                    text = await self._recogniser.transcribe(samples, request.hints, Deadline.now())
        except Exception as error:
            self._post(observations.Transcribed(self._name, "", describe(error)))
        else:
            self._post(observations.Transcribed(self._name, text))

    async def judge(self, request: RunTurnModel) -> None:
        probability = None
        try:
            if self._turn_model:
                samples = self._between(request.start, request.until + TAIL_FRAMES * FRAME_SECONDS)
                async with Watchdog("it", self._timeout):
                    probability = await self._turn_model.finished(samples, Deadline.now())
        except Exception as error:
            self._post(NoticeRaised(f"the turn model failed ({describe(error)}); check turn.model"))
        self._post(observations.TurnModelScored(self._name, request.until, probability))

    async def _pass_on(self, mark: Mark) -> None:
        if isinstance(mark, observations.GapPassed):
            self._offset = mark.offset
        self._post(mark)
        if isinstance(mark, commands.EndTurn):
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
            self._host.observer.heard(self._name, at, Audio(frame, LISTENING_RATE))
            self._frames.append(frame)
            self._count += 1
            if self._detector:
                probability = await self._detect(self._detector, frame)
                self._post(observations.FrameHeard(self._name, self._count * FRAME_SECONDS, probability))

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
