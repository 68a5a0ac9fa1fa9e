"""Failures that backchat foresees. Each message names the cause and, where there is one, the remedy."""

import difflib
from collections.abc import Callable, Iterable

Notify = Callable[[str], None]
"""Tells the user of something that went wrong without stopping the program."""


class BackchatError(Exception):
    """A model, device or server could not do its job."""


class InputError(BackchatError):
    """A setting, argument or file that the user gave is wrong."""


class PromptTooLong(InputError):
    """The messages leave the LLM no room for a reply."""


class ProtocolError(InputError):
    """A client's request is turned down. Its program goes by `code`, and its programmer by the message."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class ModelsClosed(BackchatError):
    def __init__(self) -> None:
        super().__init__("the models were closed while still in use: end conversations before their Agent")


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `wrong`, or nothing if none is near."""
    likeness = {choice: difflib.SequenceMatcher(None, wrong, choice).ratio() for choice in choices}
    nearest = max(likeness, key=lambda choice: likeness[choice], default="")  # the earlier of equals
    return f" Did you mean {nearest}?" if likeness.get(nearest, 0) >= 0.5 else ""


def first_cause(error: BaseException) -> BaseException:
    """The exception that a task group, or several nested ones, wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    cause = first_cause(error)
    return str(cause) if isinstance(cause, BackchatError) else f"{type(cause).__name__}: {cause}"
