"""The call that each framework holds. It runs in their environments, so it needs only the standard library.

A framework's program is started with the server's socket and a folder of 24 kHz PCM, and prints the log.
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

URL, FOLDER = sys.argv[1], Path(sys.argv[2])
RATE = 24_000
HOP_BYTES = RATE // 50 * 2
INSTRUCTIONS = "You are a friendly voice assistant."
FORECAST = "It is snowing."


class Scene:
    def __init__(self):
        self.log = []
        self._seen = 0
        self._unsaid = bytearray()
        sys.addaudithook(self._keep_to_the_server)

    def note(self, kind, value=None):
        """The kinds are user, audio, reply, tool, interrupted, cut and error."""
        if kind != "audio" or self.log[-1:] != [[kind, value]]:
            self.log.append([kind, value])

    async def play(self, send_audio, choose_tool):
        """`choose_tool` sets `tool_choice`, since a tiny model cannot be trusted to choose."""
        microphone = asyncio.create_task(self._stream(send_audio))
        try:
            await self._say("question", until="reply")
            await choose_tool("required")
            await self._say("weather", until="tool")
            await self.until("audio")
            await self.until("reply")
            await self._say("story", until="audio")
            await self._say("objection", until="interrupted")
            await self.until("audio")
            await self.until("reply")
        finally:
            microphone.cancel()
            print(json.dumps(self.log))

    async def until(self, kind):
        """Wait for one that follows the last thing waited for."""
        async with asyncio.timeout(90):
            while kind not in (kinds := [kind for kind, _ in self.log[self._seen :]]):
                await asyncio.sleep(0.01)
        self._seen += kinds.index(kind) + 1

    async def _say(self, clip, until):
        self.note("saying", clip)
        self._seen = len(self.log)
        self._unsaid += (FOLDER / clip).read_bytes()
        await self.until(until)

    async def _stream(self, send_audio):
        due = time.monotonic()
        while True:
            hop = bytes(self._unsaid[:HOP_BYTES]).ljust(HOP_BYTES, b"\0")
            del self._unsaid[:HOP_BYTES]
            await send_audio(hop)
            due += 0.02
            await asyncio.sleep(due - time.monotonic())

    def _keep_to_the_server(self, event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            address, server = arguments[1] if event == "socket.connect" else arguments, urlsplit(URL)
            if tuple(address[:2]) != (server.hostname, server.port):
                self.note("error", f"it tried to reach {address[:2]}")
                raise PermissionError(address)
