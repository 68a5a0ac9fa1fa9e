"""Builds engines from settings: the only place that knows both the engines and the agent."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import psutil

from backchat.agent.listener import Ears
from backchat.audio_io.audio import LISTENING_RATE, silence
from backchat.config.settings import Settings, TtsSettings
from backchat.engines import piper, smart_turn
from backchat.engines.llama import files as llama_files
from backchat.engines.llama.chat import LlamaChat
from backchat.engines.remote_llm import RemoteLlm
from backchat.engines.silero import Silero
from backchat.engines.store import ModelStore
from backchat.engines.whisper import files as whisper_files
from backchat.engines.whisper.recogniser import Whisper
from backchat.errors import InputError, Notify, PromptTooLong
from backchat.pipeline.gate import Deadline, Gate
from backchat.pipeline.interfaces import LanguageModel, Message, Voice
from backchat.pipeline.line import render_line
from backchat.threads import in_thread

CLOSING_SECONDS = 1.0


class _Closable(Protocol):
    def close(self) -> None: ...


E = TypeVar("E", bound=_Closable)


@dataclass(frozen=True)
class Engines:
    """Loaded once, and shared by every conversation."""

    settings: Settings
    llm: LanguageModel
    voice: Voice
    ears: Ears | None


def fetchers(settings: Settings, store: ModelStore) -> dict[str, Callable[[], Path | None]]:
    """For each model that these settings use, the call that gets its files."""
    return {
        "asr": partial(whisper_files.fetch, store, settings.asr),
        "llm": (lambda: None) if settings.llm.url else partial(llama_files.fetch, store, settings.llm),
        "tts": partial(piper.fetch, store, settings.tts),
        "turn": partial(smart_turn.fetch, store, settings.turn),
    }


class Loader:
    """Fetches, loads and warms engines, away from the event loop. `open_loader` closes them all."""

    def __init__(self, settings: Settings, notify: Notify, closing: AsyncExitStack) -> None:
        self._settings = settings
        self._store = ModelStore(settings.runtime.model_dir, notify)
        self._threads = settings.runtime.threads
        self._gate = Gate(max(1, (psutil.cpu_count(logical=False) or 1) // self._threads))
        self._closing = closing
        self.loaded: list[_Closable] = []

    async def engines(self, *, listen: bool = True) -> Engines:
        llm = await self.llm()
        voice = await self.voice()
        return Engines(self._settings, llm, voice, await self.ears() if listen else None)

    async def llm(self) -> LanguageModel:
        settings = self._settings.llm
        llm: LanguageModel
        if settings.url:
            llm = remote = RemoteLlm(settings)
            self._closing.push_async_callback(remote.aclose)
            await remote.connect()
        else:
            path = await in_thread(partial(llama_files.fetch, self._store, settings))
            llm = await self._load(partial(LlamaChat, path, settings, self._threads, self._gate))
        try:
            await llm.prepare([Message("system", self._settings.agent.instructions)])
        except PromptTooLong as error:
            raise InputError(f"agent.instructions leave no room for a conversation: {error}") from None
        return llm

    async def voice(self, settings: TtsSettings | None = None) -> Voice:
        settings = settings or self._settings.tts
        folder = await in_thread(partial(piper.fetch, self._store, settings))
        voice = await self._load(partial(piper.Piper, folder, settings.speed, self._threads, self._gate))
        await render_line(voice, "Hello.", LISTENING_RATE)
        return voice

    async def ears(self) -> Ears:
        settings, threads, gate = self._settings, self._threads, self._gate
        second = silence(LISTENING_RATE)
        folder = await in_thread(partial(whisper_files.fetch, self._store, settings.asr))
        recogniser = await self._load(partial(Whisper, folder, settings.asr.language, threads, gate))
        await recogniser.transcribe(second, (), Deadline.now())
        turn_model = None
        if path := await in_thread(partial(smart_turn.fetch, self._store, settings.turn)):
            turn_model = await self._load(partial(smart_turn.SmartTurn, path, threads, gate))
            await turn_model.finished(second, Deadline.now())
        return Ears(await self._load(Silero), recogniser, turn_model)

    async def _load(self, build: Callable[[], E]) -> E:
        engine = await in_thread(build, discard=lambda late: late.close())
        self.loaded.append(engine)
        return engine


@asynccontextmanager
async def open_loader(settings: Settings, notify: Notify) -> AsyncIterator[Loader]:
    async with AsyncExitStack() as closing:
        loader = Loader(settings, notify, closing)
        try:
            yield loader
        finally:
            # A model in the middle of a long call is closed when that returns, without us.
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSING_SECONDS):
                    await asyncio.gather(*(in_thread(engine.close) for engine in loader.loaded))
