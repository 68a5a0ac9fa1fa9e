"""Makes a pipeline recogniser of any object with `transcribe(audio)`, and perhaps `open_stream(hints)`."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from backchat.audio_io.audio import LISTENING_RATE, Audio, Samples
from backchat.config.settings import Settings
from backchat.engines.custom.method import EngineMethod
from backchat.engines.custom.supervision import supervised_call
from backchat.errors import InputError, Notify
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority

FINISH_SECONDS = 0.5
"""How long a `feed` may go on after a pause. Cancelling it at once would lose the stream's work."""


@dataclass(frozen=True)
class CustomRecogniser:
    method: EngineMethod
    timeout: float

    def __str__(self) -> str:
        return self.method.label

    async def transcribe(self, samples: Samples, hints: Sequence[str], deadline: Deadline) -> str:
        if not len(samples):
            return ""
        call = partial(self.method, Audio(samples, LISTENING_RATE), hints=tuple(hints), deadline=deadline.at)
        text = await supervised_call(call, self.method.label, self.timeout, deadline.priority)
        return _checked_text(text, self.method.label)


@dataclass(frozen=True)
class CustomStreamingRecogniser(CustomRecogniser):
    opener: EngineMethod

    def open_stream(self) -> "CustomStream":
        return CustomStream(self)


class CustomStream:
    """Gives the engine's stream each sample once, and one call at a time."""

    def __init__(self, recogniser: CustomStreamingRecogniser) -> None:
        self._recogniser = recogniser
        self._feed: EngineMethod | None = None
        self._samples_fed = 0
        """Zero during a call, and after one that did not end well: then the next opens a new stream."""
        self._feeding: asyncio.Task[str] | None = None

    async def partial(self, samples: Samples, hints: Sequence[str], deadline: Deadline) -> str:
        if self._feeding:
            await asyncio.wait([self._feeding])
        feeding = self._feeding = asyncio.create_task(self._catch_up(samples, hints, deadline, flush=False))
        feeding.add_done_callback(lambda task: task.cancelled() or task.exception())  # none may be waiting
        try:
            return await asyncio.shield(feeding)
        except asyncio.CancelledError:
            await asyncio.wait([feeding], timeout=FINISH_SECONDS)
            raise
        finally:
            feeding.cancel()

    async def transcribe(self, samples: Samples, hints: Sequence[str], deadline: Deadline) -> str:
        if self._feeding and self._feed and "flush" in self._feed.options:
            await asyncio.wait([self._feeding], timeout=FINISH_SECONDS)
            if 0 < self._samples_fed < len(samples):
                return await self._catch_up(samples, hints, deadline, flush=True)
        return await self._recogniser.transcribe(samples, hints, deadline)

    async def _catch_up(self, samples: Samples, hints: Sequence[str], deadline: Deadline, flush: bool) -> str:
        opener, label = self._recogniser.opener, f"the stream of {self._recogniser}"
        supervised = partial(
            supervised_call, seconds=self._recogniser.timeout, priority=WorkPriority.FOREGROUND
        )
        fed, self._samples_fed = self._samples_fed, 0
        if self._feed is None or not fed:
            stream = await supervised(partial(opener, tuple(hints)), opener.label)
            self._feed = EngineMethod(stream, label, "feed", "audio", {"flush", "deadline"}, streams=False)
        call = partial(self._feed, Audio(samples[fed:], LISTENING_RATE), flush=flush, deadline=deadline.at)
        text = _checked_text(await supervised(call, label), label)
        self._samples_fed = len(samples)
        return text


def _checked_text(text: object, label: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{label} gave {type(text).__name__}, and should give str")
    return text.strip()


def adapt_recogniser(engine: object, label: str, settings: Settings, notify: Notify) -> CustomRecogniser:
    method = EngineMethod(engine, label, "transcribe", "audio", {"hints", "deadline"}, streams=False)
    if settings.asr.hints and "hints" not in method.options:
        notify(f"asr.hints is set, but the transcribe method of {label} takes no `hints`.")
    if getattr(engine, "open_stream", None) is None:
        return CustomRecogniser(method, settings.runtime.timeout)
    opener = EngineMethod(engine, label, "open_stream", "hints", (), streams=False)
    return CustomStreamingRecogniser(method, settings.runtime.timeout, opener)
