"""`backchat serve`."""

import asyncio
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from backchat.assembly.loader import open_loader
from backchat.cli.display import notify
from backchat.config.settings import Settings
from backchat.errors import InputError
from backchat.recording.folder import make_folder
from backchat.recording.manifest import seeded
from backchat.recording.recorder import Recorder
from backchat.server.app import Server
from backchat.server.npc.sheets import TAVERN, CharacterFile
from backchat.server.session import Services

SLOTS = 8
PARENT_POLL_SECONDS = 0.5


async def serve(settings: Settings, parent: int | None, record: Path | None) -> None:
    if record:
        make_folder(record, empty=False)
        settings = seeded(settings)
    if "slots" not in settings.llm.model_fields_set:
        settings = settings.model_copy(update={"llm": settings.llm.model_copy(update={"slots": SLOTS})})
    game = _find(parent) if parent is not None else None
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(_serve(settings, record))
        while game and not serving.done():
            await asyncio.wait([serving], timeout=PARENT_POLL_SECONDS)
            if not _is_alive(game):
                serving.cancel()
                break


async def _serve(settings: Settings, record: Path | None) -> None:
    own_file = settings.server.characters
    characters = CharacterFile.read(own_file or TAVERN)
    server = Server(settings.server)
    async with server.listening(), open_loader(settings, notify) as loader:
        needed, wanted = (characters.voices, []) if own_file else ([], characters.voices)
        engines = await loader.engines(voices=needed, optional_voices=wanted)
        characters = characters.voiced_by(engines.voices.names if engines.voices else ())
        services = Services(engines, server.metrics)
        if record:
            services = replace(
                services, witness=partial(Recorder.inside, record, engines=engines, notify=notify)
            )
        async with server.serving(services, characters):
            terminated, loop = asyncio.Event(), asyncio.get_running_loop()
            signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(terminated.set))
            print(f"ready {server.url}", flush=True)
            print(f"Open {server.url.replace('ws', 'http', 1)}/ to talk. Ctrl-C ends.", file=sys.stderr)
            await terminated.wait()
            await server.drain()


def _find(pid: int) -> psutil.Process:
    try:
        return psutil.Process(pid)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise InputError(f"--parent: there is no process {pid}") from None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
