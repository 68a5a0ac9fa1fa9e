"""The routes, admission and draining, whichever server listens for them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import prometheus_client
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request

from backchat.config.settings import Settings
from backchat.errors import ProtocolError
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.server import access, wire
from backchat.server.client import Services
from backchat.server.connection import FAREWELL_SECONDS, Endpoint
from backchat.server.metrics import Metrics
from backchat.server.npc.endpoint import NpcEndpoint
from backchat.server.npc.sheets import CharacterFile
from backchat.server.realtime.endpoint import RealtimeEndpoint
from backchat.server.transport import Socket

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}


@dataclass(frozen=True)
class Document:
    text: str
    status: HTTPStatus = HTTPStatus.OK
    media_type: str = "text/plain"

    @property
    def headers(self) -> Mapping[str, str]:
        return {
            "Content-Type": f"{self.media_type}; charset=utf-8",
            "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
            "Cache-Control": "no-cache",
        }


class Server:
    """It answers `/healthz` from the start, and takes callers once it has been given the models."""

    def __init__(self, settings: Settings) -> None:
        self.metrics = Metrics()
        self.settings = settings.server
        self._longest_call = settings.runtime.timeout * 2
        self._endpoints: dict[str, Endpoint] = {}
        self._callers: set[Socket] = set()
        self._caller_left = asyncio.Event()
        self._closing = asyncio.Event()
        self._page = {
            "/" if path.name == "index.html" else f"/{path.name}": Document(
                path.read_text("utf-8"), media_type=_TYPES[path.suffix]
            )
            for path in Path(__file__).with_name("page").iterdir()
            if path.suffix in _TYPES
        }

    @property
    def state(self) -> str:
        """Nothing can break off a native call, so only a restart helps a server that is `stuck`."""
        if self._closing.is_set():
            return "draining"
        if not self._endpoints:
            return "loading"
        return "stuck" if ComputeScheduler.longest_call() > self._longest_call else "ok"

    @asynccontextmanager
    async def serving(self, services: Services, characters: CharacterFile) -> AsyncIterator[None]:
        """Leaving the block ends every conversation at once. `drain` first, to let replies end."""
        self._endpoints = {
            "/v1/npc": NpcEndpoint(services, characters, self._closing),
            "/v1/realtime": RealtimeEndpoint(services, self._closing),
        }
        try:
            yield
        finally:
            self._closing.set()
            await self._callers_gone(within=0.2)
            for socket in self._callers:
                socket.abort()
            await self._callers_gone(within=FAREWELL_SECONDS)
            for endpoint in self._endpoints.values():
                await endpoint.close()

    async def drain(self) -> None:
        self._closing.set()
        await self._callers_gone(within=self.settings.drain + 2 * FAREWELL_SECONDS)

    def route(self, request: Request) -> Document | None:
        """None for a websocket that may go on to `admit`."""
        path, settings, state = _path(request), self.settings, self.state
        if path == "/healthz":
            return Document(f"{state}\n", HTTPStatus.OK if state == "ok" else HTTPStatus.SERVICE_UNAVAILABLE)
        if path in self._page:
            return self._page[path]
        if path not in ("/metrics", "/v1/npc", "/v1/realtime"):
            return Document("The sockets are /v1/npc and /v1/realtime.\n", HTTPStatus.NOT_FOUND)
        if not access.origin_is_allowed(request, settings):
            self.metrics.refused.labels("origin").inc()
            return Document("This page's origin is not in server.origins.\n", HTTPStatus.FORBIDDEN)
        if not access.has_token(request, settings):
            self.metrics.refused.labels("token").inc()
            return Document("Send the token as Authorization: Bearer, or ?token=.\n", HTTPStatus.UNAUTHORIZED)
        if path == "/metrics":
            text = prometheus_client.generate_latest(self.metrics.registry).decode()
            return Document(text, media_type="text/plain; version=0.0.4")
        if state != "ok":
            return Document(f"The server is {state}.\n", HTTPStatus.SERVICE_UNAVAILABLE)
        return None

    async def admit(self, socket: Socket, request: Request) -> None:
        endpoint, most = self._endpoints[_path(request)], self.settings.max_connections
        with suppress(ConnectionClosed, TimeoutError):
            try:
                if len(self._callers) >= most:
                    raise ProtocolError(
                        "capacity", f"the server has {most} callers already (server.max_connections)"
                    )
                with self._counting(socket, endpoint.protocol):
                    await endpoint.serve(socket, request)
            except ProtocolError as refusal:
                self.metrics.refused.labels("capacity").inc()
                await socket.send(wire.write(endpoint.error(refusal)))
                await socket.close(CloseCode.TRY_AGAIN_LATER, "the server is full")

    async def _callers_gone(self, within: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                while self._callers:
                    await self._caller_left.wait()
                    self._caller_left.clear()

    @contextmanager
    def _counting(self, socket: Socket, protocol: str) -> Iterator[None]:
        self._callers.add(socket)
        try:
            with self.metrics.connections.labels(protocol).track_inprogress():
                yield
        finally:
            self._callers.remove(socket)
            self._caller_left.set()


def _path(request: Request) -> str:
    return request.path.partition("?")[0].rstrip("/") or "/"
