"""The benchmark's child processes: starting them, keeping them off the CPU, and ending them."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
HOST = "127.0.0.1"
START_SECONDS = 180
SETTLE_SECONDS = 30
SETTLE_STEP_SECONDS = 0.25
SETTLED_SHARE_OF_A_CORE = 0.2


@contextmanager
def running(
    command: list[str], environment: Mapping[str, str], stdout: int, folder: Path = ROOT
) -> Iterator[psutil.Popen]:
    with psutil.Popen(command, cwd=folder, env=environment, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def listening(
    program: list[str], options: Mapping[str, object], environment: Mapping[str, str]
) -> Iterator[tuple[psutil.Popen, int]]:
    """Start a server on a free port, and yield it and the port once it listens."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in {**options, "port": port}.items()]
    # llama.cpp's server lets HOST and PORT override its flags.
    environment = {**environment, "HOST": HOST, "PORT": str(port)}
    with running([*program, *flags], environment, subprocess.DEVNULL) as process:
        deadline = time.monotonic() + START_SECONDS
        while not _listens(process, port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{program[-1]} did not start")
            time.sleep(0.1)
        yield process, port


def _listens(process: psutil.Process, port: int) -> bool:
    """Check the port without connecting, since Pipecat would treat a probe as its one client."""
    with suppress(psutil.Error):
        sockets = process.net_connections()
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets)
    return False


def suspend(processes: Sequence[psutil.Process]) -> None:
    """Let them finish their work first, or it would be left for their next turn."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < deadline:
        before = _cpu_seconds(processes)
        time.sleep(SETTLE_STEP_SECONDS)
        if _cpu_seconds(processes) - before < SETTLED_SHARE_OF_A_CORE * SETTLE_STEP_SECONDS:
            break
    else:
        print(f"a contender is still busy after {SETTLE_SECONDS} s without a call", file=sys.stderr)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()


@contextmanager
def resumed(processes: Sequence[psutil.Process]) -> Iterator[None]:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    yield
    suspend(processes)


def _cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


@contextmanager
def busy_core() -> Iterator[None]:
    """The busy process gets its own OS session, like a game, and so as much CPU as a whole server."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()
