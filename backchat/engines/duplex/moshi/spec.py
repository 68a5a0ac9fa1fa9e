"""How Moshi is checked, fetched, sized and loaded."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module

from backchat.config.settings import Settings
from backchat.engines import placement
from backchat.engines.duplex.moshi import files
from backchat.engines.memory_use import MB, Footprint, MemoryUse, MinimumMemory, size_of, torch_pool
from backchat.engines.spec import EngineSpec, Fetchers, LoadContext
from backchat.pipeline.interfaces import DuplexModel
from backchat.threads import in_thread

MIMI_BUFFERS = 100 * MB


class MoshiSpec(EngineSpec[DuplexModel]):
    uses_torch = True

    def check(self, settings: Settings) -> None:
        placement.require_extra("moshi", "torch", "moshi", "sentencepiece")

    def minimum_memory(self, context: LoadContext) -> MinimumMemory:
        duplex = context.settings.duplex
        device = placement.torch_device("duplex.device", duplex.device, None)
        return MinimumMemory("Moshi", device, files.memory_needed(context.store, duplex))

    def fetchers(self, context: LoadContext) -> Fetchers:
        return {"duplex": lambda: context.fetch(files.fetch, context.settings.duplex).lm.parent}

    def estimate(self, context: LoadContext) -> Iterator[MemoryUse]:
        duplex = context.settings.duplex
        pool = torch_pool(placement.torch_device("duplex.device", duplex.device, None))
        found = context.fetch(files.fetch, duplex)
        weights = size_of(found.lm)
        cache = duplex.slots * files.CACHE_BYTES_PER_SLOT * min(1, weights / 8e9)
        # Mimi counts twice: it is built with random weights before its own are read.
        size = Footprint(weights + 2 * size_of(found.mimi), cache, duplex.slots * MIMI_BUFFERS)
        yield MemoryUse("Moshi", pool, size)

    async def load(self, context: LoadContext) -> DuplexModel:
        duplex = context.settings.duplex
        device = placement.torch_device("duplex.device", duplex.device, context.notify)
        if duplex.device == "auto" and device != "cpu":
            context.notify(f"duplex.device is auto, and Moshi runs on {device}.")
        found = await in_thread(partial(context.fetch, files.fetch, duplex))
        await in_thread(partial(import_module, "moshi.models"))  # slow enough to delay a Ctrl-C
        from backchat.engines.duplex.moshi import engine, weights

        return await context.build(
            lambda: engine.Moshi(weights.load(found, device), duplex, context.threads, context.compute)
        )


SPEC = MoshiSpec()
