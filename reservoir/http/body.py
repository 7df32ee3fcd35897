"""Reads request bodies, bounded in size, in time, and in the memory that all of them hold.

Memory is charged for bytes that have arrived, never for bytes that are declared. When it runs
out, unfinished uploads give way: any of them to a body that is complete, and those that have
stalled to one that is still moving. So a client cannot keep room by being slow.
"""

import asyncio
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from aiohttp import HttpVersion11, web

from reservoir.errors import (
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    InvalidRequest,
    ReservoirClosed,
    ReservoirError,
)
from reservoir.http.records import media_type

# Below this rate an upload falls behind the clock, so that a trickle times out as silence does.
_MIN_BYTES_PER_SECOND = 4096
_STALLED_AFTER_SECONDS = 1.0
_INFLATE_STEP_BYTES = 256 * 1024
_MAX_GZIP_MEMBERS = 1024


class BodyLimit(NamedTuple):
    max_bytes: int
    reason: str = "event_too_large"
    setting: str = "this route's limit"

    def exceeded(self) -> EventTooLarge:
        detail = f"the body is larger than {self.max_bytes} bytes ({self.setting})"
        return EventTooLarge(self.reason, detail, limit=self.max_bytes)


class _Upload:
    """A body that is still arriving."""

    def __init__(self, timer: asyncio.Timeout, now: float) -> None:
        self.timer = timer
        self.data = bytearray()
        self.kept_up_until = now
        self.dropped: ReservoirError | None = None


class BodyReader:
    def __init__(self, max_in_flight_bytes: int, timeout_seconds: float) -> None:
        self._max_bytes = max_in_flight_bytes
        self._timeout_seconds = timeout_seconds
        self._used_bytes = 0
        self._uploads: set[_Upload] = set()

    @property
    def uploading(self) -> bool:
        return bool(self._uploads)

    def read_if_arrived(self, request: web.Request, limit: BodyLimit) -> bytes | None:
        """The common case, with no timer: a plain body that came with its headers."""
        content = request.content
        size = content.total_bytes
        if size > limit.max_bytes or self._used_bytes + size > self._max_bytes:
            return None
        if not content.is_eof() or content.exception() or "Content-Encoding" in request.headers:
            return None
        body = content.read_nowait()
        if len(body) != size:
            return None
        self._used_bytes += size
        return body

    async def read(self, request: web.Request, limit: BodyLimit) -> bytes:
        """The whole body, inflated. It stays charged until `release`."""
        if limit.max_bytes > self._max_bytes:
            # It would be told to retry, and could never fit.
            limit = BodyLimit(self._max_bytes, limit.reason, "max_in_flight_bytes")
        decoder = _decoder_for(request, limit)
        now = asyncio.get_running_loop().time()
        upload = _Upload(asyncio.timeout_at(now + self._timeout_seconds), now)
        self._uploads.add(upload)
        try:
            async with upload.timer:
                await _invite(request)
                await self._receive(request, upload, decoder, limit)
            if decoder.received_bytes != request.content.total_bytes:
                raise RuntimeError("a middleware of the host has consumed the request's body")
            decoder.finish(upload.data)
            body = bytes(upload.data)
            self._used_bytes += len(body)
            return body
        except TimeoutError:
            detail = f"the body stalled for {self._timeout_seconds:g} s (read_timeout_seconds)"
            raise upload.dropped or ReservoirError("request_timeout", detail) from None
        finally:
            self._discard(upload)

    def release(self, body: bytes) -> None:
        self._used_bytes -= len(body)

    def close(self) -> None:
        for upload in list(self._uploads):
            self._drop(upload, ReservoirClosed("the server stopped before the body had arrived"))

    async def _receive(
        self, request: web.Request, upload: _Upload, decoder: "_Plain", limit: BodyLimit
    ) -> None:
        loop = asyncio.get_running_loop()
        complete = False
        while not complete:
            chunk = await _next_chunk(request, first=not decoder.received_bytes)
            if upload.dropped:
                raise upload.dropped
            complete = request.content.at_eof()
            now = loop.time()
            for piece in decoder.feed(chunk):
                if len(upload.data) + len(piece) > limit.max_bytes:
                    raise limit.exceeded()
                self._charge(len(piece), upload, now if complete else now - _STALLED_AFTER_SECONDS)
                upload.data += piece
            earned_seconds = len(chunk) / _MIN_BYTES_PER_SECOND
            upload.kept_up_until = min(now, upload.kept_up_until + earned_seconds)
            upload.timer.reschedule(upload.kept_up_until + self._timeout_seconds)

    def _charge(self, size: int, upload: _Upload, drop_if_behind: float) -> None:
        if (short_bytes := self._used_bytes + size - self._max_bytes) > 0:
            behind = [
                other
                for other in self._uploads
                if other.data and other.kept_up_until <= drop_if_behind and other is not upload
            ]
            if sum(len(other.data) for other in behind) < short_bytes:
                raise self._overloaded("too many bytes are in flight")
            behind.sort(key=lambda other: other.kept_up_until, reverse=True)
            while self._used_bytes + size > self._max_bytes:
                self._drop(behind.pop(), self._overloaded("this upload gave way to a faster one"))
        self._used_bytes += size

    def _overloaded(self, detail: str) -> CapacityRefused:
        return CapacityRefused("overloaded", detail, limit=self._max_bytes, used=self._used_bytes)

    def _drop(self, upload: _Upload, error: ReservoirError) -> None:
        self._discard(upload)
        upload.dropped = error
        if not upload.timer.expired():
            upload.timer.reschedule(0)

    def _discard(self, upload: _Upload) -> None:
        self._uploads.discard(upload)
        self._used_bytes -= len(upload.data)
        upload.data.clear()


