"""Orpheus as a voice: one stage writes frames, and the next turns them into audio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import numpy as np

from backchat.audio_io.audio import Audio, Samples, rms, silence
from backchat.engines.tts.orpheus.backbone import Backbone, max_frames
from backchat.engines.tts.orpheus.snac import CONTEXT_FRAMES, Snac, Window
from backchat.engines.tts.orpheus.tokens import FRAME_SAMPLES, FRAME_SECONDS, RATE, Frame
from backchat.engines.tts.speed_meter import SpeedMeter
from backchat.errors import Notify
from backchat.pipeline.channel import Bound
from backchat.pipeline.graph import Flow
from backchat.pipeline.interfaces import SPEECH_BOUND, Voice
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.watchdog import note_progress
from backchat.pipeline.trace import trace
from backchat.pipeline.voice.speech import Speech

FRAME_BOUND = Bound(24)
WINDOWS = (1, 2, 4, 8, 16)
# Orpheus opens each line with up to 0.7 s of faint noise.
AUDIBLE_RMS = 0.01
MAX_TRIMMED_FRAMES = 12
LEAD_IN = RATE // 50
# A slow machine buffers a whole clause, or this much of one, before any of it plays.
MAX_BUFFERED_SECONDS = 12

Step = str | Frame | None
"""What passes between the stages for each line: its clause or an empty string, its frames, then None."""


class OrpheusVoice:
    def __init__(self, backbone: Backbone, codec: Snac, notify: Notify) -> None:
        self.meter = SpeedMeter("Orpheus", "tts.device", FRAME_SECONDS, notify)
        self._backbone = backbone
        self._codec = codec

    def __str__(self) -> str:
        return f"{self._backbone.model}, SNAC on {self._codec.device}"

    def speak(self, clauses: Flow[str], deadline: Deadline, speed: float = 1.0) -> Flow[Speech]:
        """Orpheus has no control for `speed`."""
        return self.speak_with(self._backbone, clauses, deadline)

    def as_voice(self, name: str) -> Voice:
        return _NamedVoice(self, self._backbone.as_voice(name))

    def speak_with(self, backbone: Backbone, clauses: Flow[str], deadline: Deadline) -> Flow[Speech]:
        runaways: set[str] = set()
        frames = clauses.through(partial(self._write, backbone, deadline, runaways), FRAME_BOUND)
        return frames.through(partial(self._decode, deadline, runaways), SPEECH_BOUND)

    async def warm_up(self) -> None:
        """Also measures the speed, so that even the first reply is buffered if it has to be."""
        async with aclosing(self._timed_frames(self._backbone, "Hello there.", Deadline.now())) as stream:
            frames = [frame for _ in range(CONTEXT_FRAMES + 2) if (frame := await anext(stream, None))]
        if frames:
            await self._codec.decode(Window(frames, 0, 0), Deadline.now())

    async def _write(
        self, backbone: Backbone, deadline: Deadline, runaways: set[str], clauses: AsyncIterator[str]
    ) -> AsyncIterator[Step]:
        async for clause in clauses:
            for index, part in enumerate(backbone.parts(clause)):
                yield "" if index else clause
                made = 0
                async with aclosing(self._timed_frames(backbone, part, deadline)) as frames:
                    async for frame in frames:
                        made += 1
                        trace("orpheus", codes=frame)
                        note_progress()
                        yield frame
                if made == max_frames(part):
                    runaways.add(clause)
                yield None

    async def _timed_frames(
        self, backbone: Backbone, text: str, deadline: Deadline
    ) -> AsyncGenerator[Frame, None]:
        """Only time spent waiting for the model counts: not the prompt's, nor the loudspeaker's."""
        clock = asyncio.get_running_loop().time
        timed, waited = 0, 0.0
        async with aclosing(backbone.frames(text, deadline)) as frames:
            asked = None
            async for frame in frames:
                if asked is not None:
                    timed, waited = timed + 1, waited + clock() - asked
                self.meter.record(timed, waited)
                yield frame
                asked = clock()

    async def _decode(
        self, deadline: Deadline, runaways: set[str], steps: AsyncIterator[Step]
    ) -> AsyncIterator[Speech]:
        buffered_until, clause = Deadline.now(), ""
        async for opening in steps:
            text, buffered = str(opening), silence(0)
            clause = text or clause
            async for samples in _without_leading_silence(self._line_audio(steps, buffered_until, deadline)):
                buffered = np.concatenate([buffered, samples])
                if self.meter.keeps_up or len(buffered) >= MAX_BUFFERED_SECONDS * RATE:
                    buffered_until.extend(len(buffered) / RATE)
                    yield Speech(Audio(buffered, RATE), text, cut_short=clause in runaways)
                    text, buffered = "", silence(0)
            if text or len(buffered):
                buffered_until.extend(len(buffered) / RATE)
                yield Speech(Audio(buffered, RATE), text, cut_short=clause in runaways)

    async def _line_audio(
        self, steps: AsyncIterator[Step], buffered_until: Deadline, deadline: Deadline
    ) -> AsyncIterator[Samples]:
        frames: list[Frame] = []
        before = 0
        while isinstance(frame := await anext(steps), tuple):
            frames.append(frame)
            if len(frames) - before - CONTEXT_FRAMES >= self._window(buffered_until):
                yield await self._codec.decode(Window(frames, before, CONTEXT_FRAMES), deadline)
                frames = frames[-2 * CONTEXT_FRAMES :]
                before = len(frames) - CONTEXT_FRAMES
        if frames:
            yield await self._codec.decode(Window(frames, before, 0), deadline)

    def _window(self, buffered_until: Deadline) -> int:
        """A long window wastes less on context, but must be written before the buffered audio runs out."""
        if not self.meter.keeps_up:
            return WINDOWS[-1]
        frames_buffered = (buffered_until.at - asyncio.get_running_loop().time()) / FRAME_SECONDS
        return max((size for size in WINDOWS if size <= frames_buffered), default=1)


@dataclass(frozen=True)
class _NamedVoice:
    voice: OrpheusVoice
    backbone: Backbone

    def speak(self, clauses: Flow[str], deadline: Deadline, speed: float = 1.0) -> Flow[Speech]:
        return self.voice.speak_with(self.backbone, clauses, deadline)


async def _without_leading_silence(pieces: AsyncIterator[Samples]) -> AsyncIterator[Samples]:
    quiet = silence(0)
    async for piece in pieces:
        quiet = np.concatenate([quiet, piece])
        levels = [rms(frame) for frame in quiet.reshape(-1, FRAME_SAMPLES)[: MAX_TRIMMED_FRAMES + 1]]
        loud = next((index for index, level in enumerate(levels) if level > AUDIBLE_RMS), None)
        if loud is not None:
            quiet = quiet[max(0, loud * FRAME_SAMPLES - LEAD_IN) :]
        if loud is not None or len(levels) > MAX_TRIMMED_FRAMES:
            break
    # A line that never gets loud is a whisper, and is kept whole.
    if len(quiet):
        yield quiet
    async for piece in pieces:
        yield piece
