"""Hands one aiohttp request, which the gate has admitted and read, to the SDK's ASGI transport.

Nothing outlives the request. A restart or a hand-over therefore loses no MCP session, and every
request is judged by the token that it carries.
"""

import asyncio
from collections.abc import MutableMapping
from typing import Any

from aiohttp import web
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from ars_adapter.server.mcp.tools import checked_message

# The gate has dealt with these, and may have inflated the body.
_SPENT_HEADERS = (b"authorization", b"content-encoding", b"content-length", b"transfer-encoding")


async def answer(server: Server[Any], request: web.Request, body: bytes) -> web.Response:
    body = checked_message(body).encode()
    headers = ((name.lower(), value) for name, value in request.raw_headers)
    scope = {
        "type": "http",
        "method": request.method,
        "path": request.path,
        "query_string": b"",
        "headers": [header for header in headers if header[0] not in _SPENT_HEADERS],
    }
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[MutableMapping[str, Any]] = []

    async def send(message: MutableMapping[str, Any]) -> None:
        sent.append(message)

    # It is given no security settings: Host, Origin and the body's size are the gate's to check.
    transport = StreamableHTTPSessionManager(
        server, stateless=True, json_response=True, max_request_body_size=len(body) + 1
    )
    async with transport.run():
        await transport.handle_request(scope, incoming.get, send)
    start, *parts = sent
    return web.Response(
        status=start["status"],
        headers=[
            *((name.decode(), value.decode()) for name, value in start["headers"]),
            ("X-Content-Type-Options", "nosniff"),
        ],
        body=b"".join(part.get("body", b"") for part in parts),
    )
