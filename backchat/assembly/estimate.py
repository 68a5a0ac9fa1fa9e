"""What each stage will need, and on which device. `benchmarks/memory.py` holds these to measured peaks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from backchat.assembly.files import Files
from backchat.assembly.needs import size_of
from backchat.config.settings import LlamaSettings, Settings
from backchat.engines import placement
from backchat.engines.asr.whisper.runtimes import suits_onnx
from backchat.engines.duplex.moshi import files as moshi_files
from backchat.engines.free_memory import MAIN, llama_pool, torch_pool
from backchat.engines.llm.llama.footprint import Footprint, footprints, vocabulary_bytes
from backchat.engines.llm.llama.header import read_header
from backchat.engines.tts import piper
from backchat.engines.tts.moss.files import TOKENIZER
from backchat.engines.tts.moss.rows import BOOKS, CODES
from backchat.errors import BackchatError

Stage = Literal["llm", "tts", "backbone", "asr", "duplex"]
"""`backbone` is Orpheus without SNAC."""

MB = 1e6
PROGRAM = 110 * MB
TORCH = 200 * MB
WHISPER_BUFFERS = 100 * MB
TURN_BUFFERS = 30 * MB
PIPER_BUFFERS = 130 * MB
SNAC_BUFFERS = 60 * MB
MIMI_BUFFERS = 100 * MB


@dataclass(frozen=True)
class Need:
    name: str
    pool: str
    size: Footprint


def stages_of(settings: Settings, *, listen: bool = True) -> set[Stage]:
    if settings.duplex.mode == "alone":
        return {"duplex"}
    wanted: dict[Stage, bool] = {
        "llm": True,
        "tts": True,
        "asr": listen,
        "duplex": settings.duplex.mode != "off",
    }
    return {stage for stage, used in wanted.items() if used}


def estimate(
    settings: Settings, files: Files, stages: Collection[Stage], optional_voices: Sequence[str] = ()
) -> list[Need]:
    """Fetches what is not on disk yet, but loads nothing."""
    needs: list[Need] = []
    if "llm" in stages and not settings.llm.url:
        gpu = placement.llama_gpu_for(settings.llm, None)
        needs += _llama("llm", files.llm(), settings.llm, gpu)
        needs.append(Need("llm.cache_mb", MAIN, Footprint(cache=settings.llm.cache_mb * MB)))
    if "tts" in stages and settings.tts.engine == "piper":
        needs += _piper(settings, files, optional_voices)
    elif "tts" in stages and settings.tts.engine == "moss":
        needs += _moss(settings, files)
    elif "tts" in stages or "backbone" in stages:
        needs += _orpheus(settings, files, with_codec="tts" in stages)
    if "asr" in stages:
        needs += _input_engines(settings, files)
    if "duplex" in stages:
        needs.append(_moshi(settings, files))
    if any(need.name in ("SNAC", "Moshi") for need in needs):
        needs.append(Need("torch", MAIN, Footprint(buffers=TORCH)))
    needs.append(Need("program", MAIN, Footprint(buffers=PROGRAM)))
    return [need for need in needs if need.size.total]


def _llama(
    name: str, path: Path, settings: LlamaSettings, gpu: int | None, hidden: bool = False
) -> Iterator[Need]:
    main, offloaded = footprints(read_header(path), settings, on_gpu=gpu is not None, hidden=hidden)
    if (pool := llama_pool(gpu)) == MAIN:
        yield Need(name, MAIN, main + offloaded)
    else:
        yield from (Need(name, pool, offloaded), Need(name, MAIN, main))


def _piper(settings: Settings, files: Files, optional: Sequence[str]) -> Iterator[Need]:
    tts = settings.tts
    folders = [files.piper(tts), *(files.piper(piper.settings_for(voice, tts)) for voice in tts.voices)]
    for voice in optional:
        with suppress(BackchatError, OSError):
            folders.append(files.piper(piper.settings_for(voice, tts)))
    # The voices share their working memory. onnxruntime keeps a second, packed copy of some weights.
    for number, folder in enumerate(dict.fromkeys(folders)):
        size = Footprint(1.3 * size_of(folder), buffers=0 if number else PIPER_BUFFERS)
        yield Need(piper.name_of_voice(folder), MAIN, size)


def _orpheus(settings: Settings, files: Files, *, with_codec: bool) -> Iterator[Need]:
    tts = settings.tts
    gpu = placement.llama_gpu_for(tts, None)
    if with_codec:
        pool = torch_pool(placement.torch_device("tts.codec_device", tts.codec_device, None))
        yield Need("SNAC", pool, Footprint(size_of(files.snac()), buffers=SNAC_BUFFERS))
    orpheus = files.orpheus()
    yield from _llama(
        "Orpheus", orpheus.trimmed / "model.gguf" if orpheus.trimmed else orpheus.original, tts, gpu
    )
    if orpheus.trimmed:
        yield Need(
            "Orpheus's words", MAIN, Footprint(buffers=vocabulary_bytes(read_header(orpheus.original)))
        )


def _moss(settings: Settings, files: Files) -> Iterator[Need]:
    tts = settings.tts
    gpu = placement.llama_gpu_for(tts, None)
    codec_gpu = placement.onnx_gpu("tts.codec_device", tts.codec_device, None)
    files.moss_references(tts)  # the encoder has come and gone before anything else is loaded
    moss = files.moss()
    yield from _llama("MOSS", moss.backbone, tts, gpu, hidden=True)
    # The heads are widened to f32 and the audio tables are f16. Little of the text table is ever read.
    tables = BOOKS * CODES * read_header(moss.backbone).width * (4 + 2)
    yield Need("MOSS's tables", MAIN, Footprint(tables, buffers=8 * size_of(moss.folder / TOKENIZER)))
    decoder = sum(size_of(path) for path in files.moss_codec().glob("decoder*"))
    pool = MAIN if codec_gpu is None else f"gpu:{codec_gpu}"
    yield Need("MOSS's codec", pool, Footprint(decoder, buffers=decoder / 5))


def _input_engines(settings: Settings, files: Files) -> Iterator[Need]:
    gpu = placement.whisper_gpu(settings.asr.device, None)
    weights = size_of(folder := files.whisper())
    copies = 2 if suits_onnx(folder, gpu) else 0.5  # building the graphs takes more
    size = Footprint(weights, buffers=WHISPER_BUFFERS + weights * copies)
    yield Need("Whisper", MAIN if gpu is None else f"gpu:{gpu}", size)
    if turn := files.turn():
        yield Need("Smart Turn", MAIN, Footprint(size_of(turn), buffers=TURN_BUFFERS))


def _moshi(settings: Settings, files: Files) -> Need:
    pool = torch_pool(placement.torch_device("duplex.device", settings.duplex.device, None))
    moshi, slots = files.moshi(), settings.duplex.slots
    weights = size_of(moshi.lm)
    cache = slots * moshi_files.CACHE_BYTES_PER_SLOT * min(1, weights / 8e9)
    # Mimi is built with random weights before its own are read.
    return Need("Moshi", pool, Footprint(weights + 2 * size_of(moshi.mimi), cache, slots * MIMI_BUFFERS))
