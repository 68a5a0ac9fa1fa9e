"""The thread that owns a llama.cpp context, and steps every stream that is ready in one batch."""

import asyncio
import contextlib
import itertools
import math
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field

from backchat.engines.llama.native import Context, Embed, Model, Run
from backchat.errors import BackchatError, ModelsClosed
from backchat.pipeline.gate import Deadline, Gate, Rank

Sampler = Callable[[Context, int], int | None]
"""Picks the next token from a batch row's logits, or None to end the stream. Runs on the owner thread."""

MOST_UNREAD = 16
# On a CPU a step must stay short, since nothing more urgent can run until it is over.
CPU_BATCH = 32
GPU_BATCH = 512


@dataclass(eq=False)
class _Slot:
    """One of the context's sequences. It keeps its tokens after its stream ends, for the next to reuse."""

    sequence: int
    tokens: list[int] = field(default_factory=list)
    last_used: int = 0


@dataclass(eq=False)
class _Stream:
    tokens: list[int]
    sampler: Sampler | None
    remaining: int
    deadline: Deadline
    deliver: Callable[[int | Exception | None], object]
    unread: int = 0
    slot: _Slot | None = None

    @property
    def ready(self) -> bool:
        return self.unread < MOST_UNREAD


class Scheduler:
    def __init__(
        self, model: Model, length: int, slots: int, threads: int, gate: Gate, embed: Embed | None = None
    ) -> None:
        on_gpu = model.gpu_layers > 0
        batch = max(slots, GPU_BATCH if on_gpu else CPU_BATCH)
        self._context = Context(model, length, slots, batch, threads, embed)
        self._gate = Gate() if on_gpu else gate
        self._slots = [_Slot(sequence) for sequence in range(slots)]
        self._streams: list[_Stream] = []
        self._changed = threading.Condition()
        self._steps = itertools.count(1)
        self._closed = False
        self.tokens_decoded = 0
        self._thread = threading.Thread(target=self._serve, name="backchat-llama", daemon=True)
        self._thread.start()

    async def generate(
        self, prompt: Sequence[int], sampler: Sampler | None, most: int, deadline: Deadline
    ) -> AsyncGenerator[int, None]:
        """Up to `most` tokens, made only a little ahead of the reader. Without a sampler, only prefill."""
        if not 0 < len(prompt) <= self._context.length - most:
            raise BackchatError(
                f"{len(prompt)} + {most} tokens do not fit a context of {self._context.length}"
            )
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[int | Exception | None] = asyncio.Queue()
        stream = _Stream(
            list(prompt),
            sampler,
            most,
            deadline,
            lambda item: loop.call_soon_threadsafe(results.put_nowait, item),
        )
        with self._changed:
            if self._closed:
                raise ModelsClosed
            self._streams.append(stream)
            self._changed.notify()
        try:
            while isinstance(result := await results.get(), int):
                with self._changed:
                    if self._closed:
                        raise ModelsClosed
                    stream.unread -= 1
                    self._changed.notify()
                yield result
            if result:
                raise result
        finally:
            self._withdraw(stream)

    async def prefill(self, prompt: Sequence[int]) -> None:
        """Put a prompt's beginning in the cache, when no stream needs the model."""
        await anext(self.generate(prompt, None, 0, Deadline(math.inf)), None)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for stream in self._streams:
            self._finish(stream, ModelsClosed())
        self._context.close()

    def _withdraw(self, stream: _Stream) -> bool:
        with self._changed:
            present = stream in self._streams
            self._streams = [other for other in self._streams if other is not stream]
            return present

    def _finish(self, stream: _Stream, error: Exception | None = None) -> None:
        with self._changed:
            if self._withdraw(stream):
                self._deliver(stream, error)

    def _deliver(self, stream: _Stream, item: int | Exception | None) -> None:
        with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
            stream.deliver(item)

    def _ready(self) -> list[_Stream]:
        ready = sorted((stream for stream in self._streams if stream.ready), key=lambda s: s.deadline.at)
        return [stream for stream in ready if stream.sampler] or ready

    def _soonest(self) -> Deadline:
        ready = (stream.deadline for stream in self._streams if stream.ready)
        return min(ready, key=lambda deadline: deadline.order, default=Deadline(math.inf, Rank.IDLE))

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._ready())
            if self._closed:
                return
            with self._gate.admit(self._soonest):
                with self._changed:
                    seated = self._seat(self._ready())
                self._step(seated)

    def _seat(self, ready: list[_Stream]) -> list[tuple[_Stream, _Slot]]:
        """Give slots to the most urgent streams. A stalled stream loses its own when no other is free."""
        for stream in ready:
            if stream.slot:
                continue
            holders = {other.slot: other for other in self._streams if other.slot}
            free = [slot for slot in self._slots if slot not in holders]
            if candidates := free or [slot for slot, holder in holders.items() if holder not in ready]:
                stream.slot = slot = _best_slot(candidates, stream.tokens)
                if slot in holders:
                    holders[slot].slot = None
                # Logits exist only for tokens just decoded, so the last one is always read again.
                shared = _common_length(slot.tokens, stream.tokens[:-1])
                del slot.tokens[self._context.keep_first(slot.sequence, shared) :]
        return [(stream, stream.slot) for stream in ready if stream.slot]

    def _step(self, seated: list[tuple[_Stream, _Slot]]) -> None:
        spare = self._context.batch - len(seated)
        plan = []
        for stream, slot in seated:
            known = len(slot.tokens)
            tokens = stream.tokens[known : known + 1 + spare]
            spare -= len(tokens) - 1
            caught_up = known + len(tokens) == len(stream.tokens)
            plan.append((stream, slot, Run(slot.sequence, known, tokens, caught_up and bool(stream.sampler))))
        # llama.cpp splits a batch whose sequences are out of order.
        plan.sort(key=lambda entry: entry[2].sequence)
        try:
            rows = self._context.decode([run for _, _, run in plan]) if plan else []
            for (stream, slot, run), row in zip(plan, rows, strict=True):
                slot.tokens += run.tokens
                slot.last_used = next(self._steps)
                self.tokens_decoded += len(run.tokens)
                if len(slot.tokens) == len(stream.tokens):
                    self._sample(stream, row)
        except Exception as error:
            for stream, slot in seated:
                del slot.tokens[self._context.keep_first(slot.sequence, 0) :]
                self._finish(stream, error)

    def _sample(self, stream: _Stream, row: int) -> None:
        token = stream.sampler(self._context, row) if stream.sampler else None
        if token is not None:
            stream.tokens.append(token)
            stream.remaining -= 1
            with self._changed:
                stream.unread += 1
            self._deliver(stream, token)
        if token is None or not stream.remaining:
            self._finish(stream)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _best_slot(slots: Sequence[_Slot], prompt: Sequence[int]) -> _Slot:
    """The slot that holds this conversation already, or else the one left alone for longest.

    All prompts share a few tokens, which is no reason to wipe out another conversation.
    """

    def worth(slot: _Slot) -> tuple[int, int]:
        shared = _common_length(slot.tokens, prompt)
        return shared if 2 * shared >= min(len(slot.tokens), len(prompt)) else 0, -slot.last_used

    return max(slots, key=worth)
