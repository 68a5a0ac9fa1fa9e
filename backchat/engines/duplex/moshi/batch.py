"""Steps a fixed batch of conversations through Mimi and Moshi. Rows that have no frame ready are masked."""

import copy
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from moshi.models import LMGen

from backchat.audio_io.audio import Samples, silence
from backchat.config.settings import DuplexSettings
from backchat.engines.duplex.moshi.weights import BOOKS, Weights
from backchat.pipeline.interfaces import DUPLEX_FRAME

FREE = -1


@dataclass(frozen=True)
class RowIn:
    row: int
    heard: Samples
    fresh: bool = False
    """Reset the row's state first."""
    say: Samples | None = None
    token: int = FREE


@dataclass(frozen=True)
class RowOut:
    samples: Samples
    token: int
    """Negative on a row's first step, which has no frame to give yet."""


class Batch:
    """For one thread only."""

    def __init__(self, weights: Weights, settings: DuplexSettings) -> None:
        self._size = settings.slots
        self._device = weights.lm.device
        self._mimi = weights.mimi
        # A Mimi holds one streaming state, so forced speech needs an encoder of its own.
        self._prompter = copy.deepcopy(weights.mimi) if settings.mode == "chain" else None
        self._last_said = torch.full((self._size, BOOKS), FREE, device=self._device)
        self._forced_audio = self._last_said.clone()
        self._forced_text = torch.full((self._size,), FREE, device=self._device)
        self.generator = LMGen(
            weights.lm,
            **_sampling(settings, weights.sampling),
            on_text_hook=lambda sampled: _overwrite(sampled, self._forced_text),
            on_audio_hook=lambda sampled: _overwrite(sampled, self._forced_audio),
            support_out_of_sync=True,
        )
        self._modules = [module for module in (self._mimi, self._prompter, self.generator) if module]
        self._streaming = ExitStack()
        for module in self._modules:
            self._streaming.enter_context(module.streaming(self._size))

    def step(self, rows: Sequence[RowIn]) -> list[RowOut]:
        active, fresh = self._mask({r.row for r in rows}), self._mask({r.row for r in rows if r.fresh})
        any_fresh = any(row.fresh for row in rows)
        with torch.no_grad():
            if any_fresh:
                for module in self._modules:
                    module.reset_streaming(fresh)
                self._last_said[fresh] = FREE
            self._mimi.set_exec_mask(active)
            self.generator.set_exec_mask(active)
            heard = self._mimi.encode(self._frames({row.row: row.heard for row in rows}))
            if any_fresh:
                # Moshi ignores its first frame, and expects the next to be encoded as a beginning.
                self._mimi.reset_streaming(fresh)
            self._force(rows, active)
            # When every book of every row is forced, the depformer has nothing to choose.
            all_forced = bool((self._forced_audio[active] != FREE).all())
            replacement = self._forced_audio.clamp(min=0)[..., None] if all_forced else None
            tokens = self.generator.step(heard, depformer_replace_tokens=replacement)
            self._mimi.set_exec_mask(active & ~fresh)
            audio = self._mimi.decode(tokens[:, 1:].clamp(min=0))[:, 0].float().cpu().numpy()
            text = tokens[:, 0, 0].tolist()
        return [RowOut(silence(DUPLEX_FRAME) if r.fresh else audio[r.row], text[r.row]) for r in rows]

    def close(self) -> None:
        self._streaming.close()

    def _force(self, rows: Sequence[RowIn], active: torch.Tensor) -> None:
        """A step writes the first book of this frame, and the other seven of the frame before."""
        said = torch.full_like(self._last_said, FREE)
        if self._prompter and (frames := {row.row: row.say for row in rows if row.say is not None}):
            speaking = self._mask(frames)
            self._prompter.set_exec_mask(speaking)
            said[speaking] = self._prompter.encode(self._frames(frames))[speaking, :, 0]
        self._forced_audio = torch.cat([said[:, :1], self._last_said[:, 1:]], dim=1)
        self._last_said[active] = said[active]
        tokens = {row.row: row.token for row in rows}
        self._forced_text = torch.tensor(
            [tokens.get(n, FREE) for n in range(self._size)], device=self._device
        )

    def _mask(self, rows: Collection[int]) -> torch.Tensor:
        return torch.tensor([row in rows for row in range(self._size)], device=self._device)

    def _frames(self, frames: dict[int, Samples]) -> torch.Tensor:
        stacked = np.stack([frames.get(row, silence(DUPLEX_FRAME)) for row in range(self._size)])
        return torch.from_numpy(stacked)[:, None].to(self._device)


def _sampling(settings: DuplexSettings, recommended: dict[str, Any]) -> dict[str, Any]:
    """What the user set, or else what the checkpoint recommends, or else the default."""
    names = {
        "temp": "temperature",
        "top_k": "top_k",
        "temp_text": "text_temperature",
        "top_k_text": "text_top_k",
    }
    ours = {theirs: getattr(settings, name) for theirs, name in names.items()}
    unset = {theirs for theirs, name in names.items() if name not in settings.model_fields_set}
    return ours | {theirs: recommended[theirs] for theirs in unset & recommended.keys()}


def _overwrite(sampled: torch.Tensor, forced: torch.Tensor) -> None:
    sampled.copy_(torch.where(forced == FREE, sampled, forced))
