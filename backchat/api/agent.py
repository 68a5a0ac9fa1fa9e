"""The loaded models, ready to talk."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Self

from backchat.api.conversation import Conversation, open_conversation
from backchat.assembly.loader import Engines, open_loader
from backchat.audio_io.routing import Route
from backchat.config.loading import load_settings
from backchat.config.settings import Settings
from backchat.errors import BackchatError
from backchat.pipeline.graph import Stage
from backchat.pipeline.speech import Speech


class Agent:
    """`async with Agent()` loads the models, downloading them the first time, and frees them afterwards.

    `on_notice` is told of fallbacks while loading, on any thread; by default they are logged as warnings.
    """

    def __init__(
        self, settings: Settings | None = None, *, on_notice: Callable[[str], None] | None = None
    ) -> None:
        self._settings = settings or load_settings()
        self._notify = on_notice or logging.getLogger("backchat").warning
        self._closing = AsyncExitStack()
        self._engines: Engines | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as closing:
            loader = await closing.enter_async_context(open_loader(self._settings, self._notify))
            self._engines = await loader.engines()
            self._closing = closing.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._engines = None
        await self._closing.aclose()

    def talk(
        self,
        *,
        input: str | os.PathLike[str] | None = None,
        output: str | os.PathLike[str] | None = None,
        microphone: bool = True,
        text_stages: Sequence[Stage[str, str]] = (),
        speech_stages: Sequence[Stage[Speech, Speech]] = (),
    ) -> AbstractAsyncContextManager[Conversation]:
        """A conversation with a history of its own, which lasts until its `async with` block ends.

        `input` and `output` are audio files to use in place of the sound card. With no `input` and
        `microphone=False`, turns come only from `Conversation.say`. `text_stages` rewrite the
        clauses on their way to the voice, and `speech_stages` the speech that comes out of it.
        """
        if self._engines is None:
            raise BackchatError("the models are not loaded: use `async with Agent() as agent`")
        input_file, output_file = (None if name is None else Path(name) for name in (input, output))
        route = Route(self._settings.audio, input_file, output_file, listen=microphone)
        return open_conversation(self._engines, route.open, text_stages, speech_stages)
