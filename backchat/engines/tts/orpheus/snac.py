"""The SNAC decoder, run on overlapping windows so that streamed audio equals a whole decode."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from snac import SNAC
from torch.nn.utils import parametrize

from backchat.audio_io.audio import Samples
from backchat.engines.tts.orpheus.tokens import CODES, FRAME_SAMPLES, RATE, Frame
from backchat.errors import InputError, describe
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.worker import Batcher, Worker

CONTEXT_FRAMES = 3
"""How far, each way, a frame's sound depends on its neighbours."""

# Nearly all of that reach is in the first upsampling block, which is cheap. After it, a frame has
# 32 columns and the rest of the decoder looks at 8 more each way, so the other context is cut off.
_FIRST_BLOCKS = 3
_COLUMNS = 32
_MARGIN = 9
_LEVELS = ([0], [1, 4], [2, 3, 5, 6])
_SHAPE = {
    "sampling_rate": RATE,
    "decoder_rates": [8, 8, 4, 2],
    "vq_strides": [4, 2, 1],
    "codebook_size": CODES,
    "attn_window_size": None,
    "depthwise": True,
}


@dataclass(frozen=True)
class Window:
    """Frames to decode, of which the first `before` and the last `after` are only context."""

    frames: Sequence[Frame]
    before: int
    after: int


class Snac:
    def __init__(self, folder: Path, device: str, threads: int, compute: ComputeScheduler) -> None:
        torch.set_num_threads(threads)
        self.device = device
        self.model = _load(folder).to(device)
        self._worker = Worker("snac", compute if device == "cpu" else ComputeScheduler())
        self._batcher = Batcher(self._worker, self.decode_all)

    async def decode(self, window: Window, deadline: Deadline) -> Samples:
        return await self._batcher.submit(window, deadline)

    def decode_all(self, windows: list[Window]) -> list[Samples]:
        """Windows of one shape go through together. Padding the others to match would change their edges."""
        alike: dict[tuple[int, int, int], list[int]] = defaultdict(list)
        for index, window in enumerate(windows):
            alike[len(window.frames), window.before, window.after].append(index)
        decoded: dict[int, Samples] = {}
        for (_, before, after), indices in alike.items():
            audio = self._decode([windows[index].frames for index in indices], before, after)
            decoded |= zip(indices, audio, strict=True)
        return [decoded[index] for index in range(len(windows))]

    def close(self) -> None:
        self._worker.close()

    def _decode(self, batch: list[Sequence[Frame]], before: int, after: int) -> Samples:
        count = len(batch[0]) - before - after
        # TorchScript would spend its first calls, and more for every new shape, on profiling.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            codes = torch.tensor(batch, device=self.device)
            layers = self.model.decoder.model
            latent = self.model.quantizer.from_codes([codes[:, :, slots].flatten(1) for slots in _LEVELS])
            margin = _MARGIN if before else 0
            wanted = slice(before * _COLUMNS - margin, (before + count) * _COLUMNS + _MARGIN)
            audio = layers[_FIRST_BLOCKS:](layers[:_FIRST_BLOCKS](latent)[..., wanted])
            kept = audio[:, 0, margin * FRAME_SAMPLES // _COLUMNS :][:, : count * FRAME_SAMPLES]
            return np.asarray(kept.cpu().numpy(), np.float32)


def _load(folder: Path) -> SNAC:
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        if wrong := [key for key, value in _SHAPE.items() if config.get(key) != value]:
            raise ValueError(f"its {wrong[0]} is {config.get(wrong[0])}, not {_SHAPE[wrong[0]]}")
        model = SNAC(**config)
        # The file is a pickle, which could otherwise run code.
        model.load_state_dict(torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True))
    except Exception as error:
        raise InputError(f"tts.codec: cannot load {folder} as 24 kHz SNAC: {describe(error)}") from error
    del model.encoder
    for module in list(model.modules()):
        if parametrize.is_parametrized(module):
            # Otherwise every call works each weight out from its norm again.
            parametrize.remove_parametrizations(module, "weight")
    return model.eval()
