"""Makes a pipeline recogniser of any object with `transcribe(audio)`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from backchat.audio_io.audio import LISTENING_RATE, Audio, Samples
from backchat.config.settings import Settings
from backchat.engines.custom.method import EngineMethod
from backchat.engines.custom.supervision import supervised_call
from backchat.errors import InputError, Notify
from backchat.pipeline.scheduling.deadline import Deadline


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
        if not isinstance(text, str):
            raise InputError(f"{self} gave {type(text).__name__}, and should give str")
        return text.strip()


def adapt_recogniser(engine: object, label: str, settings: Settings, notify: Notify) -> CustomRecogniser:
    method = EngineMethod(engine, label, "transcribe", "audio", {"hints", "deadline"}, streams=False)
    if settings.asr.hints and "hints" not in method.options:
        notify(f"asr.hints is set, but the transcribe method of {label} takes no `hints`.")
    return CustomRecogniser(method, settings.runtime.timeout)
