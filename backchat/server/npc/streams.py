"""A game's microphones, each known by the number that begins its binary frames."""

import itertools
import struct
from dataclasses import dataclass

from backchat.agent import inbox
from backchat.audio_io.pcm import SAMPLE_BYTES
from backchat.errors import Refusal
from backchat.server.microphone import Format, SocketMicrophone
from backchat.server.npc.requests import PlayerListen
from backchat.server.session import Session

HEADER = struct.Struct("<I")
MOST_STREAMS = 32
MOST_AHEAD = 60
CATCH_UP = 4
# A game that sends nothing while its player is silent still gets an answer. A held button is worth more.
PATIENCE = 2.0
PUSH_TO_TALK_PATIENCE = 10.0


@dataclass
class _Stream:
    microphone: SocketMicrophone
    npc: str


class Streams:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count(1)

    def listen(self, request: PlayerListen) -> None:
        runner, stream = self._session.runner, self._streams.get(request.stream)
        if stream is None and len(self._streams) >= MOST_STREAMS:
            raise Refusal(
                "limit", f"a socket has {MOST_STREAMS} microphones at most: send player.leave for one"
            )
        name = stream.microphone.name if stream else str(next(self._numbers))
        opened = inbox.MicrophoneOpened(
            name, request.player, request.npc, request.push_to_talk, id=request.id
        )
        if stream:
            stream.npc = request.npc
            stream.microphone.mark(opened)
        else:
            microphone = SocketMicrophone(name, runner.clock, MOST_AHEAD, CATCH_UP)
            stream = self._streams[request.stream] = _Stream(microphone, request.npc)
            runner.add_microphone(opened, microphone)
        stream.microphone.format = Format(request.sample_rate, request.encoding)
        stream.microphone.patience = PUSH_TO_TALK_PATIENCE if request.push_to_talk else PATIENCE

    def feed(self, frame: bytes) -> None:
        if len(frame) < HEADER.size:
            raise Refusal("bad_message", "a binary frame begins with its stream, a little-endian u32")
        stream, data = self._find(*HEADER.unpack_from(frame)), frame[HEADER.size :]
        if len(data) % SAMPLE_BYTES[stream.microphone.format.encoding]:
            raise Refusal("bad_message", "PCM16 takes two bytes a sample, but this frame has an odd number")
        self._session.feed(stream.microphone, stream.npc, data)

    def done(self, number: int) -> None:
        microphone = self._find(number).microphone
        microphone.mark(inbox.TurnEnded(microphone.name))

    def leave(self, number: int) -> None:
        self._session.runner.remove_microphone(self._find(number).microphone.name)
        del self._streams[number]

    def abandon_turns(self) -> None:
        for stream in self._streams.values():
            stream.microphone.mark(inbox.TurnAbandoned(stream.microphone.name))

    def _find(self, number: int) -> _Stream:
        if number not in self._streams:
            raise Refusal("unknown_stream", f"there is no stream {number}: send player.listen first")
        return self._streams[number]
