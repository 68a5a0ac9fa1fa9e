"""Gives a game's socket a new session, or the one that it left behind."""

import asyncio
import hmac
from dataclasses import dataclass, field

from websockets.http11 import Request

from backchat.errors import ProtocolError
from backchat.server import wire
from backchat.server.client import Services
from backchat.server.connection import Endpoint, converse, next_message
from backchat.server.npc import requests
from backchat.server.npc.client import LARGEST_MESSAGE, NpcClient, error_message
from backchat.server.npc.sheets import CharacterFile
from backchat.server.transport import Socket


@dataclass
class _Held:
    """A session, with the socket that has it or the task that will end it."""

    socket: Socket
    released: asyncio.Event = field(default_factory=asyncio.Event)
    expiry: asyncio.Task[None] | None = None


class NpcEndpoint(Endpoint):
    protocol = "npc"

    def __init__(self, services: Services, file: CharacterFile, closing: asyncio.Event) -> None:
        self._services = services
        self._settings = services.engines.settings.server
        self._file = file
        self._closing = closing
        self._sessions: dict[NpcClient, _Held] = {}
        self._ending: set[asyncio.Task[None]] = set()
        services.metrics.suspended.set_function(lambda: len(self._suspended()))

    def error(self, refusal: ProtocolError) -> wire.Json:
        return error_message(refusal, {})

    async def serve(self, socket: Socket, request: Request) -> None:
        session, first = await self._session_for(socket)
        held = self._sessions[session] = _Held(socket)
        try:
            await converse(socket, session, self._closing, first)
        finally:
            keep = session.secret and not self._closing.is_set() and not session.runner.over.done()
            session.suspend()
            self._end_after(session, self._settings.grace if keep else 0)
            for oldest in self._suspended()[: -self._settings.max_connections]:
                self._end_after(oldest, 0)
            held.released.set()

    async def close(self) -> None:
        for session in self._suspended():
            self._end_after(session, 0)
        if self._ending:
            await asyncio.wait(self._ending)

    async def _session_for(self, socket: Socket) -> tuple[NpcClient, str | bytes | None]:
        while True:
            message, fields = await next_message(socket, self._closing), {}
            try:
                if isinstance(message, str) and len(message) <= LARGEST_MESSAGE:
                    fields = wire.read(message)
                if fields.get("type") != requests.SessionResume.type:
                    return NpcClient(self._services, self._file), message
                request = requests.parse(fields)
                if isinstance(request, requests.SessionResume):
                    return await self._resume(request), None
            except ProtocolError as refusal:
                self._services.metrics.errors.labels(refusal.code).inc()
                async with asyncio.timeout(self._settings.patience):
                    await socket.send(wire.fitted(error_message(refusal, fields)))

    async def _resume(self, request: requests.SessionResume) -> NpcClient:
        while session := next((s for s in self._sessions if _matches(s.secret, request.secret)), None):
            held = self._sessions[session]
            if held.expiry:
                held.expiry.cancel()
                session.resume(request)
                return session
            # A game that has lost its connection may know it before the server does.
            held.socket.abort()
            await held.released.wait()
        grace = self._settings.grace
        raise ProtocolError(
            "resume_failed", f"no session has that secret: one is kept for {grace:g} s (server.grace)"
        )

    def _suspended(self) -> list[NpcClient]:
        return [session for session, held in self._sessions.items() if held.expiry]

    def _end_after(self, session: NpcClient, seconds: float) -> None:
        async def end() -> None:
            await asyncio.sleep(seconds)
            self._sessions.pop(session, None)
            await session.close()

        held = self._sessions.pop(session)
        if held.expiry:
            held.expiry.cancel()
        held.expiry = asyncio.create_task(end())
        self._ending.add(held.expiry)
        held.expiry.add_done_callback(self._ending.discard)
        if seconds:
            self._sessions[session] = held


def _matches(secret: str | None, guess: str) -> bool:
    return secret is not None and hmac.compare_digest(secret.encode(), guess.encode())
