"""The input audio buffer: the session's one microphone, and the events that tell of its turns."""

from collections.abc import Callable
from dataclasses import replace

from backchat.agent.messages import commands, signals
from backchat.agent.messages.memory import Entry
from backchat.errors import ProtocolError
from backchat.server.client import Client
from backchat.server.microphone import SocketMicrophone
from backchat.server.realtime.common import CHARACTER, USER, Send, new_id
from backchat.server.realtime.config import AudioInput, ServerVad
from backchat.server.realtime.items import Item, Items, item_of

# The largest append is 15 MiB, which is five and a half minutes of PCM.
MAX_AHEAD = 600
CATCH_UP = 20
PATIENCE = 2.0
SHORTEST_COMMIT = 0.1
PREFIX_SECONDS = 0.3
# Speech that goes on for this long is no murmur, whatever its words turn out to be.
LONGEST_MURMUR = 0.8


class InputBuffer:
    """Clients cut a reply at `speech_started`, so over a reply it is sent only for real words."""

    def __init__(
        self,
        session: Client,
        items: Items,
        send: Send,
        is_speaking: Callable[[], bool],
        on_interruption: Callable[[], None],
    ) -> None:
        self._session = session
        self._runner = session.runner
        self._items = items
        self._send = send
        self._is_speaking = is_speaking
        self._on_interruption = on_interruption
        self._microphone = SocketMicrophone(USER, session.runner.clock, MAX_AHEAD, CATCH_UP)
        self._config = AudioInput()
        self._item_id = new_id("item")
        self._held_start: float | None = None
        self._started = False
        self._commits = 0
        self._buffer_start = 0.0
        self._idle_since: float | None = None

    def open(self) -> None:
        self._runner.add_microphone(self._opened(), self._microphone)
        self.configure(self._config)

    @property
    def may_interrupt(self) -> bool:
        return self._microphone.is_streaming and self._interrupts

    def configure(self, config: AudioInput) -> None:
        self._config = config
        self._microphone.format = config.format.format
        self._microphone.patience = PATIENCE if config.turn_detection else None
        self._microphone.mark(self._opened())

    def append(self, data: bytes) -> None:
        self._session.feed(self._microphone, CHARACTER, data)
        turn = self._runner.core.players[USER].tracker.turn
        if self._held_start is not None and turn and turn.end - turn.start >= LONGEST_MURMUR:
            self._announce_start()
            self._runner.post(commands.Stop(CHARACTER))
        detection = self._config.turn_detection
        if isinstance(detection, ServerVad) and detection.idle_timeout_ms and self._idle_since is not None:
            self._prompt_if_idle(self._idle_since, detection.idle_timeout_ms / 1000)

    async def commit(self) -> None:
        microphone = self._microphone
        if (seconds := microphone.seconds - self._buffer_start) < SHORTEST_COMMIT - 1e-6:
            raise ProtocolError(
                "input_audio_buffer_commit_empty",
                f"the buffer holds {max(0, seconds) * 1000:.0f} ms of audio, and a commit needs 100 ms",
            )
        commits = self._commits
        microphone.mark(replace(self._opened(), answered=False))
        microphone.mark(commands.EndTurn(USER))
        microphone.mark(self._opened())
        await microphone.heard_out()
        if self._commits == commits:
            self._commit_silence()
        self._buffer_start = microphone.seconds

    async def clear(self) -> None:
        self._microphone.mark(commands.AbandonTurn(USER))
        await self._microphone.heard_out()
        self._buffer_start = self._microphone.seconds
        self._send("input_audio_buffer.cleared")

    def expect_speech(self, after: float | None) -> None:
        """Start the idle timeout `after` seconds from now, or stop it."""
        self._idle_since = None if after is None else self._microphone.seconds + after

    def learn(self, signal: signals.SpeechStarted | signals.SpeechConfirmed | signals.TurnClosed) -> None:
        match signal:
            case signals.SpeechStarted() if self._config.turn_detection:
                self._held_start = signal.start
                if not (self._is_speaking() and self._interrupts):
                    self._announce_start()
            case signals.SpeechConfirmed():
                self._announce_start()
            case signals.TurnClosed():
                self._close(signal)

    def fail(self, message: str) -> None:
        error = {"type": "transcription_error", "code": "recognition_failed", "message": message}
        kind = "conversation.item.input_audio_transcription.failed"
        self._send(kind, item_id=self._item_id, content_index=0, error=error)

    def _opened(self) -> commands.OpenMicrophone:
        detection, own = self._config.turn_detection, self._session.settings.turn
        if detection is None:
            return commands.OpenMicrophone(USER, USER, CHARACTER, True, False, {"interruptions": False})
        turn = detection.turn(own) | {"interruptions": detection.interrupt_response and own.interruptions}
        return commands.OpenMicrophone(USER, USER, CHARACTER, answered=detection.create_response, turn=turn)

    @property
    def _interrupts(self) -> bool:
        return bool(self._opened().turn["interruptions"])

    def _announce_start(self) -> None:
        if self._interrupts:
            self._on_interruption()
        start, self._held_start = self._held_start, None
        if start is not None:
            detection = self._config.turn_detection
            prefix = (
                detection.prefix_padding_ms / 1000 if isinstance(detection, ServerVad) else PREFIX_SECONDS
            )
            self._started = True
            at = self._milliseconds(start - prefix)
            self._send("input_audio_buffer.speech_started", item_id=self._item_id, audio_start_ms=at)

    def _close(self, closed: signals.TurnClosed) -> None:
        if self._started:
            at = self._milliseconds(closed.now)
            self._send("input_audio_buffer.speech_stopped", item_id=self._item_id, audio_end_ms=at)
        if closed.entry:
            self._commit(Entry("line", closed.text, id=closed.entry), closed.now - self._buffer_start)
            self._buffer_start, self._idle_since = closed.now, None
        elif self._started:
            self._item_id = new_id("item")
        self._held_start, self._started = None, False

    def _prompt_if_idle(self, since: float, timeout: float) -> None:
        # Audio that has yet to be listened to may hold speech.
        tracker = self._runner.core.players[USER].tracker
        now = tracker.now
        if now - since >= timeout and tracker.turn is None:
            span = {"audio_start_ms": self._milliseconds(since), "audio_end_ms": self._milliseconds(now)}
            self._send("input_audio_buffer.timeout_triggered", item_id=self._item_id, **span)
            self._commit_silence()
            self._buffer_start, self._idle_since = now, None
            if self._opened().answered:
                self._runner.post(commands.RequestReply(CHARACTER))

    def _commit_silence(self) -> None:
        entry = Entry("line", id=new_id("entry"))
        self._runner.post(commands.AddEntry(CHARACTER, entry))
        self._commit(entry, self._microphone.seconds - self._buffer_start)

    def _commit(self, entry: Entry, seconds: float) -> None:
        item_id, self._item_id = self._item_id, new_id("item")
        self._commits += 1
        self._send("input_audio_buffer.committed", item_id=item_id, previous_item_id=self._items.last_id)
        content = [{"type": "input_audio", "transcript": entry.text}]
        item = Item(item_of(item_id, "message", role="user", content=content), entry)
        self._items.append(item)
        self._items.finish(item)
        if self._config.transcription:
            kind, place = (
                "conversation.item.input_audio_transcription",
                {"item_id": item_id, "content_index": 0},
            )
            usage = {"type": "duration", "seconds": round(max(0, seconds), 3)}
            self._send(f"{kind}.delta", **place, delta=entry.text)
            self._send(f"{kind}.completed", **place, transcript=entry.text, usage=usage)

    def _milliseconds(self, seconds: float) -> int:
        return max(0, round((seconds - self._microphone.padding) * 1000))
