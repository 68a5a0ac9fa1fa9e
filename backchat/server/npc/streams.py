"""A game's microphones, each known by the number that begins its binary frames."""

import itertools
import struct
from dataclasses import dataclass

from backchat.agent.messages import commands
from backchat.agent.messages.ordering import Ordering
from backchat.audio_io.pcm import SAMPLE_BYTES
from backchat.errors import ProtocolError
from backchat.server.client import Client
from backchat.server.microphone import Format, SocketMicrophone
from backchat.server.npc.requests import PlayerListen

HEADER = struct.Struct("<I")
MAX_STREAMS = 32
MAX_BURST_SECONDS = 60
MAX_SPEED = 4
# A turn ends after this long without audio, since a game may send none during silence.
STALL_SECONDS = 2.0
PUSH_TO_TALK_STALL_SECONDS = 10.0


@dataclass
class _Stream:
    microphone: SocketMicrophone
    npc: str


class Streams:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._session = client.session
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count(1)

    def listen(self, request: PlayerListen) -> None:
        stream = self._streams.get(request.stream)
        if stream is None and len(self._streams) >= MAX_STREAMS:
            raise ProtocolError(
                "limit", f"a socket has {MAX_STREAMS} microphones at most: send player.leave for one"
            )
        name = stream.microphone.name if stream else str(next(self._numbers))
        command = commands.OpenMicrophone(
            name, request.player, request.npc, request.push_to_talk, id=request.id
        )
        if stream:
            stream.npc = request.npc
            self._session.send(command)
        else:
            microphone = SocketMicrophone(name, self._session.clock, MAX_BURST_SECONDS, MAX_SPEED)
            stream = self._streams[request.stream] = _Stream(microphone, request.npc)
            self._session.open_microphone(command, microphone)
        stream.microphone.format = Format(request.sample_rate, request.encoding)
        stream.microphone.stall_timeout = (
            PUSH_TO_TALK_STALL_SECONDS if request.push_to_talk else STALL_SECONDS
        )

    def feed(self, frame: bytes) -> None:
        if len(frame) < HEADER.size:
            raise ProtocolError("bad_message", "a binary frame begins with its stream, a little-endian u32")
        stream, data = self._find(*HEADER.unpack_from(frame)), frame[HEADER.size :]
        if len(data) % SAMPLE_BYTES[stream.microphone.format.encoding]:
            raise ProtocolError(
                "bad_message", "PCM16 takes two bytes a sample, but this frame has an odd number"
            )
        self._client.feed(stream.microphone, stream.npc, data)

    def done(self, number: int) -> None:
        self._session.send(commands.EndTurn(self._find(number).microphone.name))

    def leave(self, number: int) -> None:
        self._session.send(commands.CloseMicrophone(self._find(number).microphone.name))
        del self._streams[number]

    def abandon_turns(self) -> None:
        """Discard the turns that are still being spoken, after any that the audio had ended."""
        for stream in self._streams.values():
            self._session.schedule(lambda: None, Ordering([stream.npc], awaits_turns=True))
            self._session.send(commands.AbandonTurn(stream.microphone.name))

    def _find(self, number: int) -> _Stream:
        if number not in self._streams:
            raise ProtocolError("unknown_stream", f"there is no stream {number}: send player.listen first")
        return self._streams[number]
