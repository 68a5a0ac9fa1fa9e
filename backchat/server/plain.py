"""The plain server: one process, listening with `websockets`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from backchat.config.settings import Settings
from backchat.errors import Notify
from backchat.server import access
from backchat.server.app import Server
from backchat.server.connection import CLOSE_TIMEOUT
from backchat.server.hosting import hosting
from backchat.server.transport import url_of

# OpenAI lets one append hold 15 MiB, which base64 makes 20. Anything larger closes the socket.
MAX_FRAME_BYTES = 21 * 2**20

# Silences `websockets`: its debug lines would show the token, and its errors are about malformed requests.
_SILENT_LOGGER = logging.Logger("backchat.websockets", logging.CRITICAL)


class _Connection(ServerConnection):
    def abort(self) -> None:
        self.transport.abort()


@asynccontextmanager
async def running(settings: Settings, record: Path | None, notify: Notify) -> AsyncIterator[str]:
    """Run the server, and yield its URL. It drains on exit, unless the block raised or was cancelled."""
    server = Server(settings)
    async with listening(server) as url, hosting(server, settings, record, notify):
        yield url
        await server.drain()


@asynccontextmanager
async def listening(server: Server) -> AsyncIterator[str]:
    settings = server.settings
    access.check_exposure(settings)
    tls = access.tls_context(settings)

    def route(socket: ServerConnection, request: Request) -> Response | None:
        if (routed := server.route(request)) is None:
            return None
        response = socket.respond(routed.status, routed.text)
        del response.headers["Content-Type"]
        response.headers.update(routed.headers)
        return response

    async def admit(socket: ServerConnection) -> None:
        assert isinstance(socket, _Connection) and socket.request
        await server.admit(socket, socket.request)

    try:
        listener = await serve(
            admit,
            # Bind one address, since "localhost" would get different free ports for IPv4 and IPv6.
            "127.0.0.1" if settings.host == "localhost" and not settings.port else settings.host,
            settings.port,
            ssl=tls,
            create_connection=_Connection,
            process_request=route,
            select_subprotocol=lambda _, offered: access.choose_subprotocol(offered),
            compression=None,
            max_size=MAX_FRAME_BYTES,
            ping_interval=settings.patience / 2,
            ping_timeout=settings.patience,
            close_timeout=CLOSE_TIMEOUT,
            server_header=None,
            logger=_SILENT_LOGGER,
        )
    except OSError as error:
        raise access.cannot_listen(settings, error) from None
    host, port = next(iter(listener.sockets)).getsockname()[:2]
    try:
        yield url_of(host, port, tls=tls is not None)
    finally:
        listener.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT):
                await listener.wait_closed()
