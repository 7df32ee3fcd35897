"""aiohttp's client, changed to replace old connections and to report a broken reply's status.

aiohttp gives the status only if it can parse all that arrived with it. But a downstream that has
said 200 has taken the event, and would be sent it for ever if a bad header or chunk hid that. So
the status line is read here, before aiohttp's parser sees it.

Requests go straight to aiohttp's pool of connections, with no `ClientSession`. A session adds
redirects, cookies, retries and the environment's proxies. None is wanted, and even when they are
turned off, a session takes a fifth of a request's time.
"""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict
from yarl import URL

from reservoir.forward.sinks.base import CONNECTION_LIFE_SECONDS
from reservoir.model.limits import MIB

CONNECT_SECONDS = 10.0
MAX_HEADERS = 256
MAX_HEADER_BYTES = 64 * 1024
MAX_INTERIM_BYTES = MIB
MAX_REPLY_BYTES = 16 * 1024

_STATUS = re.compile(rb"\s*HTTP/\d(?:\.\d)?[ \t]+(\d{3})\s", re.IGNORECASE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    start_of_body: bytes


class BrokenReply(Exception):
    """The request went out, but the reply's headers could not be read. `__cause__` says why."""

    def __init__(self, status: int | None) -> None:
        self.status = status


class Client:
    def __init__(self, proxy: URL | None, tunnel_headers: CIMultiDict[str]) -> None:
        self._proxy = proxy
        self._tunnel_headers = tunnel_headers
        self._loop = asyncio.get_running_loop()
        self._timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)
        # The forwarder limits the connections itself, and each new one must ask DNS again.
        self._pool = aiohttp.TCPConnector(limit=0, use_dns_cache=False)
        # aiohttp has no public way to choose the protocol.
        protocol: type[ResponseHandler] = _Protocol
        self._pool._factory = partial(protocol, self._loop)

    async def request(self, method: str, url: URL, headers: CIMultiDict[str], body: bytes) -> Reply:
        """Raises `BrokenReply` once the request is sent, and other errors only before."""
        request = aiohttp.ClientRequest(
            method,
            url,
            headers=headers,
            skip_auto_headers=None if "Content-Type" in headers else ["Content-Type"],
            data=body,
            proxy=self._proxy,
            proxy_headers=self._tunnel_headers.copy(),  # aiohttp adds to them
            loop=self._loop,
        )
        connection = await self._pool.connect(request, [], self._timeout)
        try:
            response = await _exchange(request, connection)
        except BaseException:
            connection.close()  # a late reply must not answer the next request
            raise
        async with response:
            return Reply(response.status, response.headers, await _start_of_body(response))

    async def close(self) -> None:
        await self._pool.close()


async def _exchange(
    request: aiohttp.ClientRequest, connection: Connection
) -> aiohttp.ClientResponse:
    """Send the request, and read its reply as far as the end of the headers."""
    protocol = connection.protocol
    assert isinstance(protocol, _Protocol)
    protocol.set_response_params(
        skip_payload=request.method == "HEAD",
        read_until_eof=True,
        auto_decompress=False,
        max_headers=MAX_HEADERS,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    response = await request.send(connection)
    try:
        return await response.start(connection)
    except BaseException as error:
        response.close()
        if isinstance(error, aiohttp.ClientError | OSError):
            raise BrokenReply(protocol.status) from error
        raise
    finally:
        if protocol.head_timer:
            protocol.head_timer.cancel()


async def _start_of_body(response: aiohttp.ClientResponse) -> bytes:
    """Read what comes of the body, to explain a failure and to free the connection for reuse."""
    body = b""
    with suppress(OSError, aiohttp.ClientError, HttpProcessingError):  # a timeout is an OSError
        if response.content.is_eof():  # all of it has come, as is usual
            return response.content.read_nowait(MAX_REPLY_BYTES)
        async with asyncio.timeout(_rest_of_reply_seconds(response.status)):
            while chunk := await response.content.read(MAX_REPLY_BYTES - len(body)):
                body += chunk
    return body


def _rest_of_reply_seconds(status: int) -> float:
    """How long to wait for the headers after the status, and again for the body."""
    # After a 2xx the event is delivered, so waiting for more must not make the send time out.
    return 0.1 if 200 <= status < 300 else 1.0


class _Protocol(ResponseHandler):
    """One connection. It drops interim (1xx) replies, and notes the final status."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._retires_at = loop.time() + CONNECTION_LIFE_SECONDS
        self._held: bytes | None = None  # the reply so far, while its status is awaited
        self.status: int | None = None
        self.head_timer: asyncio.TimerHandle | None = None

    @property
    def should_close(self) -> bool:
        return super().should_close or self._loop.time() >= self._retires_at

    def is_connected(self) -> bool:
        """The pool asks this before reuse. A stray reply must not answer the next request."""
        return super().is_connected() and not self._buffer

    def set_response_params(self, **params: Any) -> None:
        """This is called before each request, a proxy's CONNECT included."""
        self._held, self.status = b"", None
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        if self._held is None:
            super().data_received(data)
            return
        line, data = _skip_interim_replies(self._held + data)
        incomplete = _is_interim(line) if line else b"\n" not in data.lstrip()
        if incomplete and len(data) <= MAX_INTERIM_BYTES:
            self._held = data
            return
        self._held = None
        super().data_received(data)
        if line and not incomplete:
            self.status = int(line[1])
            if not self._buffer:  # the headers have not come with the status
                seconds = _rest_of_reply_seconds(self.status)
                self.head_timer = self._loop.call_later(seconds, self._give_up_on_head)

    def _give_up_on_head(self) -> None:
        if not self._buffer:
            self.set_exception(TimeoutError())


def _is_interim(line: re.Match[bytes]) -> bool:
    return line[1].startswith(b"1") and line[1] != b"101"  # after 101, it is no longer HTTP


def _skip_interim_replies(data: bytes) -> tuple[re.Match[bytes] | None, bytes]:
    """The status line of the first reply that is not a whole interim one, and all from there on."""
    start = 0
    while (line := _STATUS.match(data, start)) and _is_interim(line):
        if not (end := _END_OF_HEAD.search(data, line.end(1))):
            break
        start = end.end()
    return line, data[start:]
