"""Lets a command end while a custom engine is stuck inside `asyncio.to_thread`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor


class _NonBlockingExecutor(ThreadPoolExecutor):
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def abandon_threads_at_exit() -> None:
    """Call this first in a command. By default, closing the event loop waits for its threads for ever."""
    asyncio.get_running_loop().set_default_executor(_NonBlockingExecutor())
