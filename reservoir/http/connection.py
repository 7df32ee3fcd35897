"""One client's connection: aiohttp's own, with bounds on its buffers and on every kind of stall."""

import asyncio
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from reservoir.errors import InvalidRequest
from reservoir.http.replies import problem_reply

# What a connection has read is outside the cap on bytes in flight until its handler has run.
# Left to itself, the event loop would read 256 KiB from every busy socket before any handler did.
_READ_BYTES = 64 * 1024
_MAX_HEADERS = 64
# To aiohttp, a timeout of zero is for ever.
_MOMENT_SECONDS = 0.001


def connections(server: web.Server, timeout_seconds: float) -> Callable[[], asyncio.BaseProtocol]:
    # One for all, since each read is copied out before the next begins.
    scratch = memoryview(bytearray(_READ_BYTES))
    return lambda: _Socket(_Http(server, timeout_seconds), scratch)


class _Socket(asyncio.BufferedProtocol):
    """Reads in small pieces, and hangs up on a client that does not read its reply."""

    def __init__(self, http: web.RequestHandler, scratch: memoryview) -> None:
        self._http = http
        self._scratch = scratch
        self._unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(self._scratch[:nbytes].tobytes())

    def pause_writing(self) -> None:
        self._http.pause_writing()
        if (transport := self._http.transport) is not None:
            loop = asyncio.get_running_loop()
            self._unread_timer = loop.call_later(self._http.keepalive_timeout, transport.abort)

    def resume_writing(self) -> None:
        self._http.resume_writing()
        if self._unread_timer is not None:
            self._unread_timer.cancel()


class _Http(web.RequestHandler):
    __slots__ = ()

    def __init__(self, server: web.Server, timeout_seconds: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            # It runs until a request's headers are complete, so it ends stalled ones too.
            keepalive_timeout=timeout_seconds,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            # aiohttp stops reading past twice this, which is after one full read.
            read_bufsize=_READ_BYTES // 4,
            max_headers=_MAX_HEADERS,
        )

    async def shutdown(self, timeout: float | None = None) -> None:
        # With nothing to answer, aiohttp would still wait for the rest of a refused body.
        await super().shutdown(timeout if self._request_in_progress else _MOMENT_SECONDS)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        # aiohttp would log and echo the offending line, which may hold a token.
        cause = exc.message.partition(":")[0].partition("\n")[0]
        reply = problem_reply(InvalidRequest(f"the request is not valid HTTP: {cause}"))
        reply.force_close()
        return reply
