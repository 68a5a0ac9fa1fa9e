"""Records a conversation. The event loop only takes notes, and a thread writes them down."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from secrets import token_hex
from typing import Any

from backchat.agent.messages.observations import Observation
from backchat.agent.runtime.engines import Engines
from backchat.agent.runtime.observer import Observer
from backchat.audio_io.audio import Audio
from backchat.errors import Notify, describe
from backchat.events import Event
from backchat.recording.folder import FolderWriter
from backchat.recording.manifest import Manifest
from backchat.threads import in_thread

FLUSH_SECONDS = 0.25
MAX_NOTES = 100_000
PATIENCE = 1.5


class Recorder(Observer):
    def __init__(self, path: Path, source: str, engines: Engines, notify: Notify | None = None) -> None:
        """If writing fails, the conversation is told, and so is `notify`."""
        self.path = path
        self._manifest = Manifest.of(source, engines.settings, engines.identities, engines.has_turn_model)
        self._notify = notify
        self._notes: deque[Callable[[FolderWriter], None]] = deque()
        self._taking_notes = True
        self._overrun = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._write, name="backchat-recorder", daemon=True)
        if engines.settings.record.stages:
            self.tracer = self._trace

    @classmethod
    def inside(cls, parent: Path, source: str, engines: Engines, notify: Notify) -> "Recorder":
        return cls(
            parent / f"{datetime.now():%Y%m%d-%H%M%S}-{source}-{token_hex(3)}", source, engines, notify
        )

    def begin(self, clock: Callable[[], float], complain: Callable[[str], None]) -> None:
        self._clock, self._complain, self._loop = clock, complain, asyncio.get_running_loop()
        self._thread.start()

    async def end(self) -> None:
        self._taking_notes = False
        self._ended.set()
        await in_thread(lambda: self._thread.join(PATIENCE))

    def observed(self, t: float, observation: Observation) -> None:
        self._note(lambda writer: writer.observed(t, observation))

    def emitted(self, event: Event) -> None:
        self._note(lambda writer: writer.emitted(event))

    def heard(self, microphone: str, at: float, audio: Audio) -> None:
        self._note(lambda writer: writer.heard(microphone, at, audio))

    def captured(self, audio: Audio) -> None:
        self._note(lambda writer: writer.captured(audio))

    def played(self, character: str, audio: Audio) -> None:
        if t := len(audio.samples) and self._clock():
            self._note(lambda writer: writer.played(t, character, audio))

    def _trace(self, stage: str, details: Mapping[str, Any]) -> None:
        t, kept = self._clock(), dict(details)
        if isinstance(audio := kept.get("audio"), Audio):
            kept["audio"] = Audio(audio.samples.copy(), audio.rate)
        self._note(lambda writer: writer.traced(t, stage, kept))

    def _note(self, note: Callable[[FolderWriter], None]) -> None:
        if len(self._notes) >= MAX_NOTES:
            self._taking_notes, self._overrun = False, True
        if self._taking_notes:
            self._notes.append(note)

    def _write(self) -> None:
        try:
            with ExitStack() as files:
                writer = FolderWriter(self.path, self._manifest, files)
                while True:
                    is_last = self._ended.wait(FLUSH_SECONDS)
                    for _ in range(len(self._notes)):
                        self._notes.popleft()(writer)
                    if self._overrun:
                        raise OSError(0, "the disk cannot keep up")
                    if is_last:
                        return writer.end(self._clock())
                    writer.flush(self._clock())
        except Exception as error:
            self._taking_notes = False
            self._notes.clear()
            reason = error.strerror if isinstance(error, OSError) else describe(error)
            message = f"the recording ends at {self._clock():.1f} s, and the conversation goes on: {reason}"
            if self._notify:
                self._notify(f"{self.path}: {message}")
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._complain, message)
