"""Fetches, loads and warms the engines that the settings ask for."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
import psutil

from backchat.agent.runtime.engines import Engines, InputEngines
from backchat.assembly import needs
from backchat.assembly.budget import OverBudget, Plan, fit
from backchat.assembly.estimate import Need, Stage, estimate, stages_of
from backchat.assembly.files import Files
from backchat.audio_io.audio import LISTENING_RATE, silence
from backchat.config.loading import with_values
from backchat.config.settings import Settings, TtsSettings
from backchat.engines import placement
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.llm.llama.chat import LlamaChat
from backchat.engines.llm.llama.engine import LlamaEngine
from backchat.engines.llm.llama.text import LlamaText
from backchat.engines.llm.remote import RemoteLlm
from backchat.engines.store import ModelStore
from backchat.engines.tts import piper
from backchat.engines.tts.moss.backbone import MossBackbone
from backchat.engines.tts.moss.codec import Decoder
from backchat.engines.tts.moss.voice import Moss, MossVoice
from backchat.engines.tts.orpheus import files as orpheus_files
from backchat.engines.tts.orpheus.backbone import Backbone
from backchat.engines.turn import smart_turn
from backchat.engines.turn.silero import Silero
from backchat.errors import BackchatError, InputError, Notify, PromptTooLong
from backchat.pipeline.chat import Message
from backchat.pipeline.interfaces import DuplexModel, LanguageModel, TextModel, Voice
from backchat.pipeline.output.line import render_line
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.voice.voices import Voices
from backchat.threads import in_thread

if TYPE_CHECKING:
    from backchat.engines.tts.orpheus.voice import OrpheusVoice

CLOSING_SECONDS = 1.0


class _Closable(Protocol):
    def close(self) -> None: ...


A = TypeVar("A")
B = TypeVar("B")
E = TypeVar("E", bound=_Closable)
L = TypeVar("L", bound=LlamaEngine)


class Loader:
    """Its work is done away from the event loop. `open_loader` closes all that it has loaded."""

    def __init__(self, settings: Settings, notify: Notify, closing: AsyncExitStack) -> None:
        self._settings = settings
        self._notify = notify
        self._store = ModelStore(settings.runtime.model_dir, notify)
        self._files = Files(settings, self._store)
        self._budgeted: set[Stage] = set()
        self._added_voices: Sequence[str] = ()
        self._needs: Sequence[Need] = ()
        self._threads = settings.runtime.threads
        self._compute = ComputeScheduler(max(1, (psutil.cpu_count(logical=False) or 1) // self._threads))
        self._closing = closing
        self._pipers: dict[tuple[Path, float, int | None], piper.Piper] = {}
        self.loaded: list[_Closable] = []

    async def engines(
        self, *, listen: bool = True, voices: Sequence[str] = (), optional_voices: Sequence[str] = ()
    ) -> Engines:
        """`voices` add to `tts.voices`. `optional_voices` are Piper's, and are left out if need be."""
        settings = self._settings
        if settings.duplex.mode == "alone":
            moshi = await self.duplex()
            return Engines(self._settings, None, None, None, moshi, await self._identities(settings))
        placement.whisper_gpu(settings.asr.device, None)
        self._added_voices = voices
        if settings.tts.engine == "orpheus":
            orpheus_files.check_voice(needs.with_voices(settings, voices).tts)
        remote = await self.llm() if settings.llm.url else None  # a wrong address fails before any download
        stages = stages_of(settings, listen=listen)
        try:
            await self.budget(*stages, optional_voices=optional_voices)
        except OverBudget:
            if not optional_voices:
                raise
            await self.budget(*stages)
            self._notify(f"there is no memory for further voices, such as {optional_voices[-1]}")
            optional_voices = ()

        async def speaking() -> tuple[LanguageModel, Voices]:
            llm = remote or await self.llm()
            return llm, await self._voices(needs.with_voices(self._settings, voices).tts, optional_voices)

        # Each loads on one core.
        (llm, named), input_engines = await _together(
            speaking(), self.input_engines() if listen else asyncio.sleep(0)
        )
        if input_engines:
            await llm.score_punctuation("Hello.", Deadline.now())  # the first call tests the model
        duplex = await self.duplex() if settings.duplex.mode == "chain" else None
        return Engines(self._settings, llm, named, input_engines, duplex, await self._identities(settings))

    async def budget(self, *stages: Stage, optional_voices: Sequence[str] = ()) -> Plan:
        """Shrink the settings of these stages, together, until they fit beside those budgeted before."""

        def needs_under(settings: Settings) -> list[Need]:
            return estimate(
                needs.with_voices(settings, self._added_voices), self._files, stages, optional_voices
            )

        await self._check(voice="tts" in stages, duplex="duplex" in stages)
        plan = await in_thread(partial(fit, self._settings, needs_under, self._needs))
        if plan.changes:
            self._notify(f"to fit in {plan.source}, these are lowered: {', '.join(plan.changes)}.")
        self._settings, self._needs = plan.settings, plan.needs
        self._budgeted.update(stages)
        return plan

    async def _budgeted_for(self, stage: Stage) -> Settings:
        if stage not in self._budgeted and not (stage == "backbone" and "tts" in self._budgeted):
            await self.budget(stage)
        return self._settings

    async def _identities(self, settings: Settings) -> dict[str, str]:
        store = ModelStore(settings.runtime.model_dir, lambda _: None, "look")
        return await in_thread(partial(needs.identities, settings, store))

    async def text_model(self) -> TextModel:
        return await self._language_model(LlamaText)

    async def _language_model(self, local: type[L]) -> L | RemoteLlm:
        settings = (await self._budgeted_for("llm")).llm
        if settings.url:
            remote = RemoteLlm(settings)
            self._closing.push_async_callback(remote.aclose)
            await remote.connect()
            return remote
        # On a laptop the CPU is no surprise, so only an `auto` that was spelled out is worth a notice.
        notify = self._notify if {"device", "gpu_layers"} & settings.model_fields_set else None
        gpu = placement.llama_gpu_for(settings, notify)
        path = await in_thread(self._files.llm)
        return await self._load(partial(local, path, settings, self._threads, self._compute, gpu))

    async def llm(self) -> LanguageModel:
        llm = await self._language_model(LlamaChat)
        try:
            await llm.prefill([Message("system", self._settings.agent.instructions)])
        except PromptTooLong as error:
            raise InputError(f"agent.instructions leave no room for a conversation: {error}") from None
        return llm

    async def voice(self) -> Voice:
        """The default voice alone."""
        self._settings = with_values(self._settings, {"tts.voices": ()})
        settings = (await self._budgeted_for("tts")).tts
        if settings.engine == "moss":
            return next(iter((await self._moss(settings)).values()))
        return await (self.piper(settings) if settings.engine == "piper" else self._orpheus())

    async def voices(self) -> Voices:
        return await self._voices((await self._budgeted_for("tts")).tts, ())

    async def _voices(self, settings: TtsSettings, optional: Sequence[str]) -> Voices:
        if settings.engine == "orpheus":
            orpheus = await self._orpheus()
            names = orpheus_files.voice_names(settings)
            return Voices({name: orpheus.as_voice(name) for name in names}, has_speed=False)
        if settings.engine == "moss":
            return Voices(await self._moss(settings), has_speed=False)
        named = dict([await self._named_piper(settings)])
        for wanted in settings.voices:
            name, voice = await self._named_piper(piper.settings_for(wanted, settings))
            if named.setdefault(name, voice) != voice:
                raise InputError(f"tts.voices: two different voices are called {name}; rename {wanted}")
        for wanted in optional:
            try:
                if wanted not in named:
                    named.setdefault(*await self._named_piper(piper.settings_for(wanted, settings)))
            except (BackchatError, OSError) as error:
                self._notify(f"the voice {wanted} is left out: {error}")
        return Voices(named)

    async def _orpheus(self) -> "OrpheusVoice":
        settings = self._settings.tts
        folder = await in_thread(self._files.snac)
        backbone = await self.orpheus_backbone()
        device = placement.torch_device("tts.codec_device", settings.codec_device, self._notify)
        await in_thread(partial(import_module, "snac"))  # slow enough to delay a Ctrl-C
        from backchat.engines.tts.orpheus.snac import Snac
        from backchat.engines.tts.orpheus.voice import OrpheusVoice

        codec = await self._load(partial(Snac, folder, device, self._threads, self._compute))
        voice = OrpheusVoice(backbone, codec, self._notify)
        await voice.warm_up()
        return voice

    async def _moss(self, settings: TtsSettings) -> dict[str, Voice]:
        gpu = placement.llama_gpu_for(settings, self._notify)
        codec_gpu = placement.onnx_gpu("tts.codec_device", settings.codec_device, self._notify)
        files, codec = await in_thread(self._files.moss), await in_thread(self._files.moss_codec)
        saved = await in_thread(partial(self._files.moss_references, settings))
        references = {name: np.load(path) if path else None for name, path in saved.items()}
        backbone = await self._load(partial(MossBackbone, files, settings, self._threads, self._compute, gpu))
        decoder = await self._load(partial(Decoder, codec, self._threads, self._compute, codec_gpu))
        moss = Moss(backbone, decoder, self._notify)
        # With the longest clip, so that one which leaves no room for speech is refused now.
        await moss.warm_up(max(references.values(), key=lambda codes: 0 if codes is None else len(codes)))
        return {name: MossVoice(moss, codes) for name, codes in references.items()}

    async def piper(self, settings: TtsSettings) -> Voice:
        return (await self._named_piper(settings))[1]

    async def _named_piper(self, settings: TtsSettings) -> tuple[str, Voice]:
        folder = await in_thread(partial(self._files.piper, settings))
        key = (folder, settings.speed, settings.seed)
        if key not in self._pipers:
            model = await self._load(
                partial(piper.Piper, folder, settings.speed, self._threads, self._compute, settings.seed)
            )
            await render_line(model.speaker(), "Hello.", LISTENING_RATE)
            self._pipers[key] = model
        name, speaker = piper.name_of_voice(folder), piper.split_speaker(settings.voice)[1]
        return name if speaker is None else f"{name}:{speaker}", self._pipers[key].speaker(speaker)

    async def orpheus_backbone(self) -> Backbone:
        orpheus_files.check_voice(self._settings.tts)
        settings = (await self._budgeted_for("backbone")).tts
        gpu = placement.llama_gpu_for(settings, self._notify)
        files = await in_thread(self._files.orpheus)
        return await self._load(
            partial(Backbone, files, settings, self._threads, self._compute, gpu, self._notify)
        )

    async def duplex(self) -> DuplexModel:
        settings = (await self._budgeted_for("duplex")).duplex
        device = placement.torch_device("duplex.device", settings.device, self._notify)
        if settings.device == "auto" and device != "cpu":
            self._notify(f"duplex.device is auto, and Moshi runs on {device}.")
        files = await in_thread(self._files.moshi)
        await in_thread(partial(import_module, "moshi.models"))
        from backchat.engines.duplex.moshi import engine, weights

        return await self._load(
            lambda: engine.Moshi(weights.load(files, device), settings, self._threads, self._compute)
        )

    async def input_engines(self) -> InputEngines:
        settings, threads, compute = await self._budgeted_for("asr"), self._threads, self._compute
        second = silence(LISTENING_RATE)
        gpu = placement.whisper_gpu(settings.asr.device, self._notify)
        folder = await in_thread(self._files.whisper)
        recogniser = await self._load(partial(Whisper, folder, settings.asr.language, threads, compute, gpu))
        await recogniser.transcribe(second, (), Deadline.now())
        turn_model = None
        if path := await in_thread(self._files.turn):
            turn_model = await self._load(partial(smart_turn.SmartTurn, path, threads, compute))
            await turn_model.finished(second, Deadline.now())
        return InputEngines(await self._load(Silero), recogniser, turn_model)

    async def _check(self, *, voice: bool = False, duplex: bool = False) -> None:
        await in_thread(partial(needs.check, self._settings, self._store, voice=voice, duplex=duplex))

    async def _load(self, build: Callable[[], E]) -> E:
        engine = await in_thread(build, discard=lambda late: late.close())
        self.loaded.append(engine)
        return engine


async def _together(first: Awaitable[A], second: Awaitable[B]) -> tuple[A, B]:
    """A failure ends the other, and is raised as it is, where a task group would wrap it."""
    one, other = asyncio.ensure_future(first), asyncio.ensure_future(second)
    try:
        return await asyncio.gather(one, other)
    finally:
        one.cancel()
        other.cancel()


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
