"""How many cores other programs leave to this one."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

SAMPLE_SECONDS = 0.3


@dataclass(frozen=True)
class CpuTime:
    """Running totals in seconds, for the cores that this process may use."""

    wall: float
    others: float
    cores: int


def read_cpu_time() -> CpuTime:
    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else None
    cores = [core for number, core in enumerate(times) if allowed is None or number in allowed] or times
    # Steal is what a virtual machine's host gave away. Niced programs give way, so they do not count.
    busy = sum(core.user + core.system + getattr(core, "steal", 0.0) for core in cores)
    return CpuTime(time.monotonic(), busy - time.process_time(), len(cores))


class FreeCores:
    def __init__(
        self, read: Callable[[], CpuTime] = read_cpu_time, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._read = read
        self._clock = clock
        self._last = read()
        self._count = self._last.cores

    def count(self) -> int:
        """The number over the time since it was last measured, and at least 1."""
        if self._clock() - self._last.wall >= SAMPLE_SECONDS:
            before, self._last = self._last, self._read()
            taken = (self._last.others - before.others) / (self._last.wall - before.wall)
            self._count = max(1, round(self._last.cores - max(0.0, taken)))
        return self._count
