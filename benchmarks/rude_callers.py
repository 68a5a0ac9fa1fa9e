"""Misbehaving clients, one connection each: they interrupt, disconnect, stop reading or send garbage."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager, suppress

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from backchat.audio_io import pcm
from benchmarks.server import TALE, sheet
from tests.support.serving import game

RUBBISH = ["{", "[]", '{"type": "player.say"}', '{"type": "session.update", "session": 1}', "[" * 50_000]


@asynccontextmanager
async def _unread(url):
    """Open a socket that is never read, and that ends without a close handshake."""
    socket = await connect(url, proxy=None, ping_interval=None, max_size=None)
    try:
        with suppress(ConnectionClosed):
            yield socket
    finally:
        socket.transport.abort()


async def _send(socket, kind, **fields):
    await socket.send(json.dumps({"type": kind, **fields}))


async def interrupts(url, speech, rng):
    async with game(url) as g:
        await g.open(instructions=sheet(rng.randrange(1000)), world=f"world {rng.randrange(3)}")
        await g.send("player.listen", npc="smith", stream=0, sample_rate=16000)
        await g.ask("player.say", "reply.started", npc="smith", text=TALE)
        await g.speak(0, speech, quiet=rng.uniform(0, 2))


async def vanishes_from_a_game(url, speech, rng):
    async with _unread(f"{url}/v1/npc") as socket:
        await _send(socket, "session.open", resumable=rng.random() < 0.5)
        await _send(socket, "npc.open", npc="smith", instructions=sheet(rng.randrange(1000)))
        await _send(socket, "player.say", npc="smith", text=TALE)
        await asyncio.sleep(rng.uniform(0, 2))


async def vanishes_from_realtime(url, speech, rng):
    audio = base64.b64encode(pcm.encode(speech, "pcm16")).decode()
    form = {"input": {"format": {"type": "audio/pcm", "rate": 16_000}}}
    async with _unread(f"{url}/v1/realtime") as socket:
        await _send(socket, "session.update", session={"type": "realtime", "audio": form})
        await _send(socket, "input_audio_buffer.append", audio=audio)
        await asyncio.sleep(rng.uniform(0, 2))


async def stops_reading(url, speech, rng):
    async with _unread(f"{url}/v1/npc") as socket:
        socket.transport.pause_reading()
        await _send(
            socket,
            "npc.open",
            npc="smith",
            instructions=sheet(0),
            lexicon={f"w{n}": "x" * 60 for n in range(99)},
        )
        await _send(socket, "npc.speak", npc="smith", text=TALE)
        for _ in range(rng.choice([0, 2000])):
            await _send(socket, "memory.get", npc="smith")
        await asyncio.sleep(rng.uniform(5, 20))


async def sends_rubbish(url, speech, rng):
    async with _unread(f"{url}/v1/{rng.choice(['npc', 'realtime'])}") as socket:
        for _ in range(300):
            await socket.send(rng.choice([*RUBBISH, rng.randbytes(rng.randrange(5000))]))
            await asyncio.sleep(0.005)


ALL = [interrupts, vanishes_from_a_game, vanishes_from_realtime, stops_reading, sends_rubbish]
