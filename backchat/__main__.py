"""The program's entry: turns every way of ending into an exit status."""

import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn

INTERRUPTED = 130


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception raised in a finaliser, and a Ctrl-C can land in one."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(lost)


def main() -> NoReturn:
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        from backchat.cli.app import run

        status = run()
    except KeyboardInterrupt:
        status = INTERRUPTED
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # Files and devices are closed by now. A normal exit would also wait for, or crash under,
    # threads that were left inside a download, a model or a lost device's driver.
    os._exit(status)


if __name__ == "__main__":
    main()
