"""Specs for custom engines. backchat neither fetches nor budgets their models."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import EntryPoint
from typing import Any

from backchat.config.settings import Settings
from backchat.engines.custom.llm import adapt_llm
from backchat.engines.custom.recogniser import adapt_recogniser
from backchat.engines.custom.supervision import engine_error
from backchat.engines.custom.voice import adapt_voice
from backchat.engines.spec import EngineKind, EngineSpec, Fetchers, LoadContext
from backchat.errors import BackchatError, InputError, Notify, describe
from backchat.threads import in_thread

LOAD_TIMEOUT_FACTOR = 10
"""A factory may have a model to download, so it gets this many times `runtime.timeout`."""

_Adapt = Callable[[object, str, Settings, Notify], object]
_NOUNS = {"tts": "voice", "asr": "recogniser", "llm": "LLM"}
_INSTANCE_ADAPTERS: dict[EngineKind, _Adapt] = {
    "tts": partial(adapt_voice, configured=False),
    "asr": adapt_recogniser,
    "llm": adapt_llm,
}
_ENTRY_POINT_ADAPTERS = _INSTANCE_ADAPTERS | {"tts": partial(adapt_voice, configured=True)}


class InstanceSpec(EngineSpec[Any]):
    """An object that the user passed. It is checked at once, and never closed."""

    is_custom = True

    def __init__(self, kind: EngineKind, engine: object, settings: Settings) -> None:
        self._name = engine.__name__ if inspect.isclass(engine) else type(engine).__name__
        self._adapt = partial(_INSTANCE_ADAPTERS[kind], engine, f"the {_NOUNS[kind]} {self._name}")
        self._adapt(settings, lambda _: None)

    def identity(self, settings: Settings) -> str:
        return f"{self._name} (passed to Agent)"

    async def load(self, context: LoadContext) -> object:
        return self._adapt(context.settings, context.notify)


@dataclass(frozen=True)
class EntryPointSpec(EngineSpec[Any]):
    """An installed package's factory, from `Settings` to an engine. Only `load` imports it."""

    is_custom = True

    kind: EngineKind
    entry_point: EntryPoint

    @property
    def _label(self) -> str:
        return f"the {_NOUNS[self.kind]} {self.entry_point.name}"

    def fetchers(self, context: LoadContext) -> Fetchers:
        note = f"{self.kind}.engine is {self.identity(context.settings)}, which fetches its own files."
        return {self.kind: partial(context.notify, note)}

    def identity(self, settings: Settings) -> str:
        return f"{self.entry_point.name} from {_package_of(self.entry_point)}"

    async def load(self, context: LoadContext) -> object:
        timeout = context.settings.runtime.timeout
        slow = asyncio.get_running_loop().call_later(
            timeout, context.notify, f"{self._label} is still loading after {timeout:g} s."
        )
        try:
            async with asyncio.timeout(timeout * LOAD_TIMEOUT_FACTOR):
                engine = await self._create(context.settings)
        except TimeoutError:
            raise BackchatError(
                f"{self._label} did not load in {timeout * LOAD_TIMEOUT_FACTOR:g} s. "
                "If it is only slow, raise runtime.timeout"
            ) from None
        finally:
            slow.cancel()
        if not inspect.isclass(engine):
            context.closers.append(partial(self._close, engine, context.notify))
        return _ENTRY_POINT_ADAPTERS[self.kind](engine, self._label, context.settings, context.notify)

    async def _create(self, settings: Settings) -> object:
        engine = await in_thread(partial(self._call_factory, settings), discard=_close_late)
        try:
            return await engine if inspect.iscoroutine(engine) else engine
        except (Exception, SystemExit) as error:
            raise engine_error(self._label, error, "failed to load") from error

    def _call_factory(self, settings: Settings) -> object:
        source = f"{self.entry_point.value} in {_package_of(self.entry_point)}"
        try:
            factory = self.entry_point.load()
        except (Exception, SystemExit) as error:
            raise InputError(f"{self._label} cannot be imported from {source}: {describe(error)}") from error
        if not callable(factory):
            raise InputError(f"{self._label} needs a callable that takes Settings, and {source} is not one")
        try:
            return factory(settings)
        except (Exception, SystemExit) as error:
            raise engine_error(self._label, error, "failed to load") from error

    async def _close(self, engine: object, notify: Notify) -> None:
        try:
            close = getattr(engine, "aclose", None) or getattr(engine, "close", None)
            if close and inspect.isawaitable(closing := await in_thread(close)):
                await closing
        except Exception as error:
            notify(f"{self._label} failed to close: {describe(error)}")


def entry_point_spec(kind: EngineKind, name: str, found: Sequence[EntryPoint]) -> EntryPointSpec:
    if not found:
        raise InputError(f"{kind}.engine: no installed package has the {_NOUNS[kind]} {name}")
    if len(found) > 1:
        packages = " and ".join(sorted(map(_package_of, found)))
        raise InputError(f"{kind}.engine: {packages} each have a {_NOUNS[kind]} {name}: uninstall one")
    return EntryPointSpec(kind, found[0])


def _package_of(entry_point: EntryPoint) -> str:
    package = entry_point.dist
    return f"{package.name} {package.version}" if package else entry_point.module


def _close_late(engine: object) -> None:
    """Close an engine whose factory returned after loading was given up. No event loop is left to await."""
    with suppress(Exception):
        if (close := getattr(engine, "close", None)) and not inspect.iscoroutinefunction(close):
            close()
