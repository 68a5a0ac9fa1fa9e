"""One user talking with one character."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from typing import Self

from backchat.agent.messages import commands
from backchat.agent.messages.memory import Entry
from backchat.agent.messages.persona import Persona
from backchat.agent.runtime.engines import Engines
from backchat.agent.runtime.observer import Observer
from backchat.agent.runtime.session import Session, SessionEvent
from backchat.agent.runtime.tools import Toolbox
from backchat.audio_io.audio import Audio, silence
from backchat.audio_io.devices import Loudspeaker, Microphone, SilentMicrophone
from backchat.audio_io.files import FileMicrophone
from backchat.audio_io.sound_card import CardMicrophone
from backchat.audio_io.streams import StreamMicrophone
from backchat.config.settings import Settings
from backchat.errors import BackchatError, InputError, Notify
from backchat.events import Event
from backchat.pipeline.channel import Bound, Channel
from backchat.pipeline.graph import Stage
from backchat.pipeline.output.duplex import DuplexOutput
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
        self, session: Session, events: Channel[Event], duplex: DuplexOutput | None, has_microphone: bool
    ) -> None:
        self._session = session
        self._events = events
        self._settings = session.engines.settings
        self._duplex = duplex
        self._has_microphone = has_microphone
        self._longest_line = MAX_CHARACTERS_PER_TOKEN * self._settings.llm.context

    @property
    def level(self) -> float:
        """How loud the microphone is now, as an RMS between 0 and 1."""
        return self._session.level(PLAYER)

    @property
    def muted(self) -> bool:
        """While set, nothing is heard or recorded. With `turn.push_to_talk`, setting it ends the turn."""
        return self._session.is_muted(PLAYER)

    @muted.setter
    def muted(self, muted: bool) -> None:
        if self._has_microphone:
            self._session.set_muted(PLAYER, muted)
            if muted and self._settings.turn.push_to_talk:
                self._session.send(commands.EndTurn(PLAYER))

    def say(self, text: str) -> None:
        """Take a turn by typing. It interrupts a reply that is under way."""
        check_typing(self._settings)
        if not text.strip():
            raise InputError("the line is empty")
        if len(text) > self._longest_line:
            raise InputError(
                f"the line has {len(text)} characters; llm.context allows {self._longest_line} at most"
            )
        if self._session.over.done():
            raise BackchatError("the conversation is over")
        self._session.send(commands.RequestReply(CHARACTER, Entry("line", text.strip(), PLAYER), PLAYER))

    def expect(self, *names: str) -> None:
        """Add to the names that the recogniser is told to expect."""
        self._session.send(commands.ExpectNames(names))

    def reset_duplex(self) -> None:
        """Make Moshi forget all that it has heard and said. The LLM's history stays."""
        if self._duplex is None:
            raise InputError("this conversation has no duplex model: duplex.mode is off")
        self._duplex.reset("requested")

    def finish(self) -> None:
        """End the conversation as soon as nobody is speaking and every turn is answered."""
        self._session.send(commands.EndInput())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if event := await anext(self._events, None):
            return event
        self._session.raise_failure()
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
    events: Channel[Event] = Channel(UNREAD_EVENTS)

    def on_event(event: SessionEvent) -> None:
        if isinstance(event, Event):
            events.push(event)

    session = Session(
        engines,
        on_event,
        tools=tools,
        text_stages=text_stages,
        speech_stages=speech_stages,
        observer=observer,
    )
    session.over.add_done_callback(lambda _: events.close())
    async with AsyncExitStack() as scope:
        scope.push_async_callback(session.close)  # in case no device opens
        microphone, loudspeaker = scope.enter_context(open_devices(session.notify))
        scope.push_async_callback(session.close)  # before the devices close
        live = isinstance(microphone, CardMicrophone | StreamMicrophone)
        duplex = session.duplex_output(CHARACTER, loudspeaker, live=live)
        persona = Persona(engines.settings.agent.instructions, awaits_results=True)
        output = duplex or session.playout(CHARACTER, loudspeaker)
        session.open_character(commands.OpenCharacter(CHARACTER, persona), output)
        if duplex and not microphone:
            microphone = SilentMicrophone()  # Moshi steps on a microphone's clock
        if microphone:
            _open_microphone(session, microphone, duplex)
        await asyncio.sleep(0)  # the devices start now, at the session's time zero
        yield Conversation(session, events, duplex, has_microphone=microphone is not None)
    session.raise_failure()


def _open_microphone(session: Session, microphone: Microphone, duplex: DuplexOutput | None) -> None:
    def record(audio: Audio) -> None:
        muted = session.is_muted(PLAYER)
        session.observer.captured(Audio(silence(len(audio.samples)), audio.rate) if muted else audio)

    turn = session.engines.settings.turn
    if isinstance(microphone, CardMicrophone | FileMicrophone | StreamMicrophone):
        microphone.tap = record
    # A file is one long press of the push-to-talk button.
    session.set_muted(
        PLAYER, turn.muted or (turn.push_to_talk and not isinstance(microphone, FileMicrophone))
    )
    command = commands.OpenMicrophone(PLAYER, PLAYER, CHARACTER, turn.push_to_talk)
    session.open_microphone(command, microphone, duplex)
