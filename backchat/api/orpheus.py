"""Orpheus's codes, for programs that decode or store them themselves."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Self

from backchat.assembly.loader import open_loader
from backchat.config.loading import load_settings
from backchat.config.settings import Settings
from backchat.engines.orpheus.backbone import Backbone
from backchat.errors import BackchatError
from backchat.pipeline.gate import Deadline


class Orpheus:
    """`async with Orpheus()` loads the model that the `tts` settings name, and neither SNAC nor torch."""

    def __init__(
        self, settings: Settings | None = None, *, on_notice: Callable[[str], None] | None = None
    ) -> None:
        self._settings = settings or load_settings(preset="gpu")
        self._notify = on_notice or logging.getLogger("backchat").warning
        self._closing = AsyncExitStack()
        self._backbone: Backbone | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as closing:
            loader = await closing.enter_async_context(open_loader(self._settings, self._notify))
            self._backbone = await loader.orpheus_backbone()
            self._closing = closing.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._backbone = None
        await self._closing.aclose()

    async def frames(self, text: str) -> AsyncGenerator[tuple[int, ...], None]:
        """Frames of seven codes from 0 to 4095, each for 2,048 samples at 24 kHz.

        Code 0 is SNAC's coarsest level; codes 1 and 4 are the middle one; codes 2, 3, 5 and 6 the finest.
        """
        if (backbone := self._backbone) is None:
            raise BackchatError("the model is not loaded: use `async with Orpheus() as orpheus`")
        for part in backbone.parts(text.strip()) if text.strip() else []:
            async with aclosing(backbone.frames(part, Deadline.now())) as frames:
                async for frame in frames:
                    yield frame
