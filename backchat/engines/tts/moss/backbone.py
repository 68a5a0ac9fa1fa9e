"""From a line of text to frames of 32 codes, on the same llama.cpp engine as the LLM."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from backchat.config.settings import TtsSettings
from backchat.engines.llm.llama.native import Model
from backchat.engines.llm.llama.scheduler import Scheduler
from backchat.engines.tts.line_length import max_seconds, parts_that_fit
from backchat.engines.tts.moss.files import TOKENIZER, MossFiles
from backchat.engines.tts.moss.prompt import Prompts
from backchat.engines.tts.moss.rows import BOOKS, DELAY_SLOT, FRAME_SECONDS, Codes, Undelay, unpack
from backchat.engines.tts.moss.sampler import RowSampler
from backchat.engines.tts.moss.tables import Tables
from backchat.errors import InputError
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler


def max_frames(text: str) -> int:
    return round(max_seconds(text) / FRAME_SECONDS)


class MossBackbone:
    def __init__(
        self,
        files: MossFiles,
        settings: TtsSettings,
        threads: int,
        compute: ComputeScheduler,
        gpu: int | None,
    ) -> None:
        self._settings = settings
        self.prompts = Prompts(files.folder / TOKENIZER)
        with ExitStack() as closing:
            self.model = Model(files.backbone, gpu, settings.gpu_layers)
            closing.callback(self.model.close)
            header, tokens = self.model.header, self.model.vocabulary_size
            if header.architecture != "qwen3" or tokens <= DELAY_SLOT:
                raise InputError(
                    f"tts.model: {files.backbone} is not MOSS-TTS's backbone, a qwen3 with over {DELAY_SLOT} "
                    f"tokens: it is a {header.architecture} with {tokens}"
                )
            self.tables = Tables(files.folder, header.width)
            self.scheduler = Scheduler(
                self.model, settings, threads, compute, self.tables.embed, hidden=True, fresh=True
            )
            closing.callback(self.scheduler.close)
            self._closing = closing.pop_all()

    def parts(self, text: str, reference: Codes | None) -> list[str]:
        def rows_for(part: str) -> int:
            return len(self.prompts.rows(part, reference)) + max_frames(part) + BOOKS - 1

        return parts_that_fit(text, rows_for, self._settings.context)

    def sampler(self, text: str) -> RowSampler:
        return RowSampler(self.tables, self._settings, max_frames(text))

    async def frames(
        self, text: str, reference: Codes | None, sampler: RowSampler, deadline: Deadline
    ) -> AsyncGenerator[Codes, None]:
        """The frames of a piece from `parts`."""
        prompt, undelay = self.prompts.rows(text, reference), Undelay()
        stream = self.scheduler.generate(prompt, sampler, max_frames(text) + BOOKS - 1, deadline)
        async with aclosing(stream):
            async for row in stream:
                if (frame := undelay.feed(unpack(row)[1])) is not None:
                    yield frame

    def close(self) -> None:
        self._closing.close()
