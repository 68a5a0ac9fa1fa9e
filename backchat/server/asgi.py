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
from backchat.server.app import HttpResponse, Server

# A client is disconnected above this backlog, because Ray's proxy applies no backpressure.
MAX_UNREAD_BYTES = 32 * 2**20
_OVERHEAD_BYTES = 256
_NO_WEBSOCKET = HttpResponse("Connect with a websocket.\n", HTTPStatus.UPGRADE_REQUIRED)


class _Socket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._unread: deque[str | bytes] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()
        self._closed = asyncio.Event()

    async def receive_loop(self) -> None:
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
        """Mark the socket as closed. ASGI drops the connection when its handler returns."""
        self._closed.set()
        self._changed.set()

    def _raise_if_closed(self) -> None:
        if self._closed.is_set():
            raise ConnectionClosed(None, None)


def application(server: Server) -> Starlette:
    async def get(connection: HTTPConnection) -> Response:
        return _to_starlette(server.route(_request(connection)) or _NO_WEBSOCKET)

    async def connect(websocket: WebSocket) -> None:
        request = _request(websocket)
        if response := server.route(request):
            await websocket.send_denial_response(_to_starlette(response))
            return
        await websocket.accept(access.choose_subprotocol(websocket.scope.get("subprotocols", ())))
        socket = _Socket(websocket)
        receiver = asyncio.create_task(socket.receive_loop())
        try:
            await server.admit(socket, request)
        finally:
            receiver.cancel()
            await asyncio.gather(receiver, return_exceptions=True)

    return Starlette(routes=[Route("/{path:path}", get), WebSocketRoute("/{path:path}", connect)])


def _request(connection: HTTPConnection) -> Request:
    scope = connection.scope
    path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
    return Request(f"{path}?{scope['query_string'].decode('latin-1')}", Headers(connection.headers.items()))


def _to_starlette(response: HttpResponse) -> Response:
    return Response(response.text, response.status, response.headers)
