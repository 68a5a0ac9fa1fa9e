"""What a set of settings needs: files, packages, devices and memory. All but the files are checked first."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from backchat.config.loading import with_values
from backchat.config.settings import Settings
from backchat.engines import placement
from backchat.engines.asr.whisper import files as whisper_files
from backchat.engines.duplex.moshi import files as moshi_files
from backchat.engines.llm.llama import files as llama_files
from backchat.engines.store import ModelStore, NotFetched
from backchat.engines.tts import piper
from backchat.engines.tts.moss import files as moss_files
from backchat.engines.tts.orpheus import files as orpheus_files
from backchat.engines.turn import smart_turn
from backchat.errors import BackchatError


def with_voices(settings: Settings, voices: Sequence[str]) -> Settings:
    return with_values(settings, {"tts.voices": tuple(dict.fromkeys([*settings.tts.voices, *voices]))})


def fetchers(settings: Settings, store: ModelStore) -> dict[str, Callable[[], Path | None]]:
    """For each model that these settings use, the call that gets its files."""
    found: dict[str, Callable[[], Path | None]] = {}
    if settings.duplex.mode != "alone":
        found["asr"] = partial(whisper_files.fetch, store, settings.asr)
        found["llm"] = (lambda: None) if settings.llm.url else partial(llama_files.fetch, store, settings.llm)
        if settings.tts.engine == "orpheus":
            found["tts"] = lambda: orpheus_files.fetch(store, settings.tts).original
            found["codec"] = partial(orpheus_files.fetch_codec, store, settings.tts)
        elif settings.tts.engine == "moss":
            clips = filter(None, moss_files.clips(settings.tts).values())
            found["tts"] = lambda: moss_files.fetch(store, settings.tts).backbone
            found["codec"] = partial(moss_files.fetch_codec, store, settings.tts)
            for number, clip in enumerate(clips, 1):
                found[f"voice{number}"] = partial(moss_files.fetch_reference, store, settings.tts, clip)
        else:
            found["tts"] = partial(piper.fetch, store, settings.tts)
            for number, voice in enumerate(settings.tts.voices, 2):
                found[f"tts{number}"] = partial(piper.fetch, store, piper.settings_for(voice, settings.tts))
        found["turn"] = partial(smart_turn.fetch, store, settings.turn)
    if settings.duplex.mode != "off":
        found["duplex"] = lambda: moshi_files.fetch(store, settings.duplex).lm.parent
    return found


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def identities(settings: Settings, store: ModelStore) -> dict[str, str]:
    """The name and size of each model that is on disk. A converted one's name has its source's digest."""
    found = {"llm": f"{settings.llm.model or 'the default model'} at llm.url"} if settings.llm.url else {}
    for stage, fetch in fetchers(settings, store).items():
        with suppress(BackchatError, NotFetched):
            if path := fetch():
                name = path.name if path.is_dir() else f"{path.parent.name}/{path.name}"
                found[stage] = f"{name} ({size_of(path)} bytes)"
    return found


def check(settings: Settings, store: ModelStore, *, voice: bool, duplex: bool) -> None:
    """Refuse, before gigabytes are downloaded, a voice or a duplex model that could not run here."""
    orpheus = voice and settings.tts.engine == "orpheus"
    moshi = duplex and settings.duplex.mode != "off"
    if orpheus:
        placement.require_extra("orpheus", "torch", "snac")
        orpheus_files.check_voice(settings.tts)
    if voice and settings.tts.engine == "moss":
        moss_files.clips(settings.tts)
        placement.llama_gpu_for(settings.tts, None)
        placement.onnx_gpu("tts.codec_device", settings.tts.codec_device, None)
    if moshi:
        placement.require_extra("moshi", "torch", "moshi", "sentencepiece")

    wanted: dict[str, dict[str, int]] = defaultdict(dict)
    if moshi:
        device = placement.torch_device("duplex.device", settings.duplex.device, None)
        wanted[device]["Moshi"] = moshi_files.memory_needed(store, settings.duplex)
    if orpheus:
        placement.torch_device("tts.codec_device", settings.tts.codec_device, None)
        gpu = placement.llama_gpu_for(settings.tts, None)
        # Only torch can say how much is free on a GPU.
        if gpu is None or (
            settings.tts.gpu_layers is None and placement.torch_device("", "auto", None).startswith("cuda")
        ):
            device = "cpu" if gpu is None else f"cuda:{gpu}"
            wanted[device]["Orpheus"] = orpheus_files.memory_needed(store, settings.tts)
    for device, models in wanted.items():
        if sum(models.values()) > (room := placement.memory_of(device)):
            sizes = " and ".join(f"{name} needs {size / 1e9:.1f} GB" for name, size in models.items())
            raise BackchatError(
                f"{sizes}, but {device} has {room / 1e9:.1f} GB. Lower duplex.slots or tts.slots, "
                "or name a smaller model, such as duplex.model=kyutai/moshiko-pytorch-q8."
            )
