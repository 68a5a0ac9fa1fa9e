"""What Ctrl-C and SIGTERM do.

Python's own KeyboardInterrupt lands anywhere, and a library that is being imported may drop it, turn it
into another error or abort. So a signal ends the program outright, or cancels the command if one is running.
"""

import os
import signal
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import TypeVar

INTERRUPTED = 130

T = TypeVar("T")


def exit_on_interrupt() -> None:
    """For the times when nothing is open."""
    _on_interrupt(lambda *_: os._exit(INTERRUPTED))


def run_command(command: Coroutine[object, object, T]) -> T:
    """Like `asyncio.run`, which cancels only for Ctrl-C, and only if no handler has been set."""
    import asyncio  # too slow to come before `exit_on_interrupt`

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(command)

        def cancel(*_: object) -> None:
            _on_interrupt(signal.default_int_handler)  # a second one breaks into tidying that hangs
            loop.call_soon_threadsafe(task.cancel)

        _on_interrupt(cancel)
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            if task.cancelling():
                raise KeyboardInterrupt from None
            raise
        finally:
            exit_on_interrupt()


def _on_interrupt(handler: Callable[[int, FrameType | None], object]) -> None:
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as a shell sets it for a background job
        signal.signal(signal.SIGINT, handler)
