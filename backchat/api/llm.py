"""The LLM on its own."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, Unpack

import numpy as np
from numpy.typing import NDArray

from backchat.api.loaded import Loaded
from backchat.api.request import GenerateKwargs, GenerationRequest
from backchat.api.stops import StopStrings
from backchat.assembly.loader import Loader
from backchat.config.loading import load_settings
from backchat.config.settings import Settings
from backchat.pipeline.chat import Usage
from backchat.pipeline.interfaces import TextModel

Asked = str | Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Generation:
    """A finished text. The times are the model's own, without waits for the reader."""

    text: str
    tokens_generated: int
    prefill_time_ms: float
    generation_time_ms: float
    tokens_per_sec: float
    prompt_tokens: int
    finish_reason: Literal["end", "stop", "length"]


class Writing:
    """`result` is whole once `pieces` has ended."""

    def __init__(self, model: TextModel, settings: Settings, request: GenerationRequest) -> None:
        self._model = model
        self._prompt = request.to_prompt(settings)
        self._sampling = request.sampling(settings.llm)
        self._stops = StopStrings(request.stop)
        self._usage = Usage()
        self._text = ""

    async def pieces(self) -> AsyncGenerator[str, None]:
        async with aclosing(await self._model.write(self._prompt, self._sampling)) as written:
            async for part in written:
                if isinstance(part, Usage):
                    self._usage = part
                elif isinstance(part, str) and (text := self._stops.feed(part)):
                    self._text += text
                    yield text
                if self._stops.matched:
                    return
        if rest := self._stops.rest():
            self._text += rest
            yield rest

    async def finish(self) -> Generation:
        async for _ in self.pieces():
            pass
        return self.result

    @property
    def result(self) -> Generation:
        usage = self._usage
        speed = usage.generated_tokens / usage.generation_seconds if usage.generation_seconds else 0.0
        return Generation(
            self._text,
            usage.generated_tokens,
            round(usage.prefill_seconds * 1000, 3),
            round(usage.generation_seconds * 1000, 3),
            round(speed, 2),
            usage.prompt_tokens,
            "stop" if self._stops.matched else "length" if usage.ran_out else "end",
        )


class Llm(Loaded[TextModel]):
    """`async with Llm()` loads only the model that the `llm` settings name.

    A prompt is a user's message, a list of `{"role": ..., "content": ...}`, or with `raw=True` text to go on
    from. Calls made at the same time are generated in one batch, `llm.slots` at once.
    """

    def __init__(
        self, settings: Settings | None = None, *, on_notice: Callable[[str], None] | None = None
    ) -> None:
        super().__init__(settings or load_settings(), on_notice)

    async def _load(self, loader: Loader) -> TextModel:
        return await loader.text_model()

    async def generate(self, prompt: Asked, **options: Unpack[GenerateKwargs]) -> Generation:
        """The whole text, with its timings."""
        return await Writing(self._models, self._settings, _request(prompt, options)).finish()

    def stream(self, prompt: Asked, **options: Unpack[GenerateKwargs]) -> AsyncGenerator[str, None]:
        """The text in pieces, written only a little ahead of the reader."""
        return Writing(self._models, self._settings, _request(prompt, options)).pieces()

    async def logits(
        self, prompt: Asked, *, system: str | None = None, raw: bool = False
    ) -> NDArray[np.float32]:
        """The score of each token id as the prompt's next, before any penalty or temperature."""
        request = _request(prompt, {"system": system, "raw": raw})
        return await self._models.logits(request.to_prompt(self._settings))


def _request(prompt: Asked, options: GenerateKwargs) -> GenerationRequest:
    return GenerationRequest.checked({"prompt" if isinstance(prompt, str) else "messages": prompt, **options})
