"""Runs the listening models on one microphone, and keeps the recent audio that the core may ask about."""

from collections import deque
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from backchat.agent.commands import JudgeEnding, Transcribe
from backchat.agent.inbox import EndingJudged, FrameHeard, InputEnded, Transcribed
from backchat.agent.reply import Post
from backchat.agent.turns import FRAME_SECONDS, PAUSE_FRAMES
from backchat.audio_io.audio import LISTENING_RATE, Audio, Framer, Resampler, Samples, rms, silence
from backchat.audio_io.devices import Microphone, endless_silence
from backchat.errors import describe
from backchat.pipeline.duplex import DuplexOutput
from backchat.pipeline.gate import Deadline
from backchat.pipeline.interfaces import VAD_FRAME, Recogniser, TurnModel, VoiceDetector
from backchat.pipeline.reports import Trouble

# Kept beyond the longest turn, for a recogniser that is running late.
SPARE_SECONDS = 30


@dataclass(frozen=True)
class Ears:
    detector: VoiceDetector
    recogniser: Recogniser
    turn_model: TurnModel | None


class Listener:
    """With `ears` it finds turns, and with `duplex` it lets that model hear everything."""

    def __init__(
        self,
        player: str,
        microphone: Microphone,
        ears: Ears | None,
        duplex: DuplexOutput | None,
        longest_turn: float,
        post: Post,
    ) -> None:
        self._player = player
        self._microphone = microphone
        self._recogniser = ears.recogniser if ears else None
        self._turn_model = ears.turn_model if ears else None
        self._detector = ears.detector.stream() if ears else None
        self._duplex = duplex
        self._post = post
        self._resampler = Resampler(LISTENING_RATE, live=True)
        self._framer = Framer(VAD_FRAME)
        self._frames: deque[Samples] = deque(maxlen=round((longest_turn + SPARE_SECONDS) / FRAME_SECONDS))
        self._count = 0

    @property
    def level(self) -> float:
        return rms(self._frames[-1]) if self._frames else 0.0

    async def run(self) -> None:
        async with aclosing(self._microphone.listen()) as stream:
            async for audio in stream:
                await self._hear(audio)
        # The last turn ends as any other does: in silence.
        ended, seconds = False, 0.0
        async with aclosing(endless_silence(LISTENING_RATE)) as stream:
            async for audio in stream:
                await self._hear(audio)
                seconds += audio.seconds
                if not ended and not (self._duplex and self._duplex.may_still_answer(seconds)):
                    ended = True
                    self._post(InputEnded())

    async def transcribe(self, request: Transcribe) -> None:
        samples = self._between(request.start, request.until)
        text = ""
        try:
            if self._recogniser:
                text = await self._recogniser.transcribe(samples, request.hints, Deadline.now())
        except Exception as error:
            self._post(Transcribed(self._player, "", describe(error)))
        else:
            self._post(Transcribed(self._player, text))

    async def judge(self, request: JudgeEnding) -> None:
        probability = None
        try:
            if self._turn_model:
                samples = self._between(request.start, request.until + PAUSE_FRAMES * FRAME_SECONDS)
                probability = await self._turn_model.finished(samples, Deadline.now())
        except Exception as error:
            self._post(Trouble(f"the turn model failed ({describe(error)}); check turn.model"))
        self._post(EndingJudged(self._player, request.until, probability))

    async def _hear(self, audio: Audio) -> None:
        if self._duplex:
            await self._duplex.hear(audio)
        for frame in self._framer.cut(self._resampler.convert(audio)):
            self._frames.append(frame)
            self._count += 1
            if self._detector:
                probability = await self._detector.probability(frame)
                self._post(FrameHeard(self._player, self._count * FRAME_SECONDS, probability))

    def _between(self, start: float, until: float) -> Samples:
        oldest = self._count - len(self._frames)
        first, last = (max(0, round(moment / FRAME_SECONDS) - oldest) for moment in (start, until))
        return np.concatenate([silence(0), *islice(self._frames, first, last)])
