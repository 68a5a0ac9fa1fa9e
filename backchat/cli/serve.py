"""`backchat serve`."""

import asyncio
import signal
import sys
from contextlib import AbstractAsyncContextManager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from backchat.cli.display import notify
from backchat.config.settings import Settings
from backchat.errors import InputError
from backchat.server import plain

PARENT_POLL_SECONDS = 0.5


async def serve(settings: Settings, parent: int | None, record: Path | None, *, on_ray: bool) -> None:
    parent_process = _find_process(parent) if parent is not None else None
    running = _on_ray(settings, record) if on_ray else plain.running(settings, record, notify)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(_until_terminated(running))
        while parent_process and not serving.done():
            await asyncio.wait([serving], timeout=PARENT_POLL_SECONDS)
            if not _is_alive(parent_process):
                serving.cancel()
                break


def _on_ray(settings: Settings, record: Path | None) -> AbstractAsyncContextManager[str]:
    if not find_spec("ray"):
        raise InputError("--ray needs the extra `ray`: in backchat's folder, run pip install '.[ray]'")
    from backchat.server import cluster

    return cluster.running(settings, record, notify)


async def _until_terminated(running: AbstractAsyncContextManager[str]) -> None:
    async with running as url:
        terminated, loop = asyncio.Event(), asyncio.get_running_loop()
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(terminated.set))
        print(f"ready {url}", flush=True)
        print(f"Open {url.replace('ws', 'http', 1)}/ to talk. Ctrl-C ends.", file=sys.stderr)
        await terminated.wait()


def _find_process(pid: int) -> psutil.Process:
    try:
        return psutil.Process(pid)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise InputError(f"--parent: there is no process {pid}") from None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
