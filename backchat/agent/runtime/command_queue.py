"""Keeps a session's commands in order, character by character.

A command waits for the earlier commands that concern the same character, scene or microphone, and for the
audio that was sent to that character before it. An `EndTurn` lasts until its turn is recognised and
committed. So a slow model or store changes when a command takes effect, and not what it does.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from backchat.agent.messages import commands
from backchat.agent.messages.observations import SilenceQueued
from backchat.agent.messages.ordering import Ordering, Step
from backchat.agent.runtime.runner import Runner
from backchat.audio_io.audio_queue import AudioQueue
from backchat.audio_io.devices import Microphone
from backchat.pipeline.output.duplex import DuplexOutput

MAX_QUEUED_BYTES = 2**20
MIN_STEP_BYTES = 1024

_Lane = tuple[Literal["character", "scene", "microphone"], str]


@dataclass
class _Input:
    """A microphone, as it will be once every queued command has run."""

    character: str
    queue: AudioQueue | None
    """None for a device, whose audio is heard as it comes."""


class CommandQueue:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._query = runner.query
        self._inputs: dict[str, _Input] = {}
        self._last_in_lane: dict[_Lane, asyncio.Task[None]] = {}
        self._silencing: Counter[str] = Counter()
        self._queued_bytes = 0
        self._step_ended = asyncio.Event()

    def send(self, command: commands.Command) -> None:
        apply = partial(self._runner.apply, command)
        match command:
            case commands.ExpectNames() | commands.ReportPlayback():
                apply()
            case commands.Stop() | commands.Hold():
                self._send_urgently(command)
            case commands.EndInput():
                self.schedule(apply, Ordering(self._all_characters()))
            case commands.OpenScene(scene, members):
                self.schedule(apply, Ordering([*members, *self._query.scene(scene)], scene))
            case commands.CloseScene(scene):
                self.schedule(apply, Ordering(self._query.scene(scene), scene))
            case commands.OpenMicrophone(name, character=character):
                if character != self._inputs[name].character:
                    # A step of its own, so that the old character never waits for the new one.
                    self.schedule(lambda: None, self._leaving(name))
                    self._inputs[name].character = character
                self.schedule(apply, Ordering([character], microphone=name))
            case commands.CloseMicrophone(name):
                self.schedule(apply, self._leaving(name))
                del self._inputs[name]
            case commands.EndTurn(name) | commands.AbandonTurn(name):
                ordering = Ordering([self._inputs[name].character], microphone=name, flushes=True)
                self.schedule(partial(self._close_turn, command), ordering)
            case commands.CloseCharacter(character):
                self.schedule(apply, Ordering([character], awaits_turns=True, holds_audio=True))
            case _:
                self.schedule(apply, Ordering([command.character]))

    def open_microphone(
        self, command: commands.OpenMicrophone, microphone: Microphone, duplex: DuplexOutput | None
    ) -> None:
        start = partial(self._runner.open_microphone, command, microphone, duplex)
        self.schedule(start, Ordering([command.character], microphone=command.microphone))
        queue = microphone if isinstance(microphone, AudioQueue) else None
        self._inputs[command.microphone] = _Input(command.character, queue)

    def schedule(self, step: Step, ordering: Ordering) -> None:
        """Run the step now if it has nothing to wait for, and else in a task."""
        if self._runner.over.done():
            return
        lanes, ended = self._lanes(ordering), asyncio.Event()
        must_wait = self._must_wait(ordering)
        if must_wait:
            earlier = {self._last_in_lane[lane] for lane in lanes if lane in self._last_in_lane}
            for name, heard in self._mark_audio(ordering, ended).items():
                earlier.add(self._runner.spawn(self._heard(name, heard, ordering.awaits_turns)))
            work = self._run_after(earlier, step)
        elif rest := step():
            self._mark_audio(ordering, ended)
            work = rest
        else:
            return
        task, size = self._runner.spawn(work), max(ordering.size, MIN_STEP_BYTES)
        silenced = ordering.characters if ordering.silences and must_wait else ()

        def release(_: object) -> None:
            for lane in lanes:
                if self._last_in_lane.get(lane) is task:
                    del self._last_in_lane[lane]
            self._queued_bytes -= size
            self._count_silencing(silenced, -1)
            ended.set()
            self._step_ended.set()

        task.add_done_callback(release)
        self._last_in_lane |= dict.fromkeys(lanes, task)
        self._queued_bytes += size
        self._count_silencing(silenced, 1)

    async def wait_for_room(self) -> None:
        while self._queued_bytes > MAX_QUEUED_BYTES:
            self._step_ended.clear()
            await self._step_ended.wait()

    async def caught_up(self) -> None:
        for task in set(self._last_in_lane.values()):
            await asyncio.wait([task, self._runner.over], return_when=asyncio.FIRST_COMPLETED)

    def _send_urgently(self, command: commands.Stop | commands.Hold) -> None:
        """Apply it now, to what is playing, and again in its place, to whatever earlier commands start."""
        self._runner.apply(command)
        for name in self._all_characters() if command.character is None else [command.character]:
            ordering = Ordering([name], silences=isinstance(command, commands.Stop) or command.held)
            if self._must_wait(ordering):
                self.schedule(partial(self._runner.apply, replace(command, character=name)), ordering)

    def _close_turn(self, command: commands.EndTurn | commands.AbandonTurn) -> Coroutine[Any, Any, None]:
        self._runner.apply(command)
        return self._runner.turn_decided(command.microphone)

    def _leaving(self, microphone: str) -> Ordering:
        """A microphone leaves its character only after a turn that it has ended is committed."""
        return Ordering([self._inputs[microphone].character], microphone=microphone, awaits_turns=True)

    def _all_characters(self) -> list[str]:
        """The open ones, and those that a queued command may yet open."""
        queued = (name for kind, name in self._last_in_lane if kind == "character")
        return list(dict.fromkeys([*self._query.characters, *queued]))

    def _lanes(self, ordering: Ordering) -> set[_Lane]:
        lanes: set[_Lane] = {
            ("character", member)
            for name in ordering.characters
            for member in self._query.scene_members(name)
        }
        if ordering.scene is not None:
            lanes.add(("scene", ordering.scene))
        if ordering.microphone is not None:
            lanes.add(("microphone", ordering.microphone))
        return lanes

    def _inputs_in(self, lanes: set[_Lane]) -> dict[str, _Input]:
        return {name: each for name, each in self._inputs.items() if ("character", each.character) in lanes}

    def _must_wait(self, ordering: Ordering) -> bool:
        lanes = self._lanes(ordering)
        for name, source in self._inputs_in(lanes).items():
            needs_flush = ordering.flushes and name == ordering.microphone
            if source.queue and (needs_flush or not source.queue.is_drained):
                return True
            if ordering.awaits_turns and self._query.is_turn_undecided(name):
                return True
        return not lanes.isdisjoint(self._last_in_lane)

    def _mark_audio(self, ordering: Ordering, ended: asyncio.Event) -> dict[str, asyncio.Event | None]:
        """Put the step's place in each microphone's audio. Each event is set when that place is reached."""
        marks: dict[str, asyncio.Event | None] = {}
        for name, source in self._inputs_in(self._lanes(ordering)).items():
            is_own = name == ordering.microphone
            holds = is_own or (ordering.holds_audio and source.character in ordering.characters)
            flush = is_own and ordering.flushes
            marks[name] = source.queue.mark(ended if holds else None, flush) if source.queue else None
        return marks

    async def _heard(self, microphone: str, reached: asyncio.Event | None, awaits_turn: bool) -> None:
        if reached:
            await reached.wait()
        if awaits_turn:
            await self._runner.turn_decided(microphone)

    @staticmethod
    async def _run_after(earlier: set[asyncio.Task[None]], step: Step) -> None:
        await asyncio.wait(earlier)
        if rest := step():
            await rest

    def _count_silencing(self, characters: Collection[str], change: int) -> None:
        for name in characters:
            was_silenced = name in self._silencing
            self._silencing += Counter({name: change})  # which drops a count of zero
            if was_silenced != (name in self._silencing):
                self._runner.post(SilenceQueued(name, not was_silenced))
