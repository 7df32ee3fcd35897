"""One client's connection: aiohttp's own, with bounds on its buffers and on every kind of stall.

aiohttp has one timer for both idle connections and stalled headers, hangs up on a client that has
only shut its sending side, and leaves a handler waiting for a body that failed to parse. To mend
these, and to offer a request to the fast lane before aiohttp wakes to handle it, we use private
members of its `RequestHandler`. Check each when raising the cap on aiohttp in `pyproject.toml`.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, Protocol

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.web_protocol import _ErrInfo

from reservoir.http.body import MIN_BYTES_PER_SECOND
from reservoir.http.lane import Lane, Passage, on_the_wire
from reservoir.http.replies import problem_reply
from reservoir.http.settings import HttpSettings
from reservoir.model.errors import InvalidRequest
from reservoir.senders.reception import Reply

log = logging.getLogger("reservoir.http")

# Bytes that have been read do not count towards `max_in_flight_bytes` until their handler runs.
# By default, the event loop would read 256 KiB from every busy socket before any handler ran.
READ_BYTES = 64 * 1024
_MAX_HEADERS = 64
# This stands for no wait, since aiohttp takes a timeout of zero to mean no timeout.
_MOMENT_SECONDS = 0.001
# At the cap on connections, a client that has been idle or stalled this long may be closed.
_IDLE_SECONDS = 0.25
_STALLED_SECONDS = 1.0
_FAILED = Reply(500, {"Content-Type": "text/plain"}, b"500 Internal Server Error")


class SharedState(Protocol):
    """What the connections of one server share."""

    settings: HttpSettings
    lane: Lane
    # One read buffer serves them all, since each read is copied out before the next begins.
    scratch: memoryview
    # True while a new connection is waiting, and none is idle enough to be closed for it.
    crowded: bool

    def forget(self, connection: "Connection") -> None: ...


def should_not_wait(request: web.BaseRequest) -> bool:
    """Whether a long poll should end, because its client may be gone or the server is crowded."""
    http = request.protocol
    return request.transport is None or (
        isinstance(http, _HttpProtocol) and (http.input_ended or http.shared.crowded)
    )


class Connection(asyncio.BufferedProtocol):
    """Reads in small pieces, and hangs up on a client that does not read its reply."""

    def __init__(self, server: web.Server, shared: SharedState) -> None:
        self._http = _HttpProtocol(server, shared)
        self._shared = shared
        self._scratch = shared.scratch
        self._unread_timer: asyncio.TimerHandle | None = None
        # aiohttp forgets the transport once closing begins, but a client can drag closing out.
        self.transport: asyncio.Transport | None = None

    def closable_at(self) -> float:
        """The loop's time from which this may be closed for room: never while a reply is owed."""
        http = self._http
        uploading = not http.body.is_eof()
        # A request whose body is still arriving is not yet owed a reply.
        if http.unanswered > uploading or self._unread_timer is not None:
            return float("inf")
        # A connection with no transport yet is in its TLS handshake.
        under_way = uploading or self.transport is None or self.transport.get_write_buffer_size()
        return http.kept_up_until + (_STALLED_SECONDS if under_way else _IDLE_SECONDS)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._shared.forget(self)
        self._http.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(self._scratch[:nbytes].tobytes())

    def eof_received(self) -> bool:
        """Stays open for the replies that are owed. The event loop cannot do that under TLS."""
        self._http.end_input(ConnectionResetError())
        return self._http.unanswered > 0 and self._http.ssl_context is None

    def pause_writing(self) -> None:
        self._http.pause_writing()
        if self.transport is not None:
            self._unread_timer = asyncio.get_running_loop().call_later(
                self._shared.settings.read_timeout_seconds, self.transport.abort
            )

    def resume_writing(self) -> None:
        self._http.resume_writing()
        if self._unread_timer is not None:
            self._unread_timer.cancel()
            self._unread_timer = None


