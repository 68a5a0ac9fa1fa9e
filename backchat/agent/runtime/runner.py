"""Runs a conversation: puts each observation to the core, in order, and carries out what it decides."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

from backchat.agent.core.core import Core
from backchat.agent.messages import commands, effects, observations
from backchat.agent.messages.signals import Signal
from backchat.agent.runtime.engines import InputEngines
from backchat.agent.runtime.generation import ReplyEngines, ReplyGeneration, fit
from backchat.agent.runtime.listener import Listener, Source
from backchat.agent.runtime.observer import Observer
from backchat.agent.runtime.summary import summarise
from backchat.config.settings import Settings
from backchat.errors import PromptTooLong, describe, first_cause
from backchat.events import Event
from backchat.pipeline import trace
from backchat.pipeline.output.duplex import DuplexOutput
from backchat.pipeline.output.playout import Output
from backchat.pipeline.output.reports import NoticeRaised
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.scheduling.watchdog import Watchdog

Task = asyncio.Task[None]


@dataclass
class _CharacterTasks:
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

    Without a `engines`, characters speak only if their outputs do so by themselves.
    """

    def __init__(
        self,
        settings: Settings,
        input_engines: InputEngines | None,
        engines: ReplyEngines | None,
        emit: Callable[[Event], None],
        signal: Callable[[Signal], None] = lambda _: None,
        observer: Observer | None = None,
    ) -> None:
        self.core = Core(settings, has_turn_model=bool(input_engines and input_engines.turn_model))
        self.listeners: dict[str, Listener] = {}
        self.observer = observer or Observer()
        self._settings = settings
        self._timeout = settings.runtime.timeout
        self._input_engines = input_engines
        self._engines = engines
        self._emit = emit
        self._signal = signal
        self._seats: dict[str, _CharacterTasks] = {}
        self._loop = asyncio.get_running_loop()
        began = self._loop.time()
        self.clock: Callable[[], float] = lambda: self._loop.time() - began
        self._inbox: deque[observations.Observation] = deque()
        self._stepped = asyncio.Event()
        self._tasks: set[Task] = set()
        self._listening: dict[str, Task] = {}
        self._generating: dict[int, Task] = {}
        self._failure: BaseException | None = None
        self.over: asyncio.Future[None] = self._loop.create_future()
        self.observer.begin(lambda: self.clock(), lambda message: self.post(NoticeRaised(message)))

    def add_character(self, opened: commands.OpenCharacter, output: Output) -> None:
        self.remove_character(opened.character)
        self._seats[opened.character] = _CharacterTasks(output, self.spawn(output.run(self.post)))
        self.post(opened)

    def remove_character(self, name: str) -> None:
        if name in self._seats:
            self.post(commands.CloseCharacter(name))
            self._seats.pop(name).vacate()

    def add_microphone(
        self, opened: commands.OpenMicrophone, source: Source, duplex: DuplexOutput | None = None
    ) -> None:
        listener = Listener(opened.microphone, self._input_engines, duplex, self._settings, self)
        self.listeners[opened.microphone] = listener
        self._listening[opened.microphone] = self.spawn(listener.run(source))
        self.post(opened)

    def remove_microphone(self, name: str) -> None:
        self.post(commands.CloseMicrophone(name))
        self._listening.pop(name).cancel()
        del self.listeners[name]

    async def decided(self, microphone: str) -> None:
        while self.core.players[microphone].tracker.undecided:
            self._stepped.clear()
            await self._stepped.wait()

    def spawn(self, work: Coroutine[Any, Any, None]) -> Task:
        """A task that ends with the conversation, and ends the conversation if it fails."""
        context = contextvars.copy_context()
        context.run(trace.tracer.set, self.observer.tracer)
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
        await self.observer.end()

    def post(self, observation: observations.Observation) -> None:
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

    def _step(self, observation: observations.Observation) -> None:
        t = round(self.clock(), 6)
        self.observer.observed(t, observation)
        for decision in self.core.step(t, observation):
            if isinstance(decision, effects.Effect):
                self._carry_out(decision)
            elif isinstance(decision, Signal):
                self._signal(decision)
            else:
                self.observer.emitted(decision)
                self._emit(decision)

    def _carry_out(self, command: effects.Effect) -> None:
        match command:
            case effects.Transcribe(microphone):
                self.spawn(self.listeners[microphone].transcribe(command))
            case effects.RunTurnModel(microphone):
                self.spawn(self.listeners[microphone].judge(command))
            case effects.ScorePunctuation():
                self.spawn(self._weigh(command))
            case effects.Prefill(name):
                self._seats[name].stop_preparing()
                self._seats[name].preparing = self.spawn(self._prefill(command))
            case effects.Summarise(name):
                self._seats[name].summarising = self.spawn(self._summarise(command))
            case effects.Generate(name, reply):
                seat = self._seats[name]
                seat.stop_preparing()
                seat.output.hold(reply)
                if self._engines:
                    self._generating[reply] = self.spawn(
                        ReplyGeneration(command, self._engines, seat.output, self.post, self._timeout).run()
                    )
            case effects.Play(name, reply, at):
                self._seats[name].output.play(reply, at)
            case effects.Pause(name):
                self._seats[name].output.pause()
            case effects.Drop(name, reply):
                self._generating.pop(reply).cancel()
                self._seats[name].output.drop(reply)
            case effects.Finish():
                self._end(None)
            case _:
                assert_never(command)

    async def _weigh(self, command: effects.ScorePunctuation) -> None:
        ending = None
        if self._engines:
            with suppress(Exception):  # the draft meets the same fault, and reports it
                async with Watchdog("the LLM", self._timeout):
                    ending = await self._engines.llm.score_punctuation(command.text, Deadline.now())
        self.post(observations.PunctuationScored(command.microphone, command.text, ending))

    async def _prefill(self, command: effects.Prefill) -> None:
        if self._engines is None:
            return
        warm = partial(self._engines.llm.prefill, options=command.options)
        try:
            await fit(command.character, command.prompt, warm, self.post)
        except PromptTooLong as error:
            if not command.prompt.entries:
                self.post(NoticeRaised(f"{command.character} has no room left for a conversation: {error}"))
        except Exception:
            pass  # only a head start is lost: the next reply meets the same fault, and reports it

    async def _summarise(self, command: effects.Summarise) -> None:
        if self._engines is None:
            return
        try:
            async with Watchdog("the LLM", self._timeout, WorkPriority.IDLE):
                self.post(await summarise(self._engines.llm, command))
        except Exception as error:
            self.post(
                NoticeRaised(f"the memory of {command.character} is not summarised yet: {describe(error)}")
            )
            self.post(observations.Summarised(command.character, command.summary, ()))

    def _on_task_done(self, task: Task) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._end(first_cause(error))

    def _end(self, failure: BaseException | None) -> None:
        if not self.over.done():
            self._failure = failure
            self.over.set_result(None)
