"""The output that speaks through a full-duplex model, which runs on the microphone's clock."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from backchat.audio_io.audio import Audio, Framer, Resampler, Samples, rms, silence
from backchat.audio_io.devices import Loudspeaker
from backchat.audio_io.files import VirtualLoudspeaker
from backchat.config.settings import Settings
from backchat.errors import describe
from backchat.pipeline.interfaces import DUPLEX_FRAME, DUPLEX_RATE, DuplexStream, ForcedFrame
from backchat.pipeline.output.duplex_feeder import FRAME_SECONDS, DuplexFeeder
from backchat.pipeline.output.reports import (
    DuplexFellSilent,
    DuplexRestarted,
    DuplexWord,
    NoticeRaised,
    Played,
    Report,
    StageFailed,
)
from backchat.pipeline.scheduling.watchdog import Watchdog
from backchat.pipeline.trace import trace

QUIET = 0.01
PAUSE_FRAMES = 13
# The share of `duplex.max_steps` from which a pause is used to start afresh.
ROLL_OVER_FROM = 0.8
# Played before the first frame, so that a step which is a little slower than the last leaves no gap.
CUSHION_SECONDS = 0.04
# After the input ends, the model has this long to begin an answer, and this long in all.
ANSWER_WITHIN = 2.0
LONGEST_ANSWER = 20.0

_SILENT = ForcedFrame(silence(DUPLEX_FRAME))


class DuplexOutput(DuplexFeeder):
    """The loudspeaker plays only the model. Replies reach it by being forced into the model's own stream.

    Between files there is no clock to keep up with, so the input waits for each step and nothing is dropped.
    """

    def __init__(
        self,
        character: str,
        stream: DuplexStream,
        loudspeaker: Loudspeaker,
        settings: Settings,
        *,
        live_input: bool,
    ) -> None:
        super().__init__(settings.audio.buffer)
        self._character = character
        self._stream = stream
        self._out = loudspeaker
        self._settings = settings.duplex
        self._timeout = settings.runtime.timeout
        self._failing = False
        self._improvises = settings.duplex.improvise or settings.duplex.mode == "alone"
        self._lockstep = (
            loudspeaker if isinstance(loudspeaker, VirtualLoudspeaker) and not live_input else None
        )
        self._report: Report = lambda _: None
        self._inward = Resampler(DUPLEX_RATE, live=True)
        self._outward = Resampler(loudspeaker.rate, live=True)
        self._framer = Framer(DUPLEX_FRAME)
        self._heard: asyncio.Queue[Samples] = asyncio.Queue()
        self._seconds_heard = 0.0
        self._steps = 0
        self._skipped = 0
        self._skips_worth_a_notice = 1
        self._frames_unheard = 0
        self._frames_wordless = PAUSE_FRAMES
        self._word = ""
        # Progress is reported when its frame sounds: a step after it went in, and after those before it.
        self._inside: Played | None = None
        self._sounding: deque[tuple[int, Played]] = deque()

    @property
    def clock(self) -> Callable[[], float] | None:
        """The input's own time, where that may fall behind the wall's."""
        return (lambda: self._seconds_heard) if self._lockstep else None

    def may_still_answer(self, seconds_since_input: float) -> bool:
        speaking = self._frames_wordless < PAUSE_FRAMES
        return self._improvises and seconds_since_input < (LONGEST_ANSWER if speaking else ANSWER_WITHIN)

    def reset(self, reason: str) -> None:
        self._report(DuplexRestarted(self._character, reason, self._steps))
        self._start_afresh()

    async def hear(self, audio: Audio) -> None:
        if self._lockstep:
            before, after = self._seconds_heard, self._seconds_heard + audio.seconds
            self._lockstep.advance(round(after * self._out.rate) - round(before * self._out.rate))
        self._seconds_heard += audio.seconds
        while self._sounding and self._sounding[0][0] <= self._out.queue.taken:
            self._report(self._sounding.popleft()[1])
        for frame in self._framer.cut(self._inward.convert(audio)):
            self._heard.put_nowait(frame)
        if self._lockstep:
            await self._heard.join()
        elif self._heard.qsize() * FRAME_SECONDS > self._settings.max_lag:
            self._catch_up()

    async def run(self, report: Report) -> None:
        self._report = report
        async with asyncio.TaskGroup() as tasks:
            if not self._lockstep:
                tasks.create_task(self._out.run())
            while True:
                await self._step(await self._heard.get())
                self._heard.task_done()

    async def _step(self, heard: Samples) -> None:
        reply = self.next_frame()
        leaving, self._inside = self._inside, self.progress()
        began = time.perf_counter()
        try:
            async with Watchdog("Moshi", self._timeout):
                frame = await self._stream.step(heard, reply or (None if self._improvises else _SILENT))
        except Exception as error:
            self._recover(error, in_reply=bool(reply or leaving))
            return
        self._failing = False
        trace(
            "duplex",
            step=self._steps,
            seconds=time.perf_counter() - began,
            forced=bool(reply),
            text=frame.text,
        )
        self._steps += 1
        self._sound(frame.samples, leaving)
        self._note_text(frame.text)
        self._frames_unheard = 0 if reply or rms(heard) > QUIET else self._frames_unheard + 1
        is_pause = min(self._frames_unheard, self._frames_wordless) >= PAUSE_FRAMES
        if self._steps >= self._settings.max_steps * (ROLL_OVER_FROM if is_pause else 1):
            self.reset("silence" if is_pause else "limit")

    def _recover(self, error: Exception, in_reply: bool) -> None:
        """A run of failures is reported once, and again for each reply that it ends."""
        if in_reply or not self._failing:
            self._report(StageFailed("reply_failed", describe(error), self._character))
        self._failing, self._inside = True, None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._stream.reset()
        self._steps, self._word, self._frames_wordless = 0, "", PAUSE_FRAMES

    def _sound(self, samples: Samples, progress: Played | None) -> None:
        queue, rate = self._out.queue, self._out.rate
        if not queue.appended:
            queue.append(silence(round(CUSHION_SECONDS * rate)))
        begins = queue.appended
        # After a late step, frames pile up at the loudspeaker. Leaving quiet ones out wins the delay back.
        backlog = (queue.appended - queue.taken) / rate
        is_spare = progress is None and rms(samples) < QUIET and backlog > 2 * FRAME_SECONDS
        if not is_spare and backlog < 2 * self._settings.max_lag:
            queue.append(self._outward.convert(Audio(samples, DUPLEX_RATE)))
        if progress:
            self._sounding.append((queue.appended if progress.finished else begins + 1, progress))

    def _note_text(self, piece: str) -> None:
        """A word is whole once the next one begins, or a frame has no text."""
        if not piece or piece.startswith(" "):
            if self._word.strip():
                self._report(DuplexWord(self._character, self._word.strip()))
            self._word = ""
        self._word += piece
        self._frames_wordless = 0 if piece else self._frames_wordless + 1
        if self._frames_wordless == PAUSE_FRAMES:
            self._report(DuplexFellSilent(self._character))

    def _catch_up(self) -> None:
        while self._heard.qsize() > 1:
            self._heard.get_nowait()
            self._heard.task_done()
            self._skipped += 1
        if self._skipped >= self._skips_worth_a_notice:
            self._skips_worth_a_notice = 4 * self._skipped
            self._report(
                NoticeRaised(
                    f"Moshi is running late, and has missed {self._skipped * FRAME_SECONDS:.1f} s of the "
                    "microphone so far. It needs a step every 80 ms: check duplex.device."
                )
            )