class _HttpProtocol(web.RequestHandler):
    def __init__(self, server: web.Server, shared: SharedState) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=shared.settings.keep_alive_seconds,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            # aiohttp pauses reading once it holds twice this much, so after one full read.
            read_bufsize=READ_BYTES // 4,
            max_headers=_MAX_HEADERS,
        )
        self.shared = shared
        self.body: StreamReader = EMPTY_PAYLOAD  # of the newest request
        self.input_ended = False
        self.kept_up_until = self._loop.time()  # since then the client has been idle or too slow
        self._answered = 0
        self._headers_timer: asyncio.TimerHandle | None = None
        self._in_lane: Passage | None = None

    @property
    def unanswered(self) -> int:
        return self._request_count - self._answered

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._remote: str | None = self.peername[0] if self.peername else None
        self._time_headers()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_timing_headers()
        super().connection_lost(exc)

    async def start(self) -> None:
        """aiohttp's task. It would handle at once a request that had come before it began."""
        if self._messages and not self._force_close:
            self._waiter = self._loop.create_future()
            self._dispatch()
            await self._waiter
            self._waiter = None
        if not self._force_close:
            await super().start()

    def data_received(self, data: bytes) -> None:
        if self.input_ended:
            return
        requests, in_body = self._request_count, not self.body.is_eof()
        # aiohttp's task sleeps on this future. It is hidden so that `_dispatch` decides to wake it.
        sleeper, self._waiter = self._waiter, None
        try:
            # The base class is named here and in finish_response because super() is slower.
            web.RequestHandler.data_received(self, data)
        except (ValueError, LookupError):  # the parser lets these escape, for some broken URLs
            error = HttpProcessingError(message="it cannot be parsed")
            self._messages.append((_ErrInfo(400, error, error.message), EMPTY_PAYLOAD))
            self._request_count += 1
        finally:
            self._waiter = sleeper
        if self._request_count != requests:
            if self._headers_timer is not None:
                self._stop_timing_headers()
            message, body = self._messages[-1]
            if isinstance(message, RawRequestMessage):
                self.body = body
                self.kept_up_until = self._loop.time()
            else:
                self.end_input(web.RequestPayloadError())
            self._dispatch()
        elif in_body:
            earned_seconds = len(data) / MIN_BYTES_PER_SECOND
            self.kept_up_until = min(self._loop.time(), self.kept_up_until + earned_seconds)
        elif data and self._headers_timer is None and not self.unanswered:
            self._time_headers()

    def end_input(self, error: Exception) -> None:
        """Nothing more will be parsed, so a body that is unfinished fails with `error`."""
        self.input_ended = True
        if not self.body.is_eof():
            # Once the request is answered, only aiohttp reads the body, and it would log the error.
            if self.unanswered > self._queued_errors():
                self.body.set_exception(error)
            self.body.feed_eof()

    def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> Coroutine[Any, Any, tuple[web.StreamResponse, bool]]:
        if self._count_answer() or (self.input_ended and request.content.exception()):
            resp.force_close()
        return web.RequestHandler.finish_response(self, request, resp, start_time)

    async def shutdown(self, timeout: float | None = None) -> None:
        if passage := self._in_lane:
            # aiohttp gives a handler the timeout twice over before it cancels it.
            await asyncio.wait([passage.outcome], timeout=timeout and 2 * timeout)
            passage.outcome.cancel()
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

    def _dispatch(self) -> None:
        """Starts the next request, if none is under way. The lane takes no queue of several."""
        sleeper = self._waiter
        if self._in_lane or not self._messages or sleeper is None or sleeper.done():
            return
        message, content = self._messages[0]
        if (
            len(self._messages) == 1
            and not self._paused  # only aiohttp waits for a client to read its replies
            and self._parser
            and isinstance(message, RawRequestMessage)
            and (passage := self.shared.lane.take(message, content, self._remote))
        ):
            self._in_lane = passage
            self._messages.popleft()
            self._parser.message_consumed()
            self.body = EMPTY_PAYLOAD  # or an idle connection would keep the bytes
            passage.outcome.add_done_callback(self._leave_lane)
        else:
            sleeper.set_result(None)

    def _leave_lane(self, _: object) -> None:
        assert self._in_lane
        passage, self._in_lane = self._in_lane, None
        is_last = self._count_answer() or passage.is_last
        try:
            reply = self.shared.lane.finish(passage)
        except asyncio.CancelledError:  # by `shutdown`
            return
        except Exception:
            log.exception("failed to handle a request from %s", self._remote)
            reply, is_last = _FAILED, True
        if self.transport is not None and not self.transport.is_closing():
            self.transport.write(on_the_wire(reply, passage.head.version, is_last))
        if is_last:
            self.force_close()
        elif self._messages:
            self._dispatch()

    def _count_answer(self) -> bool:
        """Returns whether the connection is to end with it."""
        self._answered += 1
        self.kept_up_until = self._loop.time()
        return self.shared.crowded or (self.input_ended and not self.unanswered)

    def _process_keepalive(self) -> None:
        # aiohttp has slept through the lane's requests, and would take the connection for idle.
        busy_until = self._loop.time() if self._in_lane else self.kept_up_until
        closes_at = busy_until + self.keepalive_timeout
        self._next_keepalive_close_time = max(self._next_keepalive_close_time, closes_at)
        super()._process_keepalive()

    def _queued_errors(self) -> int:
        """aiohttp queues what it could not parse as one more request."""
        return sum(not isinstance(message, RawRequestMessage) for message, _ in self._messages)

    def _time_headers(self) -> None:
        timeout_seconds = self.shared.settings.read_timeout_seconds
        self._headers_timer = self._loop.call_later(timeout_seconds, self.force_close)

    def _stop_timing_headers(self) -> None:
        if self._headers_timer is not None:
            self._headers_timer.cancel()
            self._headers_timer = None
