"""Runs the listening models on one microphone, and keeps the recent audio that the core may ask about."""

from collections import deque
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from backchat.agent.commands import JudgeEnding, Transcribe
from backchat.agent.inbox import EndingJudged, FrameHeard, InputEnded, Transcribed, Trouble
from backchat.agent.reply import Post
from backchat.agent.turns import FRAME_SECONDS, PAUSE_FRAMES
from backchat.audio_io.audio import LISTENING_RATE, Framer, Resampler, Samples, rms, silence
from backchat.audio_io.devices import Microphone, endless_silence
from backchat.errors import describe
from backchat.pipeline.gate import Deadline
from backchat.pipeline.interfaces import VAD_FRAME, Recogniser, TurnModel, VoiceDetector

# Kept beyond the longest turn, for a recogniser that is running late.
SPARE_SECONDS = 30


@dataclass(frozen=True)
class Ears:
    detector: VoiceDetector
    recogniser: Recogniser
    turn_model: TurnModel | None


class Listener:
    def __init__(
        self, player: str, microphone: Microphone, ears: Ears, longest_turn: float, post: Post
    ) -> None:
        self._player = player
        self._microphone = microphone
        self._ears = ears
        self._post = post
        self._detector = ears.detector.stream()
        self._framer = Framer(VAD_FRAME)
        self._frames: deque[Samples] = deque(maxlen=round((longest_turn + SPARE_SECONDS) / FRAME_SECONDS))
        self._count = 0

    @property
    def level(self) -> float:
        return rms(self._frames[-1]) if self._frames else 0.0

    async def run(self) -> None:
        resampler = Resampler(LISTENING_RATE, live=True)
        async with aclosing(self._microphone.listen()) as stream:
            async for audio in stream:
                await self._hear(resampler.convert(audio))
        await self._hear(resampler.flush())
        self._post(InputEnded())
        # The last turn ends as any other does: in silence.
        async for audio in endless_silence(LISTENING_RATE):
            await self._hear(audio.samples)

    async def transcribe(self, request: Transcribe) -> None:
        samples = self._between(request.start, request.until)
        try:
            text = await self._ears.recogniser.transcribe(samples, request.hints, Deadline.now())
        except Exception as error:
            self._post(Transcribed(self._player, "", describe(error)))
        else:
            self._post(Transcribed(self._player, text))

    async def judge(self, request: JudgeEnding) -> None:
        probability = None
        try:
            if self._ears.turn_model:
                samples = self._between(request.start, request.until + PAUSE_FRAMES * FRAME_SECONDS)
                probability = await self._ears.turn_model.finished(samples, Deadline.now())
        except Exception as error:
            self._post(Trouble(f"the turn model failed ({describe(error)}); check turn.model"))
        self._post(EndingJudged(self._player, request.until, probability))

    async def _hear(self, samples: Samples) -> None:
        for frame in self._framer.cut(samples):
            probability = await self._detector.probability(frame)
            self._frames.append(frame)
            self._count += 1
            self._post(FrameHeard(self._player, self._count * FRAME_SECONDS, probability))

    def _between(self, start: float, until: float) -> Samples:
        oldest = self._count - len(self._frames)
        first, last = (max(0, round(moment / FRAME_SECONDS) - oldest) for moment in (start, until))
        return np.concatenate([silence(0), *islice(self._frames, first, last)])
