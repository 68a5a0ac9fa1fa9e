"""One user talking with one character."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import Self

from backchat.agent.messages import commands
from backchat.agent.messages.memory import Entry
from backchat.agent.messages.persona import Persona
from backchat.agent.runtime.engines import Engines
from backchat.agent.runtime.generation import ReplyEngines
from backchat.agent.runtime.observer import Observer
from backchat.agent.runtime.runner import Runner
from backchat.agent.runtime.tools import Toolbox
from backchat.audio_io.devices import Loudspeaker, Microphone, SilentMicrophone
from backchat.audio_io.files import FileMicrophone
from backchat.audio_io.sound_card import CardMicrophone
from backchat.config.settings import Settings
from backchat.errors import BackchatError, InputError, Notify
from backchat.events import Event, ReplyAction
from backchat.pipeline.channel import Bound, Channel
from backchat.pipeline.chat import GenerationOptions
from backchat.pipeline.graph import Stage
from backchat.pipeline.output.duplex import DuplexOutput
from backchat.pipeline.output.playout import Playout
from backchat.pipeline.output.reports import NoticeRaised
from backchat.pipeline.voice.speech import Speech

PLAYER = "user"
CHARACTER = "agent"
UNREAD_EVENTS = Bound(10_000)
MAX_CHARACTERS_PER_TOKEN = 16

OpenDevices = Callable[[Notify], AbstractContextManager[tuple[Microphone | None, Loudspeaker]]]


def check_typing(settings: Settings) -> None:
    if settings.duplex.mode == "alone":
        raise InputError("Moshi alone has no LLM to read a typed line: speak to it, or use --preset chain")


class Conversation:
    """Iterate over it for its events. That ends when the input has ended and all of it is answered."""

    def __init__(
        self, runner: Runner, events: Channel[Event], settings: Settings, duplex: DuplexOutput | None
    ) -> None:
        self._runner = runner
        self._events = events
        self._settings = settings
        self._duplex = duplex
        self._longest_line = MAX_CHARACTERS_PER_TOKEN * settings.llm.context

    @property
    def level(self) -> float:
        """How loud the microphone is now, as an RMS between 0 and 1."""
        return max((listener.level for listener in self._runner.listeners.values()), default=0.0)

    @property
    def muted(self) -> bool:
        """While set, nothing is heard or recorded. With `turn.push_to_talk`, setting it ends the turn."""
        return any(listener.muted for listener in self._runner.listeners.values())

    @muted.setter
    def muted(self, muted: bool) -> None:
        for name, listener in self._runner.listeners.items():
            listener.muted = muted
            if muted and self._settings.turn.push_to_talk:
                self._runner.post(commands.EndTurn(name))

    def say(self, text: str) -> None:
        """Take a turn by typing. It interrupts a reply that is under way."""
        check_typing(self._settings)
        if not text.strip():
            raise InputError("the line is empty")
        if len(text) > self._longest_line:
            raise InputError(
                f"the line has {len(text)} characters; llm.context allows {self._longest_line} at most"
            )
        if self._runner.over.done():
            raise BackchatError("the conversation is over")
        self._runner.post(commands.RequestReply(CHARACTER, Entry("line", text.strip(), PLAYER), PLAYER))

    def expect(self, *names: str) -> None:
        """Add to the names that the recogniser is told to expect."""
        self._runner.post(commands.ExpectNames(names))

    def reset_duplex(self) -> None:
        """Make Moshi forget all that it has heard and said. The LLM's history stays."""
        if self._duplex is None:
            raise InputError("this conversation has no duplex model: duplex.mode is off")
        self._duplex.reset("requested")

    def finish(self) -> None:
        """End the conversation as soon as nobody is speaking and every turn is answered."""
        self._runner.post(commands.EndInput())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if event := await anext(self._events, None):
            return event
        self._runner.raise_failure()
        raise StopAsyncIteration


@asynccontextmanager
async def open_conversation(
    engines: Engines,
    open_devices: OpenDevices,
    text_stages: Sequence[Stage[str, str]] = (),
    speech_stages: Sequence[Stage[Speech, Speech]] = (),
    observer: Observer | None = None,
    tools: Toolbox | None = None,
) -> AsyncIterator[Conversation]:
    settings = engines.settings
    events: Channel[Event] = Channel(UNREAD_EVENTS)
    mouth = ReplyEngines.of(settings, engines.llm, engines.voices, text_stages, speech_stages)

    def emit(event: Event) -> None:
        events.push(event)
        if tools and isinstance(event, ReplyAction):
            runner.spawn(tools.run(CHARACTER, event, runner.post))

    runner = Runner(settings, engines.input_engines, mouth, emit, observer=observer)
    runner.over.add_done_callback(lambda _: events.close())
    async with AsyncExitStack() as scope:
        scope.push_async_callback(runner.observer.end)  # also if no device opens
        microphone, loudspeaker = scope.enter_context(
            open_devices(lambda text: runner.post(NoticeRaised(text)))
        )
        if observer:
            loudspeaker.tap = partial(observer.played, CHARACTER)
            if isinstance(microphone, CardMicrophone | FileMicrophone):
                microphone.tap = lambda audio: observer.captured(runner.listeners[PLAYER].as_heard(audio))
        duplex = None
        if engines.duplex:
            stream = scope.enter_context(closing(engines.duplex.stream()))
            live = isinstance(microphone, CardMicrophone)
            duplex = DuplexOutput(CHARACTER, stream, loudspeaker, settings, live_input=live)
            runner.clock = duplex.clock or runner.clock
            microphone = microphone or SilentMicrophone()  # Moshi steps on a microphone's clock
        scope.push_async_callback(runner.close)  # before the devices close

        output = duplex or Playout(loudspeaker, settings.audio.buffer)
        options = GenerationOptions(tools.actions if tools else ())
        persona = Persona(settings.agent.instructions, options=options, awaits_results=True)
        runner.add_character(commands.OpenCharacter(CHARACTER, persona), output)
        if microphone:
            turn = settings.turn
            opened = commands.OpenMicrophone(PLAYER, PLAYER, CHARACTER, turn.push_to_talk)
            runner.add_microphone(opened, microphone, duplex)
            # A file is one long press of the button.
            needs_press = turn.push_to_talk and not isinstance(microphone, FileMicrophone)
            runner.listeners[PLAYER].muted = turn.muted or needs_press
        await asyncio.sleep(0)  # the devices start now, at the timeline's zero
        yield Conversation(runner, events, settings, duplex)
    runner.raise_failure()
