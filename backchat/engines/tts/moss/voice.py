"""MOSS as a voice: each clause's frames are decoded while the rest are still being written."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import numpy as np

from backchat.audio_io.audio import Audio
from backchat.engines.tts.moss.backbone import MossBackbone
from backchat.engines.tts.moss.codec import Decoder
from backchat.engines.tts.moss.rows import FRAME_SECONDS, RATE, Codes
from backchat.engines.tts.speed_meter import SpeedMeter
from backchat.errors import Notify
from backchat.pipeline.graph import Flow
from backchat.pipeline.interfaces import SPEECH_BOUND
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.watchdog import note_progress
from backchat.pipeline.trace import trace
from backchat.pipeline.voice.speech import Speech

LONGEST_PIECE = 50


class Moss:
    """Shared by all of its voices."""

    def __init__(self, backbone: MossBackbone, decoder: Decoder, notify: Notify) -> None:
        self.meter = SpeedMeter("MOSS", "tts.device and tts.codec_device", FRAME_SECONDS, notify)
        self.backbone = backbone
        self.decoder = decoder
        self._notify = notify

    async def warm_up(self, reference: Codes | None) -> None:
        """Also measures the speed, so that even the first reply is buffered if it has to be."""
        [text, *_] = self.backbone.parts("Hello there.", reference)
        async with aclosing(self._line(text, "", reference, Deadline.now(), Deadline.now())) as pieces:
            async for _ in pieces:
                if self.meter.is_measured:
                    break

    async def speech(
        self, reference: Codes | None, deadline: Deadline, clauses: AsyncIterator[str]
    ) -> AsyncIterator[Speech]:
        buffered_until = Deadline.now()
        async for clause in clauses:
            for index, part in enumerate(self.backbone.parts(clause, reference)):
                async with aclosing(
                    self._line(part, "" if index else clause, reference, buffered_until, deadline)
                ) as pieces:
                    async for piece in pieces:
                        yield piece

    async def _line(
        self, text: str, label: str, reference: Codes | None, buffered_until: Deadline, deadline: Deadline
    ) -> AsyncGenerator[Speech, None]:
        clock, sampler = asyncio.get_running_loop().time, self.backbone.sampler(text)
        buffering = not self.meter.keeps_up
        frames: list[Codes] = []
        known, spent, since = 0, 0.0, 0.0

        async def piece() -> Speech:
            samples = await self.decoder.decode(np.array(frames), known, deadline)
            buffered_until.extend(len(samples) / RATE)
            return Speech(Audio(samples, RATE), "" if known else label, cut_short=sampler.cut_short)

        async with aclosing(self.backbone.frames(text, reference, sampler, deadline)) as stream:
            async for frame in stream:
                trace("moss", codes=frame.tolist())
                note_progress()
                frames.append(frame)
                # A piece decodes the earlier frames again, so it is as long as the buffered audio allows.
                wanted = min(LONGEST_PIECE, (buffered_until.at - clock()) / FRAME_SECONDS / 2)
                ready = await piece() if not buffering and len(frames) - known >= wanted else None
                # Neither the lead-in of 32 steps counts, nor the wait for the loudspeaker.
                spent += clock() - since if len(frames) > 1 else 0
                self.meter.record(len(frames) - 1, spent)
                if ready:
                    known = len(frames)
                    yield ready
                since = clock()
        if len(frames) > known:
            yield await piece()
        if sampler.cut_short:
            self._notify(
                f"MOSS did not stop after {text[:40]!r}, and was cut off at "
                f"{len(frames) * FRAME_SECONDS:.1f} s."
            )


@dataclass(frozen=True, eq=False)
class MossVoice:
    moss: Moss
    reference: Codes | None

    def __str__(self) -> str:
        return f"{self.moss.backbone.model}, MOSS's codec on {self.moss.decoder.device}"

    def speak(self, clauses: Flow[str], deadline: Deadline, speed: float = 1.0) -> Flow[Speech]:
        """MOSS has no control for `speed`."""
        return clauses.through(partial(self.moss.speech, self.reference, deadline), SPEECH_BOUND)
