"""One user talking with one character."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Self

from backchat.agent import inbox
from backchat.agent.reply import Character
from backchat.agent.runner import Runner
from backchat.assembly import Engines
from backchat.audio_io.devices import Loudspeaker, Microphone
from backchat.errors import BackchatError, InputError, Notify
from backchat.events import Event
from backchat.pipeline.channel import Bound, Channel
from backchat.pipeline.graph import Stage
from backchat.pipeline.playout import Playout
from backchat.pipeline.speech import Speech

PLAYER = "user"
CHARACTER = "agent"
UNREAD_EVENTS = Bound(10_000)
MOST_CHARACTERS_PER_TOKEN = 16

OpenDevices = Callable[[Notify], AbstractContextManager[tuple[Microphone | None, Loudspeaker]]]


class Conversation:
    """Iterate over it for its events. That ends when the input has ended and all of it is answered."""

    def __init__(self, runner: Runner, events: Channel[Event], longest_line: int) -> None:
        self._runner = runner
        self._events = events
        self._longest_line = longest_line

    @property
    def level(self) -> float:
        """How loud the microphone is now, as an RMS between 0 and 1."""
        return max((listener.level for listener in self._runner.listeners.values()), default=0.0)

    def say(self, text: str) -> None:
        """Take a turn by typing. It interrupts a reply that is under way."""
        if not text.strip():
            raise InputError("the line is empty")
        if len(text) > self._longest_line:
            raise InputError(
                f"the line has {len(text)} characters; llm.context allows {self._longest_line} at most"
            )
        if self._runner.over.done():
            raise BackchatError("the conversation is over")
        self._runner.post(inbox.LineTyped(PLAYER, CHARACTER, text.strip()))

    def expect(self, *names: str) -> None:
        """Add to the names that the recogniser is told to expect."""
        self._runner.post(inbox.NamesExpected(names))

    def finish(self) -> None:
        """End the conversation as soon as nobody is speaking and every turn is answered."""
        self._runner.post(inbox.InputEnded())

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
) -> AsyncIterator[Conversation]:
    settings = engines.settings
    events: Channel[Event] = Channel(UNREAD_EVENTS)
    runner = Runner(settings, engines.ears, events.push)
    runner.over.add_done_callback(lambda _: events.close())
    with open_devices(lambda message: runner.post(inbox.Trouble(message))) as (microphone, loudspeaker):
        try:
            runner.add_character(
                Character(
                    CHARACTER,
                    settings.agent.instructions,
                    engines.llm,
                    engines.voice,
                    Playout(loudspeaker, settings.audio.buffer),
                    settings.agent.first_clause_words,
                    text_stages,
                    speech_stages,
                )
            )
            if microphone:
                runner.add_microphone(PLAYER, CHARACTER, microphone)
            await asyncio.sleep(0)  # the devices start now, at the timeline's zero
            yield Conversation(runner, events, MOST_CHARACTERS_PER_TOKEN * settings.llm.context)
        finally:
            await runner.close()
    runner.raise_failure()
