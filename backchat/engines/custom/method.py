"""Checks a method of a custom engine, and passes it the options that it declares."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Collection
from typing import Any

from backchat.errors import InputError


class EngineMethod:
    """`label` names the engine in errors. `streams` is whether the method is an async generator."""

    def __init__(
        self, engine: object, label: str, name: str, argument: str, options: Collection[str], *, streams: bool
    ) -> None:
        self.label = label
        self._name = name
        self._wanted = f"`async def {name}(self, {argument})`{' that yields' if streams else ''}"
        if inspect.isclass(engine):
            raise InputError(f"{label} is the class {engine.__name__}, and should be an instance of it")
        method = getattr(engine, name, None)
        if not callable(method):
            raise InputError(f"{label} has no {name} method: {type(engine).__name__} needs {self._wanted}")
        self._method = method
        if not _is_right_kind(method, streams):
            raise self._wrong_kind()
        try:
            signature = inspect.signature(method)
        except (TypeError, ValueError):  # written in C
            self.options: set[str] = set()
            return
        self.options = {option for option in list(signature.parameters)[1:] if option in options}
        try:
            signature.bind(None, **dict.fromkeys(self.options))
        except TypeError as error:
            raise InputError(f"{label}: {name}({argument}) cannot be called: {error}") from None

    def __call__(self, argument: object, **options: object) -> Any:
        return self._method(argument, **{key: options[key] for key in self.options})

    async def items(self, argument: object, **options: object) -> AsyncGenerator[object, None]:
        """What the method yields. Closing this closes the engine's generator."""
        result = self(argument, **options)
        if not isinstance(result, AsyncIterable):
            if inspect.iscoroutine(result):
                result.close()
            raise self._wrong_kind()
        try:
            async for item in result:
                yield item
        finally:
            if close := getattr(result, "aclose", None):
                await close()

    def _wrong_kind(self) -> InputError:
        return InputError(f"{self.label} has the wrong kind of {self._name}: it needs {self._wanted}")


def _is_right_kind(method: Any, streams: bool) -> bool:
    if streams:  # a plain function may return an async generator, which only calling it can show
        return not (inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method))
    return any(map(inspect.iscoroutinefunction, (method, inspect.unwrap(method), type(method).__call__)))
