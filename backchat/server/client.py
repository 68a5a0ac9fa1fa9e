"""What both protocols' translators have in common: a conversation whose devices are a socket."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from backchat import events
from backchat.agent.messages import commands
from backchat.agent.messages.signals import Signal
from backchat.agent.runtime.engines import Engines
from backchat.agent.runtime.generation import ReplyEngines
from backchat.agent.runtime.observer import Observer
from backchat.agent.runtime.runner import Runner
from backchat.audio_io import pcm
from backchat.audio_io.audio import Audio
from backchat.errors import BackchatError, ProtocolError
from backchat.pipeline.output.reports import NoticeRaised
from backchat.pipeline.voice.speech import Viseme, Word
from backchat.server.duplex_output import DuplexSocketOutput
from backchat.server.metrics import Metrics
from backchat.server.microphone import Format, SocketMicrophone
from backchat.server.outbox import Outbox
from backchat.server.output import OutputChannel, SocketOutput

if TYPE_CHECKING:
    from backchat.server.store import Store


@dataclass(frozen=True)
class Services:
    """What all sessions share."""

    engines: Engines
    metrics: Metrics
    observer: Callable[[str], Observer] = lambda _: Observer()
    """Gives a session of that protocol its recorder."""
    store: "Store | None" = None


class Client(ABC):
    def __init__(self, protocol: str, services: Services) -> None:
        engines = self.engines = services.engines
        self.settings = engines.settings
        self.metrics = services.metrics
        self.outbox = Outbox()
        self.channel = OutputChannel(self, self.outbox, self.lead)
        mouth = ReplyEngines.of(self.settings, engines.llm, engines.voices)
        self.runner = Runner(
            self.settings,
            engines.input_engines,
            mouth,
            self._on_event,
            self.translate_signal,
            services.observer(protocol),
        )
        self.characters = self.runner.core.characters
        self._live: dict[str, DuplexSocketOutput] = {}
        self._live_replies: dict[int, DuplexSocketOutput] = {}

    @abstractmethod
    async def handle(self, message: str | bytes) -> None:
        """Act on one message of the client's, or tell it why not."""

    @abstractmethod
    def translate(self, event: events.Event) -> None: ...

    @abstractmethod
    def translate_signal(self, signal: Signal) -> None: ...

    @abstractmethod
    def lead(self) -> float: ...

    @abstractmethod
    def send_audio(self, reply: int, data: bytes) -> None: ...

    @abstractmethod
    def send_visemes(self, reply: int, visemes: Sequence[Viseme], words: Sequence[Word]) -> None: ...

    def open_character(self, opened: commands.OpenCharacter, *, may_be_live: bool = True) -> None:
        name = opened.character
        self.close_character(name)
        on_played = partial(self.runner.observer.played, name)
        live = self._open_live(name, on_played) if may_be_live else None
        output = live or SocketOutput(self.channel, self.settings.audio.buffer, on_played)
        self.runner.add_character(replace(opened, rewinds=live is not None), output)
        self.metrics.characters.inc()

    def close_character(self, name: str) -> None:
        if name in self.characters and not self.runner.over.done():
            self.runner.remove_character(name)
            self.metrics.characters.dec()
        if live := self._live.pop(name, None):
            live.close()

    def feed(self, microphone: SocketMicrophone, character: str, data: bytes) -> None:
        whole = microphone.feed(data)
        if live := self._live.get(character):
            samples = pcm.decode(whole, microphone.format.encoding)
            live.overhear(microphone.name, Audio(samples, microphone.format.rate))

    def format_of(self, reply: int) -> Format:
        source = self._live_replies.get(reply) or self.channel.tracks.get(reply) or self.channel
        return source.format

    def require_llm(self, what: str) -> None:
        if self.engines.llm is None:
            raise ProtocolError(
                "unsupported", f"Moshi alone has no LLM to read {what}: speak, or serve --preset chain"
            )

    def notify(self, message: str) -> None:
        self.runner.post(NoticeRaised(message))

    async def close(self) -> None:
        self.metrics.characters.dec(len(self.characters))
        await self.runner.close()
        for live in self._live.values():
            live.close()

    def _open_live(self, name: str, on_played: Callable[[Audio], None]) -> DuplexSocketOutput | None:
        if self.engines.duplex is None:
            return None
        try:
            stream = self.engines.duplex.stream()
        except BackchatError as error:
            if self.engines.llm is None:
                raise ProtocolError("limit", str(error)) from None
            self.notify(f"{name} speaks without Moshi. {error}")
            return None
        self._live[name] = DuplexSocketOutput(name, stream, self.channel, self.settings, on_played)
        return self._live[name]

    def _on_event(self, event: events.Event) -> None:
        self.metrics.count(event)
        match event:
            case events.ReplyStarted() if event.character in self._live:
                self._live_replies[event.reply] = self._live[event.character]
                self._live[event.character].begin_reply(event.reply)
            case events.ReplyPaused() | events.ReplyResumed() if event.reply in self._live_replies:
                self._live_replies[event.reply].set_paused(isinstance(event, events.ReplyPaused))
            case events.ReplyDone() if event.reply in self._live_replies:
                self._live_replies.pop(event.reply).end_reply(event.interrupted)
        self.translate(event)
        if isinstance(event, events.ReplyText) and event.reply in self._live_replies:
            self._live_replies[event.reply].send_words(event.text, event.at)
