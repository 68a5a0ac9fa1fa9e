"""Smart Turn 3: hears from a speaker's tone and words whether they have finished."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from backchat.audio_io.audio import LISTENING_RATE, Samples, silence
from backchat.config.settings import TurnSettings
from backchat.engines.mel import FRAMES_PER_SECOND, log_mel
from backchat.engines.memory_use import MAIN, MB, Footprint, MemoryUse, size_of
from backchat.engines.onnx_session import open_session
from backchat.engines.spec import EngineSpec, Fetchers, LoadContext
from backchat.engines.store import Layout, ModelStore
from backchat.errors import InputError
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.worker import Worker
from backchat.threads import in_thread

DEFAULT_REPO = "pipecat-ai/smart-turn-v3"
WINDOW_SECONDS = 8
BUFFERS = 30 * MB


def _newest_for_cpu(listing: Sequence[str]) -> list[str]:
    models = [name for name in listing if name.endswith(".onnx")]
    return sorted(models, key=lambda name: ("cpu" in name, name))[-1:]


LAYOUT = Layout("an .onnx file", _newest_for_cpu)


def fetch(store: ModelStore, settings: TurnSettings) -> Path | None:
    if settings.model == "off":
        return None
    if settings.model:
        return store.files("turn.model", settings.model, LAYOUT)[-1]
    consequence = "pauses and words alone tell when a turn ends (turn.model names a file, or is off)"
    files = store.default_or(DEFAULT_REPO, LAYOUT, lambda: None, consequence)
    return files[-1] if files else None


class SmartTurn:
    def __init__(self, path: Path, threads: int, compute: ComputeScheduler) -> None:
        self._session = open_session(path, threads)
        if [given.name for given in self._session.get_inputs()] != ["input_features"]:
            raise InputError(f"turn.model: {path} is not a Smart Turn 3 model")
        self._worker = Worker("turn", compute)

    async def finished(self, samples: Samples, deadline: Deadline) -> float:
        return await self._worker.run(partial(self.judge, samples), deadline)

    def judge(self, samples: Samples) -> float:
        length = WINDOW_SECONDS * LISTENING_RATE
        window = np.pad(samples[-length:], (max(0, length - len(samples)), 0))
        window = (window - window.mean()) / np.sqrt(window.var() + 1e-7)
        features = log_mel(window, 80, WINDOW_SECONDS * FRAMES_PER_SECOND)
        return float(self._session.run(None, {"input_features": features[np.newaxis]})[0].item())

    def close(self) -> None:
        self._worker.close()


class SmartTurnSpec(EngineSpec[SmartTurn | None]):
    """It loads nothing if `turn.model` is off, or if the default model cannot be had."""

    def fetchers(self, context: LoadContext) -> Fetchers:
        return {"turn": partial(context.fetch, fetch, context.settings.turn)}

    def estimate(self, context: LoadContext) -> Iterator[MemoryUse]:
        if path := context.fetch(fetch, context.settings.turn):
            yield MemoryUse("Smart Turn", MAIN, Footprint(size_of(path), buffers=BUFFERS))

    async def load(self, context: LoadContext) -> SmartTurn | None:
        path = await in_thread(partial(context.fetch, fetch, context.settings.turn))
        if path is None:
            return None
        model = await context.build(partial(SmartTurn, path, context.threads, context.compute))
        await model.finished(silence(LISTENING_RATE), Deadline.now())
        return model


SPEC = SmartTurnSpec()
