"""From a line of text to frames of SNAC codes, on the same llama.cpp engine as the LLM."""

import copy
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from backchat.config.settings import TtsSettings
from backchat.engines.llm.llama.native import Model
from backchat.engines.llm.llama.scheduler import Scheduler
from backchat.engines.llm.llama.template import plain_tokens
from backchat.engines.tts.line_length import max_seconds, parts_that_fit
from backchat.engines.tts.orpheus import tokens
from backchat.engines.tts.orpheus.files import VOICES, InputTable, OrpheusFiles, check_model
from backchat.errors import Notify
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler


def max_frames(text: str) -> int:
    return round(max_seconds(text) / tokens.FRAME_SECONDS)


class Backbone:
    def __init__(
        self,
        files: OrpheusFiles,
        settings: TtsSettings,
        threads: int,
        compute: ComputeScheduler,
        gpu: int | None,
        notify: Notify,
    ) -> None:
        self._settings = settings
        self._notify = notify
        self._first_row = tokens.END_OF_SPEECH if files.trimmed else 0
        with ExitStack() as closing:
            self._words = self.model = Model(
                files.original, gpu, settings.gpu_layers, vocabulary_only=bool(files.trimmed)
            )
            closing.callback(self._words.close)
            check_model(self._words)
            embed = None
            if files.trimmed:
                self.model, embed = (
                    Model(files.trimmed / "model.gguf", gpu, settings.gpu_layers),
                    InputTable(files.trimmed),
                )
                closing.callback(self.model.close)
            self.scheduler = Scheduler(self.model, settings, threads, compute, embed)
            closing.callback(self.scheduler.close)
            self._closing = closing.pop_all()

    def as_voice(self, name: str) -> "Backbone":
        """The same loaded model, speaking as `name`."""
        other = copy.copy(self)
        other._settings = self._settings.model_copy(update={"voice": name})
        return other

    def prompt(self, text: str) -> list[int]:
        return tokens.prompt_for(plain_tokens(self._words, f"{self._settings.voice or VOICES[0]}: {text}"))

    def parts(self, text: str) -> list[str]:
        def tokens_for(part: str) -> int:
            return len(self.prompt(part)) + tokens.SLOTS * max_frames(part)

        return parts_that_fit(text, tokens_for, self._settings.context)

    async def frames(self, text: str, deadline: Deadline) -> AsyncGenerator[tokens.Frame, None]:
        """The frames of a piece from `parts`."""
        sampler = tokens.SlotSampler(self._settings, self._first_row)
        limit, made, codes = max_frames(text), 0, []
        stream = self.scheduler.generate(self.prompt(text), sampler, tokens.SLOTS * limit, deadline)
        async with aclosing(stream):
            async for token in stream:
                codes.append((token - tokens.FIRST_AUDIO) % tokens.CODES)
                if len(codes) == tokens.SLOTS:
                    yield tuple(codes)
                    made, codes = made + 1, []
        if made == limit:
            self._notify(
                f"Orpheus did not stop after {text[:40]!r}, and was cut off at "
                f"{limit * tokens.FRAME_SECONDS:.1f} s. If that happens often, raise tts.repetition_penalty."
            )

    def close(self) -> None:
        self._closing.close()
