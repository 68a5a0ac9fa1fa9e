"""Runs a conversation: puts each observation to the core, in order, and carries out what it decides."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, assert_never

from backchat.agent import commands, inbox
from backchat.agent.core import Core
from backchat.agent.listener import Ears, Listener
from backchat.agent.reply import Character, Reply
from backchat.audio_io.devices import Microphone
from backchat.config.settings import Settings
from backchat.errors import BackchatError, first_cause
from backchat.events import Event
from backchat.pipeline.duplex import DuplexOutput
from backchat.pipeline.playout import Output


class Runner:
    """Its timeline starts when it is made, and `close` ends every task that it started."""

    def __init__(self, settings: Settings, ears: Ears | None, emit: Callable[[Event], None]) -> None:
        self.core = Core(settings, has_turn_model=bool(ears and ears.turn_model))
        self.listeners: dict[str, Listener] = {}
        self._settings = settings
        self._ears = ears
        self._emit = emit
        self._characters: dict[str, Character] = {}
        self._loop = asyncio.get_running_loop()
        began = self._loop.time()
        self.clock: Callable[[], float] = lambda: self._loop.time() - began
        self._inbox: deque[inbox.Observation] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._generating: dict[int, asyncio.Task[None]] = {}
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._failure: BaseException | None = None
        self.over: asyncio.Future[None] = self._loop.create_future()

    def add_character(self, character: Character) -> None:
        self._characters[character.name] = character
        self._spawn(character.output.run(self.post))
        self.post(inbox.CharacterOpened(character.name, character.instructions))

    def add_improviser(self, name: str, output: Output) -> None:
        """A character with no LLM, whose output does all the talking."""
        self._spawn(output.run(self.post))
        self.post(inbox.CharacterOpened(name, ""))

    def add_microphone(
        self, player: str, addressee: str, microphone: Microphone, duplex: DuplexOutput | None = None
    ) -> None:
        longest_turn = self._settings.turn.max_length
        listener = Listener(player, microphone, self._ears, duplex, longest_turn, self.post)
        self.listeners[player] = listener
        self._spawn(listener.run())
        self.post(inbox.MicrophoneOpened(player, addressee))

    def raise_failure(self) -> None:
        """Raise, once, whatever ended the conversation early, such as a lost device."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    async def close(self) -> None:
        self._end(None)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def post(self, observation: inbox.Observation) -> None:
        """The one way in. The core never waits, so the inbox only holds what its own decisions cause."""
        if self.over.done():
            return
        self._inbox.append(observation)
        if len(self._inbox) > 1:
            return
        try:
            while self._inbox:
                for decision in self.core.step(self.clock(), self._inbox[0]):
                    if isinstance(decision, Event):
                        self._emit(decision)
                    else:
                        self._carry_out(decision)
                self._inbox.popleft()
        except Exception as error:
            self._end(error)

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Transcribe(player):
                self._spawn(self.listeners[player].transcribe(command))
            case commands.JudgeEnding(player):
                self._spawn(self.listeners[player].judge(command))
            case commands.Prepare(name):
                self._stop_preparing(name)
                if name in self._characters:
                    self._preparing[name] = self._spawn(self._prepare(command))
            case commands.Generate(name, reply, prompt):
                self._stop_preparing(name)
                character = self._characters[name]
                character.output.hold(reply)
                self._generating[reply] = self._spawn(Reply(reply, character, prompt, self.post).run())
            case commands.Play(name, reply, at):
                self._characters[name].output.play(reply, at)
            case commands.Pause(name):
                self._characters[name].output.pause()
            case commands.Drop(name, reply):
                self._generating.pop(reply).cancel()
                self._characters[name].output.drop(reply)
            case commands.Finish():
                self._end(None)
            case _:
                assert_never(command)

    async def _prepare(self, command: commands.Prepare) -> None:
        character = self._characters[command.character]
        # Only a head start is lost. Whatever is wrong, the next reply meets it too and reports it.
        with suppress(BackchatError):
            await character.fit(command.prompt, character.llm.prepare, self.post)

    def _stop_preparing(self, character: str) -> None:
        if task := self._preparing.pop(character, None):
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._end(first_cause(error))

    def _end(self, failure: BaseException | None) -> None:
        if not self.over.done():
            self._failure = failure
            self.over.set_result(None)
