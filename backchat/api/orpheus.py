"""Orpheus's codes, for programs that decode or store them themselves."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from backchat.api.loaded import Loaded
from backchat.assembly.loader import Loader
from backchat.config.loading import load_settings
from backchat.config.settings import Settings
from backchat.engines.tts.orpheus.backbone import Backbone
from backchat.engines.tts.orpheus.spec import BACKBONE
from backchat.pipeline.scheduling.deadline import Deadline


class Orpheus(Loaded[Backbone]):
    """`async with Orpheus()` loads the model that the `tts` settings name, and neither SNAC nor torch."""

    def __init__(
        self, settings: Settings | None = None, *, on_notice: Callable[[str], None] | None = None
    ) -> None:
        super().__init__(settings or load_settings(preset="gpu"), on_notice)

    async def _load(self, loader: Loader) -> Backbone:
        loader.use("tts", BACKBONE)
        backbone: Backbone = await loader.load("tts")
        return backbone

    async def frames(self, text: str) -> AsyncGenerator[tuple[int, ...], None]:
        """Frames of seven codes from 0 to 4095, each for 2,048 samples at 24 kHz.

        Code 0 is SNAC's coarsest level; codes 1 and 4 are the middle one; codes 2, 3, 5 and 6 the finest.
        """
        backbone = self._models
        for part in backbone.parts(text.strip()) if text.strip() else []:
            async with aclosing(backbone.frames(part, Deadline.now())) as frames:
                async for frame in frames:
                    yield frame
