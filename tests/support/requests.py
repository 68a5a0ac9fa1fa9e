"""Single HTTP requests and websocket handshakes to a test's server."""

import httpx
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus


async def get(server, path, **headers):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        return await client.get(server.url.replace("ws", "http", 1) + path, headers=headers)


async def status_of(url, **options):
    try:
        async with connect(url, proxy=None, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code