async def _invite(request: web.Request) -> None:
    """Answers `Expect`, now that the token and the declared size have passed."""
    expected = request.headers.get("Expect", "").lower() == "100-continue"
    if expected and request.version == HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _next_chunk(request: web.Request, *, first: bool) -> bytes:
    content = request.content
    if first and content.total_bytes and content.at_eof():
        # A middleware of the host has read the body; aiohttp may have kept it.
        return await request.read()
    try:
        return await content.readany()
    except web.RequestPayloadError:
        raise _undecodable("the body does not match its Content-Encoding") from None
    except (OSError, RuntimeError):
        raise InvalidRequest("the connection closed before the body had arrived") from None


class _Plain:
    def __init__(self) -> None:
        self.received_bytes = 0

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self.received_bytes += len(chunk)
        yield chunk

    def finish(self, body: bytearray) -> None:
        """Raises if the body was cut short."""


class _Gzip(_Plain):
    """Inflates in steps, so that a bomb is stopped at the limit."""

    def __init__(self, limit: BodyLimit) -> None:
        super().__init__()
        self._limit = limit
        self._member = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self._members = 1

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self.received_bytes += len(chunk)
        # Empty blocks inflate to nothing, and could go on for ever.
        if self.received_bytes > _gzipped_at_worst(self._limit.max_bytes):
            raise self._limit.exceeded()
        while chunk:
            if self._member.eof:
                self._next_member()
            try:
                yield self._member.decompress(chunk, _INFLATE_STEP_BYTES)
            except zlib.error as error:
                cause = str(error).rpartition(": ")[2]
                raise _undecodable(f"the body is not valid gzip: {cause}") from None
            chunk = self._member.unused_data if self._member.eof else self._member.unconsumed_tail

    def finish(self, body: bytearray) -> None:
        if not self._member.eof:
            raise _undecodable("the body is truncated gzip")

    def _next_member(self) -> None:
        self._members += 1
        if self._members > _MAX_GZIP_MEMBERS:
            raise _undecodable(f"the body has more than {_MAX_GZIP_MEMBERS} gzip members")
        self._member = zlib.decompressobj(16 + zlib.MAX_WBITS)


class _InflatedByHost(_Plain):
    """aiohttp takes truncated gzip for whole, so only JSON that closes itself can be trusted."""

    def __init__(self, content_type: str) -> None:
        super().__init__()
        self._is_document = media_type(content_type) == "application/json"

    def finish(self, body: bytearray) -> None:
        if not (self._is_document and body.rstrip().endswith((b"}", b"]"))):
            raise ReservoirError(
                "unsupported_encoding",
                "the gzip may be truncated: this server's own decompression cannot tell, so it "
                "takes gzip only for a whole object or array sent as application/json. "
                "Send it plain, or run the server with auto_decompress=False",
            )


def _decoder_for(request: web.Request, limit: BodyLimit) -> _Plain:
    """Refuses what can be refused from the headers alone."""
    encoding = ", ".join(request.headers.getall("Content-Encoding", ())).lower()
    declared_bytes = request.content_length or 0
    if encoding in ("", "identity"):
        if declared_bytes > limit.max_bytes:
            raise limit.exceeded()
        return _Plain()
    if encoding not in ("gzip", "x-gzip"):
        raise ReservoirError("unsupported_encoding", f"Content-Encoding {encoding!r} is not gzip")
    if declared_bytes > _gzipped_at_worst(limit.max_bytes):
        raise limit.exceeded()
    if request.body_exists and request.content.total_compressed_bytes is not None:
        return _InflatedByHost(request.headers.get("Content-Type", ""))
    return _Gzip(limit)


def _undecodable(detail: str) -> InvalidEvent:
    return InvalidEvent("invalid_event", detail)


def _gzipped_at_worst(size: int) -> int:
    return size + size // 4 + 1024
