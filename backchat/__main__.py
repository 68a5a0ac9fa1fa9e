"""The program's entry: turns every way of ending into an exit status."""

import contextlib
import os
import sys
from typing import NoReturn

from backchat.cli.interrupts import INTERRUPTED, exit_on_interrupt


def main() -> NoReturn:
    exit_on_interrupt()
    from backchat.cli.app import run

    try:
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
