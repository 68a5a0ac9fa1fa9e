"""The listening socket: plain HTTP routes, admission, and draining."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import prometheus_client
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from backchat.config.settings import ServerSettings
from backchat.errors import BackchatError, Refusal
from backchat.server import access, wire
from backchat.server.connection import FAREWELL_SECONDS, Endpoint
from backchat.server.metrics import Metrics
from backchat.server.npc.endpoint import NpcEndpoint
from backchat.server.npc.sheets import CharacterFile
from backchat.server.realtime.endpoint import RealtimeEndpoint
from backchat.server.session import Services

# OpenAI lets one append hold 15 MiB, which base64 makes 20. Anything larger closes the socket.
LARGEST_FRAME = 21 * 2**20
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"

# Its debug lines would show the token, and its errors are about strangers' broken requests.
_SILENT = logging.Logger("backchat.websockets", logging.CRITICAL)


class Server:
    """It answers `/healthz` from the start, and takes callers once it has been given the models."""

    def __init__(self, settings: ServerSettings) -> None:
        self.metrics = Metrics()
        self.url = ""
        self._settings = settings
        self._endpoints: dict[str, Endpoint] = {}
        self._callers: set[ServerConnection] = set()
        self._caller_left = asyncio.Event()
        self._closing = asyncio.Event()
        self._page = {
            "/" if path.name == "index.html" else f"/{path.name}": (
                path.read_text("utf-8"),
                _TYPES[path.suffix],
            )
            for path in Path(__file__).with_name("page").iterdir()
            if path.suffix in _TYPES
        }

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        settings = self._settings
        access.check_exposure(settings)
        tls = access.tls_context(settings)
        try:
            listener = await serve(
                self._admit,
                # With both of its addresses, "localhost" would get two different free ports.
                "127.0.0.1" if settings.host == "localhost" and not settings.port else settings.host,
                settings.port,
                ssl=tls,
                process_request=self._route,
                select_subprotocol=access.choose_subprotocol,
                compression=None,
                max_size=LARGEST_FRAME,
                ping_interval=settings.patience / 2,
                ping_timeout=settings.patience,
                close_timeout=FAREWELL_SECONDS,
                server_header=None,
                logger=_SILENT,
            )
        except OSError as error:
            raise BackchatError(
                f"cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
                "Choose another with --host or --port; --port 0 takes any that is free."
            ) from None
        host, port = next(iter(listener.sockets)).getsockname()[:2]
        self.url = f"{'wss' if tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}"
        try:
            yield
        finally:
            listener.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await listener.wait_closed()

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
                socket.transport.abort()
            await self._callers_gone(within=FAREWELL_SECONDS)
            for endpoint in self._endpoints.values():
                await endpoint.close()

    async def drain(self) -> None:
        self._closing.set()
        await self._callers_gone(within=self._settings.drain + 2 * FAREWELL_SECONDS)

    async def _callers_gone(self, within: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                while self._callers:
                    await self._caller_left.wait()
                    self._caller_left.clear()

    def _route(self, socket: ServerConnection, request: Request) -> Response | None:
        path, settings = _path(request), self._settings
        state = "draining" if self._closing.is_set() else "ok" if self._endpoints else "loading"
        if path == "/healthz":
            return socket.respond(
                HTTPStatus.OK if state == "ok" else HTTPStatus.SERVICE_UNAVAILABLE, f"{state}\n"
            )
        if path in self._page:
            return _document(socket, *self._page[path])
        if path not in ("/metrics", "/v1/npc", "/v1/realtime"):
            return socket.respond(HTTPStatus.NOT_FOUND, "The sockets are /v1/npc and /v1/realtime.\n")
        if not access.origin_is_allowed(request, settings):
            self.metrics.refused.labels("origin").inc()
            return socket.respond(HTTPStatus.FORBIDDEN, "This page's origin is not in server.origins.\n")
        if not access.has_token(request, settings):
            self.metrics.refused.labels("token").inc()
            return socket.respond(
                HTTPStatus.UNAUTHORIZED, "Send the token as Authorization: Bearer, or ?token=.\n"
            )
        if path == "/metrics":
            text = prometheus_client.generate_latest(self.metrics.registry).decode()
            return _document(socket, text, "text/plain; version=0.0.4")
        if state != "ok":
            return socket.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"The server is {state}.\n")
        return None

    async def _admit(self, socket: ServerConnection) -> None:
        assert socket.request is not None
        endpoint, most = self._endpoints[_path(socket.request)], self._settings.max_connections
        with suppress(ConnectionClosed, TimeoutError):
            try:
                if len(self._callers) >= most:
                    raise Refusal(
                        "capacity", f"the server has {most} callers already (server.max_connections)"
                    )
                with self._counting(socket, endpoint.protocol):
                    await endpoint.serve(socket)
            except Refusal as refusal:
                self.metrics.refused.labels("capacity").inc()
                await socket.send(wire.write(endpoint.error(refusal)))
                await socket.close(CloseCode.TRY_AGAIN_LATER, "the server is full")

    @contextmanager
    def _counting(self, socket: ServerConnection, protocol: str) -> Iterator[None]:
        self._callers.add(socket)
        try:
            with self.metrics.connections.labels(protocol).track_inprogress():
                yield
        finally:
            self._callers.remove(socket)
            self._caller_left.set()


def _path(request: Request) -> str:
    return request.path.partition("?")[0].rstrip("/") or "/"


def _document(socket: ServerConnection, text: str, media_type: str) -> Response:
    response = socket.respond(HTTPStatus.OK, text)
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = f"{media_type}; charset=utf-8"
    response.headers["Content-Security-Policy"] = _PAGE_POLICY
    response.headers["Cache-Control"] = "no-cache"
    return response
