"""`backchat talk`."""

import asyncio
import io
import sys
from pathlib import Path

from backchat import events
from backchat.api.conversation import Conversation, check_typing, open_conversation
from backchat.assembly.loader import open_loader
from backchat.audio_io.routing import Route
from backchat.cli.display import Show, notify, open_display
from backchat.config.settings import Settings
from backchat.recording.folder import make_folder
from backchat.recording.manifest import seeded
from backchat.recording.recorder import Recorder
from backchat.threads import in_thread


async def talk(
    settings: Settings,
    input_file: Path | None,
    output_file: Path | None,
    record: Path | None,
    *,
    typed: bool,
    as_json: bool,
) -> int:
    if typed:
        check_typing(settings)
    route = Route(settings.audio, input_file, output_file, listen=not typed)
    if record:
        make_folder(record, empty=True)
        settings = seeded(settings)
    async with open_loader(settings, notify) as loader:
        engines = await loader.engines(listen=not typed)
        recorder = Recorder(record, "talk", engines) if record else None
        async with (
            open_conversation(engines, route.open, witness=recorder) as conversation,
            asyncio.TaskGroup() as tasks,
        ):
            typist = _Typist(conversation)
            if typed:
                tasks.create_task(typist.type_lines())
            if route.is_live or (typed and sys.stdin.isatty()):
                print(f"Ready: {'type' if typed else 'say'} something. Ctrl-C ends.", file=sys.stderr)
            try:
                with open_display(conversation, as_json=as_json, live=not typed) as show:
                    return await follow(conversation, show, typist.notice)
            except asyncio.CancelledError:
                if route.is_live:
                    return 0  # Ctrl-C is the only way to end a live conversation
                raise


async def follow(conversation: Conversation, *watchers: Show) -> int:
    """Pass every event on, and return the exit status: a script should know if a turn went unanswered."""
    status = 0
    async for event in conversation:
        for watch in watchers:
            watch(event)
        if isinstance(event, events.Error):
            status = 2 if event.code == "prompt_too_long" else 1
    return status


class _Typist:
    """Gives the conversation a line of standard input after each reply."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._answered = asyncio.Event()

    def notice(self, event: events.Event) -> None:
        if isinstance(event, events.ReplyDone):
            self._answered.set()

    async def type_lines(self) -> None:
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
        while line := await in_thread(sys.stdin.readline):
            if line.strip():
                self._answered.clear()
                self._conversation.say(line)
                await self._answered.wait()
        self._conversation.finish()
