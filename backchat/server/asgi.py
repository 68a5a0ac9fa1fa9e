"""A `Server` as an ASGI application, which is what Ray Serve runs."""

import asyncio
from collections import deque
from contextlib import suppress
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request

from backchat.server import access
from backchat.server.app import Document, Server

# Ray's proxy reads a client however far behind we are, so a flood has to be cut off here.
MAX_UNREAD_BYTES = 32 * 2**20
_OVERHEAD_BYTES = 256
_NO_WEBSOCKET = Document("Connect with a websocket.\n", HTTPStatus.UPGRADE_REQUIRED)


class _Socket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._unread: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._closed = asyncio.Event()

    async def take_in(self) -> None:
        try:
            while (event := await self._websocket.receive())["type"] == "websocket.receive":
                message = event["bytes"] if event.get("text") is None else event["text"]
                self._unread.append(message)
                self._unread_bytes += len(message) + _OVERHEAD_BYTES
                self._changed.set()
                if self._unread_bytes > MAX_UNREAD_BYTES:
                    await self.close(CloseCode.POLICY_VIOLATION, "messages come faster than they are read")
                    return
        finally:
            self.abort()

    async def recv(self) -> str | bytes:
        while not self._unread:
            self._raise_if_closed()
            self._changed.clear()
            await self._changed.wait()
        self._unread_bytes -= len(self._unread[0]) + _OVERHEAD_BYTES
        return self._unread.popleft()

    async def send(self, message: str | bytes) -> None:
        self._raise_if_closed()
        try:
            await self._websocket.send(
                {"type": "websocket.send", "text" if isinstance(message, str) else "bytes": message}
            )
        except WebSocketDisconnect:
            raise ConnectionClosed(None, None) from None

    async def close(self, code: int, reason: str) -> None:
        if not self._closed.is_set():
            self.abort()
            with suppress(WebSocketDisconnect):
                await self._websocket.close(int(code), reason)

    async def wait_closed(self) -> None:
        await self._closed.wait()

    def abort(self) -> None:
        """ASGI drops the connection when its handler returns."""
        self._closed.set()
        self._changed.set()

    def _raise_if_closed(self) -> None:
        if self._closed.is_set():
            raise ConnectionClosed(None, None)


def application(server: Server) -> Starlette:
    async def get(connection: HTTPConnection) -> Response:
        return _response(server.route(_request(connection)) or _NO_WEBSOCKET)

    async def connect(websocket: WebSocket) -> None:
        request = _request(websocket)
        if document := server.route(request):
            await websocket.send_denial_response(_response(document))
            return
        await websocket.accept(access.choose_subprotocol(websocket.scope.get("subprotocols", ())))
        socket = _Socket(websocket)
        taking_in = asyncio.create_task(socket.take_in())
        try:
            await server.admit(socket, request)
        finally:
            taking_in.cancel()
            await asyncio.gather(taking_in, return_exceptions=True)

    return Starlette(routes=[Route("/{path:path}", get), WebSocketRoute("/{path:path}", connect)])


def _request(connection: HTTPConnection) -> Request:
    scope = connection.scope
    path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
    return Request(f"{path}?{scope['query_string'].decode('latin-1')}", Headers(connection.headers.items()))


def _response(document: Document) -> Response:
    return Response(document.text, document.status, document.headers)
