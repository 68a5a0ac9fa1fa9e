"""An event loop whose clock jumps to the next timer, so that a long conversation takes no time."""

import asyncio
import functools
import selectors


class _JumpingSelector(selectors.DefaultSelector):
    """Loopback sockets work as usual, and take no time."""

    now = 0.0

    def select(self, timeout=None):
        # A long jump could pass a timeout, so the kernel and other threads get a moment first.
        if ready := super().select(2 if timeout is None else 0.005 if timeout > 0.9 else 0):
            return ready
        if timeout is None or self.now > 3600:
            raise TimeoutError("the test is stuck: nothing that it waits for will happen")
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        loop = _VirtualLoop()
        try:
            return loop.run_until_complete(test(*args, **kwargs))
        finally:
            loop.close()

    return run
