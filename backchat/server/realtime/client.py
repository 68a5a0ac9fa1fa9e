"""One Realtime client's conversation with one character."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from backchat import events
from backchat.agent.messages import commands, signals
from backchat.agent.messages.memory import Memory
from backchat.audio_io import pcm
from backchat.audio_io.audio import LISTENING_RATE, Audio
from backchat.errors import ProtocolError, describe, suggest
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.watchdog import Watchdog
from backchat.pipeline.voice.speech import Viseme, Word
from backchat.server import wire
from backchat.server.client import Client, Services
from backchat.server.realtime.common import CHARACTER, LenientModel, new_id, validated
from backchat.server.realtime.config import Config, Label
from backchat.server.realtime.input_buffer import InputBuffer
from backchat.server.realtime.items import MAX_ITEMS, Item, Items, decode_audio, read_item
from backchat.server.realtime.response import Response
from backchat.server.realtime.sender import Sender

# The protocol has no pause, so this is also how long a reply sounds on after it has been paused.
LEAD_SECONDS = 0.1
MAX_ASIDES = 8
LARGEST_WITHOUT_AUDIO = 2**20
_PER_RESPONSE = ("instructions", "output_modalities", "audio", "tools", "tool_choice", "max_output_tokens")


class _Order(LenientModel):
    conversation: Literal["auto", "none"] | None = None
    input: Annotated[list[dict[str, Any]], Field(max_length=MAX_ITEMS)] | None = None
    metadata: Annotated[dict[Label, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = (
        None
    )


class _Cut(LenientModel):
    item_id: Label
    audio_end_ms: Annotated[float, Field(ge=-1e9, le=1e9)]


class RealtimeClient(Client):
    def __init__(self, services: Services, model: str | None) -> None:
        super().__init__("realtime", services)
        self.channel.can_pause = False
        self._send = Sender(self.outbox)
        self._id = new_id("sess")
        self._config = Config(
            instructions=self.settings.agent.instructions, model=(model or "gpt-realtime")[:256]
        )
        self._items = Items(self.runner, self._send)
        self._responses: list[Response] = []
        self._buffer = InputBuffer(self, self._items, self._send, self._is_speaking, self._stop_stand_ins)
        self._handlers: dict[str, Callable[[wire.Json], Awaitable[None] | None]] = {
            "session.update": self._update,
            "input_audio_buffer.append": lambda event: self._buffer.append(decode_audio(event.get("audio"))),
            "input_audio_buffer.commit": lambda _: self._buffer.commit(),
            "input_audio_buffer.clear": lambda _: self._buffer.clear(),
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": lambda event: self._items.retrieve(event.get("item_id")),
            "conversation.item.delete": lambda event: self._items.delete(event.get("item_id")),
            "conversation.item.truncate": self._truncate,
            "response.create": self._create_response,
            "response.cancel": self._cancel,
        }

    def start(self) -> None:
        self.open_character(commands.OpenCharacter(CHARACTER, self._config.persona(self.engines.voices)))
        self._buffer.open()
        self._describe("session.created")

    async def handle(self, message: str | bytes) -> None:
        event: wire.Json = {}
        try:
            if len(message) > LARGEST_WITHOUT_AUDIO and sum(map(_text(message).count, "{[,")) > 10_000:
                raise ProtocolError(
                    "limit", f"only audio may make an event larger than {LARGEST_WITHOUT_AUDIO} bytes"
                )
            event = wire.read(message)
            kind = str(event.get("type"))[:80]
            if kind not in self._handlers:
                raise ProtocolError(
                    "invalid_event", f"{kind!r} is no event here.{suggest(kind, self._handlers)}"
                )
            if work := self._handlers[kind](event):
                await work
        except ProtocolError as refusal:
            self.metrics.errors.labels(refusal.code).inc()
            self._send.refuse(refusal, event.get("event_id"))

    def lead(self) -> float:
        """Only a reply that may have to pause for a murmur is paced. Any other goes out as it is made."""
        return LEAD_SECONDS if self._buffer.may_interrupt else math.inf

    def translate_signal(self, signal: signals.Signal) -> None:
        if isinstance(signal, signals.ReplyCommitted):
            response = self._response_for(signal.reply, signal.id)
            if track := self.channel.tracks.get(signal.reply):
                track.reformat(response.config.audio.output.format.format)
            response.begin(signal.reply, signal.entry)
            self._set_line_format()
            if response.joins:
                self._buffer.expect_speech(after=None)
        else:
            self._buffer.learn(signal)

    def translate(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            logging.getLogger("backchat").warning(event.message)
        elif isinstance(event, events.Error) and event.code == "recognition_failed":
            self._buffer.fail(event.message)
        elif isinstance(event, events.Error) and event.reply is None:
            self._send.refuse(ProtocolError(event.code, event.message))
            for refused in [response for response in self._responses if response.id == event.id]:
                self._retire(refused, played=False)
        elif (reply := getattr(event, "reply", None)) is not None:
            response = self._response_for(reply, event.id)
            if isinstance(event, events.ReplyStarted) and response.reply is None:
                # Moshi began it by itself, and can only speak.
                response.config = response.config.model_copy(update={"output_modalities": ["audio"]})
                response.begin(reply, "")
            response.learn(event)
            if isinstance(event, events.ReplyDone):
                self._retire(response, played=not event.interrupted)

    def send_audio(self, reply: int, data: bytes) -> None:
        self._response_for(reply, None).add_audio(data, self.runner.clock())

    def send_visemes(self, reply: int, visemes: Sequence[Viseme], words: Sequence[Word]) -> None:
        """Some clients take an event of an unknown type for an error."""

    def _describe(self, kind: str) -> None:
        self._send(kind, session={"id": self._id, "object": "realtime.session"} | self._config.shown())

    def _update(self, event: wire.Json) -> None:
        self._config = self._config.updated(_object(event, "session"), "session")
        self._set_line_format()
        self._buffer.configure(self._config.audio.input)
        self.runner.post(commands.UpdateCharacter(CHARACTER, self._config.persona(self.engines.voices)))
        self._describe("session.updated")

    async def _create_item(self, event: wire.Json) -> None:
        self.require_llm("an item")
        self._items.create(
            await read_item(event.get("item"), self._transcribe), event.get("previous_item_id")
        )

    def _truncate(self, event: wire.Json) -> None:
        cut = validated(_Cut, event, "conversation.item.truncate")
        self._items.truncate(cut.item_id, round(cut.audio_end_ms))

    async def _create_response(self, event: wire.Json) -> None:
        self.require_llm("a request for a response")
        given = {} if event.get("response") is None else _object(event, "response")
        order = validated(_Order, given, "response")
        changes = {name: given[name] for name in _PER_RESPONSE if given.get(name) is not None}
        config = self._config.updated(changes, "response")
        chosen = None if order.input is None else [await self._input_item(value) for value in order.input]
        joins = order.conversation != "none"
        if joins and any(
            other.joins and not (chosen is None and self._is_playing_out(other)) for other in self._responses
        ):
            raise ProtocolError(
                "conversation_already_has_active_response",
                "the conversation already has an active response: wait for its response.done",
            )
        persona = config.persona(self.engines.voices)
        character = CHARACTER
        if chosen is not None or not joins:
            if sum(other.character != CHARACTER for other in self._responses) >= MAX_ASIDES:
                raise ProtocolError(
                    "limit", f"{MAX_ASIDES} responses may run outside the conversation at once"
                )
            history = self.characters[CHARACTER].history.entries
            memory = Memory(entries=tuple(history) if chosen is None else self._items.entries_of(chosen))
            character = new_id("aside")
            self.open_character(commands.OpenCharacter(character, persona, memory), may_be_live=False)
        response = Response(config, self._send, self._items if joins else None, order.metadata, character)
        self._responses.append(response)
        self.runner.post(commands.RequestReply(character, persona=persona, id=response.id))

    def _cancel(self, event: wire.Json) -> None:
        wanted = event.get("response_id")
        running = [other for other in self._responses if other.id == wanted or (not wanted and other.joins)]
        if not running:
            raise ProtocolError("response_cancel_not_active", "Cancellation failed: no active response found")
        for response in self._responses:
            if response.character == running[0].character:
                response.cancelled_by = "client_cancelled"
        self.runner.post(commands.Stop(running[0].character))

    async def _input_item(self, value: wire.Json) -> Item:
        if value.get("type") == "item_reference":
            return self._items.find(value.get("id"), "reference")
        return await read_item(value, self._transcribe)

    async def _transcribe(self, data: bytes) -> str:
        form, longest = self._config.audio.input.format.format, self.settings.turn.max_length
        if len(data) > longest * form.bytes_per_second:
            raise ProtocolError("limit", f"an item's audio may last {longest:g} s (turn.max_length)")
        if self.engines.input_engines is None:
            return ""
        try:
            samples = Audio(pcm.decode(data, form.encoding), form.rate).resampled(LISTENING_RATE).samples
            async with Watchdog("the recogniser", self.settings.runtime.timeout):
                hints = self.settings.asr.hints
                return await self.engines.input_engines.recogniser.transcribe(samples, hints, Deadline.now())
        except Exception as error:
            raise ProtocolError("invalid_value", f"item: audio: {describe(error)}") from None

    def _response_for(self, reply: int, asked_as: events.RequestId) -> Response:
        for response in self._responses:
            if response.reply == reply or response.id == asked_as:
                break
        else:
            response = Response(self._config, self._send, self._items)
            self._responses.append(response)
        return response

    def _is_playing_out(self, response: Response) -> bool:
        """It would be over at OpenAI, so the character's next one may wait behind it."""
        reply = self.runner.core.state.replies.get(response.reply or 0)
        return response.character == CHARACTER and reply is not None and reply.ended is not None

    def _is_speaking(self) -> bool:
        return any(other.character == CHARACTER and other.config.spoken for other in self._responses)

    def _stop_stand_ins(self) -> None:
        """The core lets speech interrupt only the character that is spoken to."""
        for response in list(self._responses):
            if response.joins and response.character != CHARACTER:
                self.runner.post(commands.Stop(response.character))

    def _set_line_format(self) -> None:
        """A duplex model's audio has no track, and takes the line's format."""
        configs = (r.config for r in self._responses if r.character == CHARACTER and r.reply is not None)
        self.channel.format = next(configs, self._config).audio.output.format.format

    def _retire(self, response: Response, played: bool) -> None:
        self._responses.remove(response)
        self._set_line_format()
        if response.joins:
            self._buffer.expect_speech(max(0, response.sounds_until - self.runner.clock()) if played else 0)
        if response.character != CHARACTER:
            asyncio.get_running_loop().call_soon(self.close_character, response.character)


def _object(event: wire.Json, field: str) -> wire.Json:
    if not isinstance(value := event.get(field), dict):
        raise ProtocolError("invalid_value", f"{event['type']}: {field} should be an object")
    return value


def _text(message: str | bytes) -> str:
    return message if isinstance(message, str) else message.decode(errors="replace")
