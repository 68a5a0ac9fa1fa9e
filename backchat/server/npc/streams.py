"""A game's microphones, each known by the number that begins its binary frames."""

import itertools
import struct
from dataclasses import dataclass

from backchat.agent.messages import commands
from backchat.audio_io.pcm import SAMPLE_BYTES
from backchat.errors import ProtocolError
from backchat.server.client import Client
from backchat.server.microphone import Format, SocketMicrophone
from backchat.server.npc.requests import PlayerListen

HEADER = struct.Struct("<I")
MAX_STREAMS = 32
MAX_AHEAD = 60
CATCH_UP = 4
# A game that sends nothing while its player is silent still gets an answer. A held button is worth more.
PATIENCE = 2.0
PUSH_TO_TALK_PATIENCE = 10.0


@dataclass
class _Stream:
    microphone: SocketMicrophone
    npc: str


class Streams:
    def __init__(self, session: Client) -> None:
        self._session = session
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count(1)

    def listen(self, request: PlayerListen) -> None:
        runner, stream = self._session.runner, self._streams.get(request.stream)
        if stream is None and len(self._streams) >= MAX_STREAMS:
            raise ProtocolError(
                "limit", f"a socket has {MAX_STREAMS} microphones at most: send player.leave for one"
            )
        name = stream.microphone.name if stream else str(next(self._numbers))
        opened = commands.OpenMicrophone(
            name, request.player, request.npc, request.push_to_talk, id=request.id
        )
        if stream:
            stream.npc = request.npc
            stream.microphone.mark(opened)
        else:
            microphone = SocketMicrophone(name, runner.clock, MAX_AHEAD, CATCH_UP)
            stream = self._streams[request.stream] = _Stream(microphone, request.npc)
            runner.add_microphone(opened, microphone)
        stream.microphone.format = Format(request.sample_rate, request.encoding)
        stream.microphone.patience = PUSH_TO_TALK_PATIENCE if request.push_to_talk else PATIENCE

    def feed(self, frame: bytes) -> None:
        if len(frame) < HEADER.size:
            raise ProtocolError("bad_message", "a binary frame begins with its stream, a little-endian u32")
        stream, data = self._find(*HEADER.unpack_from(frame)), frame[HEADER.size :]
        if len(data) % SAMPLE_BYTES[stream.microphone.format.encoding]:
            raise ProtocolError(
                "bad_message", "PCM16 takes two bytes a sample, but this frame has an odd number"
            )
        self._session.feed(stream.microphone, stream.npc, data)

    def done(self, number: int) -> None:
        microphone = self._find(number).microphone
        microphone.mark(commands.EndTurn(microphone.name))

    def leave(self, number: int) -> None:
        self._session.runner.remove_microphone(self._find(number).microphone.name)
        del self._streams[number]

    def abandon_turns(self) -> None:
        for stream in self._streams.values():
            stream.microphone.mark(commands.AbandonTurn(stream.microphone.name))

    def _find(self, number: int) -> _Stream:
        if number not in self._streams:
            raise ProtocolError("unknown_stream", f"there is no stream {number}: send player.listen first")
        return self._streams[number]
