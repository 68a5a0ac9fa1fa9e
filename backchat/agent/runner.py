"""Runs a conversation: puts each observation to the core, in order, and carries out what it decides."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

from backchat.agent import commands, inbox
from backchat.agent.core import Core
from backchat.agent.listener import Ears, Listener, Source
from backchat.agent.reply import Mouth, Reply, fit
from backchat.agent.signals import Signal
from backchat.agent.summary import summarise
from backchat.agent.witness import Witness
from backchat.config.settings import Settings
from backchat.errors import PromptTooLong, describe, first_cause
from backchat.events import Event
from backchat.pipeline import trace
from backchat.pipeline.duplex import DuplexOutput
from backchat.pipeline.gate import Deadline, Rank
from backchat.pipeline.playout import Output
from backchat.pipeline.reports import Trouble
from backchat.pipeline.watchdog import Watchdog

Task = asyncio.Task[None]


@dataclass
class _Seat:
    """A character's output, and the work that is done for it between replies."""

    output: Output
    playing: Task
    preparing: Task | None = None
    summarising: Task | None = None

    def stop_preparing(self) -> None:
        if self.preparing:
            self.preparing.cancel()

    def vacate(self) -> None:
        for task in (self.playing, self.preparing, self.summarising):
            if task:
                task.cancel()


class Runner:
    """Its timeline starts when it is made, and `close` ends every task that it started.

    Without a `mouth`, characters speak only if their outputs do so by themselves.
    """

    def __init__(
        self,
        settings: Settings,
        ears: Ears | None,
        mouth: Mouth | None,
        emit: Callable[[Event], None],
        signal: Callable[[Signal], None] = lambda _: None,
        witness: Witness | None = None,
    ) -> None:
        self.core = Core(settings, has_turn_model=bool(ears and ears.turn_model))
        self.listeners: dict[str, Listener] = {}
        self.witness = witness or Witness()
        self._settings = settings
        self._timeout = settings.runtime.timeout
        self._ears = ears
        self._mouth = mouth
        self._emit = emit
        self._signal = signal
        self._seats: dict[str, _Seat] = {}
        self._loop = asyncio.get_running_loop()
        began = self._loop.time()
        self.clock: Callable[[], float] = lambda: self._loop.time() - began
        self._inbox: deque[inbox.Observation] = deque()
        self._stepped = asyncio.Event()
        self._tasks: set[Task] = set()
        self._listening: dict[str, Task] = {}
        self._generating: dict[int, Task] = {}
        self._failure: BaseException | None = None
        self.over: asyncio.Future[None] = self._loop.create_future()
        self.witness.begin(lambda: self.clock(), lambda message: self.post(Trouble(message)))

    def add_character(self, opened: inbox.CharacterOpened, output: Output) -> None:
        self.remove_character(opened.character)
        self._seats[opened.character] = _Seat(output, self.spawn(output.run(self.post)))
        self.post(opened)

    def remove_character(self, name: str) -> None:
        if name in self._seats:
            self.post(inbox.CharacterClosed(name))
            self._seats.pop(name).vacate()

    def add_microphone(
        self, opened: inbox.MicrophoneOpened, source: Source, duplex: DuplexOutput | None = None
    ) -> None:
        listener = Listener(opened.microphone, self._ears, duplex, self._settings, self)
        self.listeners[opened.microphone] = listener
        self._listening[opened.microphone] = self.spawn(listener.run(source))
        self.post(opened)

    def remove_microphone(self, name: str) -> None:
        self.post(inbox.MicrophoneClosed(name))
        self._listening.pop(name).cancel()
        del self.listeners[name]

    async def decided(self, microphone: str) -> None:
        while self.core.players[microphone].tracker.undecided:
            self._stepped.clear()
            await self._stepped.wait()

    def spawn(self, work: Coroutine[Any, Any, None]) -> Task:
        """A task that ends with the conversation, and ends the conversation if it fails."""
        context = contextvars.copy_context()
        context.run(trace.tracer.set, self.witness.tracer)
        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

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
        await self.witness.end()

    def post(self, observation: inbox.Observation) -> None:
        """The one way in. The core never waits, so the inbox only holds what its own decisions cause."""
        if self.over.done():
            return
        self._inbox.append(observation)
        if len(self._inbox) > 1:
            return
        try:
            while self._inbox:
                self._step(self._inbox[0])
                self._inbox.popleft()
        except Exception as error:
            self._end(error)
        self._stepped.set()

    def _step(self, observation: inbox.Observation) -> None:
        t = round(self.clock(), 6)
        self.witness.observed(t, observation)
        for decision in self.core.step(t, observation):
            if isinstance(decision, commands.Command):
                self._carry_out(decision)
            elif isinstance(decision, Signal):
                self._signal(decision)
            else:
                self.witness.emitted(decision)
                self._emit(decision)

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Transcribe(microphone):
                self.spawn(self.listeners[microphone].transcribe(command))
            case commands.JudgeEnding(microphone):
                self.spawn(self.listeners[microphone].judge(command))
            case commands.WeighEnding():
                self.spawn(self._weigh(command))
            case commands.Prepare(name):
                self._seats[name].stop_preparing()
                self._seats[name].preparing = self.spawn(self._prepare(command))
            case commands.Summarise(name):
                self._seats[name].summarising = self.spawn(self._summarise(command))
            case commands.Generate(name, reply):
                seat = self._seats[name]
                seat.stop_preparing()
                seat.output.hold(reply)
                if self._mouth:
                    self._generating[reply] = self.spawn(
                        Reply(command, self._mouth, seat.output, self.post, self._timeout).run()
                    )
            case commands.Play(name, reply, at):
                self._seats[name].output.play(reply, at)
            case commands.Pause(name):
                self._seats[name].output.pause()
            case commands.Drop(name, reply):
                self._generating.pop(reply).cancel()
                self._seats[name].output.drop(reply)
            case commands.Finish():
                self._end(None)
            case _:
                assert_never(command)

    async def _weigh(self, command: commands.WeighEnding) -> None:
        ending = None
        if self._mouth:
            with suppress(Exception):  # the draft meets the same fault, and reports it
                async with Watchdog("the LLM", self._timeout):
                    ending = await self._mouth.llm.weigh_ending(command.text, Deadline.now())
        self.post(inbox.EndingWeighed(command.microphone, command.text, ending))

    async def _prepare(self, command: commands.Prepare) -> None:
        if self._mouth is None:
            return
        warm = partial(self._mouth.llm.prepare, options=command.options)
        try:
            await fit(command.character, command.prompt, warm, self.post)
        except PromptTooLong as error:
            if not command.prompt.entries:
                self.post(Trouble(f"{command.character} has no room left for a conversation: {error}"))
        except Exception:
            pass  # only a head start is lost: the next reply meets the same fault, and reports it

    async def _summarise(self, command: commands.Summarise) -> None:
        if self._mouth is None:
            return
        try:
            async with Watchdog("the LLM", self._timeout, Rank.IDLE):
                self.post(await summarise(self._mouth.llm, command))
        except Exception as error:
            self.post(Trouble(f"the memory of {command.character} is not summarised yet: {describe(error)}"))
            self.post(inbox.Summarised(command.character, command.summary, ()))

    def _on_task_done(self, task: Task) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._end(first_cause(error))

    def _end(self, failure: BaseException | None) -> None:
        if not self.over.done():
            self._failure = failure
            self.over.set_result(None)
