"""The output: it holds, plays, pauses and drops the speech of replies, and reports what was heard."""

import asyncio
from typing import Protocol

import numpy as np

from backchat.audio_io.audio import Resampler, Samples, silence
from backchat.audio_io.devices import Loudspeaker, PlayQueue
from backchat.pipeline.output.reports import Played, Report
from backchat.pipeline.voice.speech import Speech

REPORT_SECONDS = 0.01
REWIND_SECONDS = 3.0


class Output(Protocol):
    """Plays one character's replies. What is written for a reply is buffered, unheard, until `play`."""

    def hold(self, reply: int) -> None: ...

    async def write(self, reply: int, speech: Speech) -> None:
        """Waits while enough is already buffered: this is where backpressure starts."""

    def end(self, reply: int) -> None:
        """Nothing more will be written."""

    def play(self, reply: int, at: float) -> None:
        """Start, or resume, `at` seconds into the reply."""

    def pause(self) -> None: ...

    def drop(self, reply: int) -> None: ...

    async def run(self, report: Report) -> None: ...


class _ReplyAudio:
    """A reply's audio at the loudspeaker's rate, from a little before what has been played."""

    def __init__(self, reply: int, rate: int) -> None:
        self.reply = reply
        self.resampler = Resampler(rate)
        self.samples = silence(0)
        self.first = 0
        self.played = 0
        self.ended = False
        self.dry = False
        self.underruns = 0

    @property
    def unplayed(self) -> int:
        return self.first + len(self.samples) - self.played

    def append(self, samples: Samples, keep_before: int) -> None:
        spent = max(0, self.played - keep_before - self.first)
        self.samples = np.concatenate([self.samples[spent:], samples])
        self.first += spent
        if self.dry and len(samples):
            self.underruns += 1
            self.dry = False


class Playout:
    """The `Output` that feeds a loudspeaker."""

    def __init__(self, loudspeaker: Loudspeaker, buffer_seconds: float) -> None:
        self._loudspeaker = loudspeaker
        self._rate = loudspeaker.rate
        self._max_unplayed = buffer_seconds * self._rate
        self._tracks: dict[int, _ReplyAudio] = {}
        self._playing: _ReplyAudio | None = None
        self._started_at = 0
        self._active = asyncio.Event()
        self._advanced = asyncio.Event()

    @property
    def position(self) -> float | None:
        """How many seconds into its reply the loudspeaker has played, while one is playing."""
        return self._reached / self._rate if self._playing else None

    @property
    def _reached(self) -> int:
        return self._started_at + self._loudspeaker.queue.heard

    def hold(self, reply: int) -> None:
        self._tracks[reply] = _ReplyAudio(reply, self._rate)

    async def write(self, reply: int, speech: Speech) -> None:
        track = self._tracks[reply]
        while track.unplayed >= self._max_unplayed:
            self._advanced.clear()
            await self._advanced.wait()
        self._append(track, track.resampler.convert(speech.audio))

    def end(self, reply: int) -> None:
        if (track := self._tracks.get(reply)) is None:
            return  # a stage failed while its reply was being dropped
        track.dry = False
        self._append(track, track.resampler.flush())
        track.ended = True

    def play(self, reply: int, at: float) -> None:
        self.pause()
        track = self._playing = self._tracks[reply]
        track.played = self._started_at = min(max(round(at * self._rate), track.first), track.played)
        queue = PlayQueue()
        queue.append(track.samples[track.played - track.first :])
        self._loudspeaker.queue = queue
        self._active.set()

    def pause(self) -> None:
        if self._playing:
            self._loudspeaker.queue.stop()
            self._playing.played = self._reached
        self._playing = None
        self._active.clear()

    def drop(self, reply: int) -> None:
        if self._tracks.pop(reply, None) is self._playing:
            self.pause()

    async def run(self, report: Report) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._loudspeaker.run())
            while True:
                await self._active.wait()
                await asyncio.sleep(REPORT_SECONDS)
                if progress := self.progress():
                    report(progress)

    def progress(self) -> Played | None:
        """The playing reply's position, if that has changed. `run` polls it."""
        if (track := self._playing) is None:
            return None
        before, track.played = track.played, self._reached
        self._advanced.set()
        track.dry = track.played > 0 and not track.unplayed
        finished = track.ended and not track.unplayed
        if not finished and track.played == before:
            return None
        return Played(track.reply, track.played / self._rate, finished, track.underruns)

    def _append(self, track: _ReplyAudio, samples: Samples) -> None:
        track.append(samples, keep_before=round(REWIND_SECONDS * self._rate))
        if track is self._playing:
            self._loudspeaker.queue.append(samples)
