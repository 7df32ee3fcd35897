"""aiohttp's client, changed to replace old connections and to report a broken reply's status.

aiohttp gives the status only if it can parse all that arrived with it. But a downstream that has
said 200 has taken the event, and would be sent it for ever if a bad header or chunk hid that. So
the status line is read here, before aiohttp's parser sees it.
"""

import asyncio
import re
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from reservoir.forward.sinks.base import CONNECTION_LIFE_SECONDS
from reservoir.model.limits import MIB

CONNECT_SECONDS = 10.0
MAX_HEADERS = 256
MAX_HEADER_BYTES = 64 * 1024
MAX_INTERIM_BYTES = MIB

_STATUS = re.compile(rb"\s*HTTP/\d(?:\.\d)?[ \t]+(\d{3})\s", re.IGNORECASE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class BrokenReply(Exception):
    """The request went out, but the reply's headers could not be read. `__cause__` says why."""

    def __init__(self, status: int | None) -> None:
        self.status = status


def rest_of_reply_seconds(status: int) -> float:
    """How long to wait for the headers after the status, and again for the body."""
    # After a 2xx the event is delivered, so waiting for more must not make the send time out.
    return 0.1 if 200 <= status < 300 else 1.0


def new_session() -> aiohttp.ClientSession:
    """A session whose requests raise `BrokenReply` once sent, and other errors only before."""
    # The forwarder limits the connections itself, and each new one must ask DNS again.
    connector = aiohttp.TCPConnector(limit=0, use_dns_cache=False)
    # aiohttp has no public way to choose the protocol.
    protocol: type[ResponseHandler] = _Protocol
    connector._factory = partial(protocol, asyncio.get_running_loop())
    return aiohttp.ClientSession(
        connector=connector,
        response_class=_Response,
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,  # no proxy from the environment, and no .netrc
        auto_decompress=False,
        max_headers=MAX_HEADERS,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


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
        """aiohttp calls this before each request."""
        self._held, self.status = b"", None
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        if self._held is None:
            super().data_received(data)
            return
        data = self._held = _without_interim_replies(self._held + data)
        line = _STATUS.match(data)
        incomplete = _is_interim(line) if line else b"\n" not in data.lstrip()
        if incomplete and len(data) <= MAX_INTERIM_BYTES:
            return
        self._held = None
        super().data_received(data)
        if line and not incomplete:
            self.status = int(line[1])
            if not self._buffer:  # the headers have not come with the status
                seconds = rest_of_reply_seconds(self.status)
                self.head_timer = self._loop.call_later(seconds, self._give_up_on_head)

    def _give_up_on_head(self) -> None:
        if not self._buffer:
            self.set_exception(TimeoutError())


class _Response(aiohttp.ClientResponse):
    """Used for the downstream's replies only: a proxy's 200 to CONNECT is no delivery."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        assert isinstance(protocol, _Protocol)
        try:
            return await super().start(connection)
        except (aiohttp.ClientError, OSError) as error:
            raise BrokenReply(protocol.status) from error
        finally:
            if protocol.head_timer:
                protocol.head_timer.cancel()


def _is_interim(line: re.Match[bytes]) -> bool:
    return line[1].startswith(b"1") and line[1] != b"101"  # after 101, it is no longer HTTP


def _without_interim_replies(data: bytes) -> bytes:
    start = 0
    while (line := _STATUS.match(data, start)) and _is_interim(line):
        if not (end := _END_OF_HEAD.search(data, line.end(1))):
            break
        start = end.end()
    return data[start:]
