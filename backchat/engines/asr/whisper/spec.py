"""How Whisper is checked, fetched, sized and loaded."""

import ctypes
import sys
from collections.abc import Iterator
from functools import partial

from backchat.audio_io.audio import LISTENING_RATE, silence
from backchat.config.settings import Settings
from backchat.engines import placement
from backchat.engines.asr.whisper import files, graph_cache
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.asr.whisper.runtimes import suits_onnx
from backchat.engines.asr.whisper.stream import StreamingWhisper
from backchat.engines.memory_use import MB, Footprint, MemoryUse, gpu_pool, size_of
from backchat.engines.spec import EngineSpec, Fetchers, LoadContext
from backchat.errors import Notify
from backchat.pipeline.interfaces import Recogniser
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.threads import in_thread

BUFFERS = 100 * MB


class WhisperSpec(EngineSpec[Recogniser]):
    def check(self, settings: Settings) -> None:
        _gpu(settings, None)

    def fetchers(self, context: LoadContext) -> Fetchers:
        return {"asr": partial(context.fetch, files.fetch, context.settings.asr)}

    def estimate(self, context: LoadContext) -> Iterator[MemoryUse]:
        gpu = _gpu(context.settings, None)
        weights = size_of(folder := context.fetch(files.fetch, context.settings.asr))
        copies = 2 if suits_onnx(folder, gpu) else 0.5  # building the ONNX graphs copies the weights
        yield MemoryUse("Whisper", gpu_pool(gpu), Footprint(weights, buffers=BUFFERS + weights * copies))

    async def load(self, context: LoadContext) -> Recogniser:
        asr = context.settings.asr
        gpu = _gpu(context.settings, context.notify)
        folder = await in_thread(partial(context.fetch, files.fetch, asr))
        is_onnx = suits_onnx(folder, gpu)
        graphs = await in_thread(partial(graph_cache.cached, context.store, folder)) if is_onnx else None
        whisper = await context.build(
            partial(Whisper, folder, asr.language, context.threads, context.compute, gpu, graphs)
        )
        await whisper.transcribe(silence(LISTENING_RATE), (), Deadline.now())
        # CTranslate2 encodes all the audio again for each partial transcript, which only a GPU can afford.
        return whisper if whisper.runtime.truncates and gpu is None else StreamingWhisper(whisper)


def _gpu(settings: Settings, notify: Notify | None) -> int | None:
    return placement.choose_gpu("asr.device", settings.asr.device, _gpu_problem, notify)


def _gpu_problem(number: int) -> str | None:
    import ctranslate2

    if ctranslate2.get_cuda_device_count() <= number:
        return "CTranslate2 finds no such NVIDIA GPU, and its PyPI build knows no other kind"
    try:
        # Look for cuBLAS now: CTranslate2 would fail only in the middle of the first turn.
        ctypes.CDLL("cublas64_12.dll" if sys.platform == "win32" else "libcublas.so.12")
    except OSError:
        return "CTranslate2 needs cuBLAS 12, which is not on the library path"
    return None


SPEC = WhisperSpec()
