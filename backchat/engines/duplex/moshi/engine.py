"""Moshi for any number of conversations up to `duplex.slots`, stepped together on one thread."""

import secrets
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from moshi.utils.compile import no_compile

from backchat.audio_io.audio import Samples, silence
from backchat.config.settings import DuplexSettings
from backchat.engines.duplex.moshi.batch import FREE, Batch, RowIn, RowOut
from backchat.engines.duplex.moshi.weights import Weights
from backchat.errors import BackchatError
from backchat.pipeline.interfaces import DUPLEX_FRAME, DuplexFrame, ForcedFrame
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.worker import Batcher, Worker

WORD_FOLLOWS = 0
PAD = 3
WARM_UP_STEPS = 4


class Moshi:
    def __init__(
        self, weights: Weights, settings: DuplexSettings, threads: int, compute: ComputeScheduler
    ) -> None:
        torch.set_num_threads(threads)
        self.words = weights.words
        self._settings = settings
        self._device = weights.lm.device
        self._free_rows = list(range(settings.slots))
        self._batch = Batch(weights, settings)
        self._worker = Worker("moshi", compute if self._device.type == "cpu" else ComputeScheduler())
        self.steps = Batcher(self._worker, self._step)
        try:
            self._worker.post(self._warm_up, Deadline(0)).result()
        except Exception:
            self.close()
            raise

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else self._device.type
        return f"Moshi on {name}"

    def stream(self) -> "MoshiStream":
        if not self._free_rows:
            raise BackchatError(f"Moshi is holding {self._settings.slots} conversations: raise duplex.slots")
        row = self._free_rows.pop(0)
        return MoshiStream(self, row, partial(self._free_rows.append, row))

    def close(self) -> None:
        self._worker.close()
        self._batch.close()

    def _warm_up(self) -> None:
        """CUDA graphs are captured now, while no other thread is using the GPU."""
        quiet = silence(DUPLEX_FRAME)
        for step in range(2 * WARM_UP_STEPS):
            self._step([RowIn(0, quiet, fresh=step == 0, say=quiet if step >= WARM_UP_STEPS else None)])

    def _step(self, rows: list[RowIn]) -> list[RowOut]:
        # The rows share torch's generator, so it is seeded only when that affects no other row.
        if all(row.fresh for row in rows) and len(self._free_rows) + len(rows) == self._settings.slots:
            torch.manual_seed(secrets.randbits(31) if self._settings.seed is None else self._settings.seed)
        with ExitStack() as scope:
            if self._device.type == "cuda":
                scope.enter_context(torch.cuda.device(self._device))
            if self._device.type != "cuda" or sys.platform != "linux":
                scope.enter_context(no_compile())  # it would need a C++ compiler, or Triton
            return self._batch.step(rows)


class MoshiStream:
    def __init__(self, moshi: Moshi, row: int, release: Callable[[], None]) -> None:
        self._moshi = moshi
        self._row = row
        self._release = release
        self._fresh = True
        self._was_free = False
        self._unsaid: deque[int] = deque()

    async def step(self, heard: Samples, forced: ForcedFrame | None) -> DuplexFrame:
        request = RowIn(
            self._row, heard, self._fresh, forced.samples if forced else None, self._token(forced)
        )
        is_own, self._was_free, self._fresh = self._was_free, forced is None, False
        result = await self._moshi.steps.submit(request, Deadline.now())
        return DuplexFrame(result.samples, self._spell(result.token) if is_own else "")

    def reset(self) -> None:
        self._fresh = True

    def close(self) -> None:
        self._release()

    def _token(self, forced: ForcedFrame | None) -> int:
        """A word's pieces take a frame each, from the frame in which it begins. Padding fills the rest."""
        if forced is None:
            self._unsaid.clear()
            return FREE
        for word in forced.words:
            self._unsaid.extend(self._moshi.words.encode(word))
        return self._unsaid.popleft() if self._unsaid else WORD_FOLLOWS if forced.word_follows else PAD

    def _spell(self, token: int) -> str:
        words = self._moshi.words
        if not PAD < token < words.get_piece_size() or words.is_byte(token):
            return ""
        return str(words.id_to_piece(token)).replace("▁", " ")
