"""Reads request bodies, bounded in size, in time, and in the memory that all of them hold.

Only bytes that have arrived count towards the cap on memory, never a declared length. At the cap,
a complete body evicts any unfinished uploads, and an upload that is still moving evicts stalled
ones. A client therefore cannot hold on to memory by being slow. Nor can it by being fast: as with
the quotas, each stream has a floor, which other streams' bodies may not use.
"""

import asyncio
import gzip
import io
import math
import zlib
from collections import defaultdict

from aiohttp import HttpVersion11, StreamReader, hdrs, web
from aiohttp.http import HttpProcessingError
from msgspec import Struct
from msgspec.structs import replace

from reservoir.http.head import Head
from reservoir.model.errors import (
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    InvalidRequest,
    ReservoirClosed,
    ReservoirError,
)
from reservoir.model.streams import DEFAULT, USUAL_FLOORS
from reservoir.senders.fields import media_type

# An upload times out once it is a whole timeout behind this pace, so a trickle cannot last.
MIN_BYTES_PER_SECOND = 4096
_STALLED_AFTER_SECONDS = 1.0
# Smaller chunks are joined, since an object's overhead is not counted towards the cap.
_SMALL_CHUNK_BYTES = 4096


class BodyLimit(Struct, frozen=True):
    max_bytes: int
    reason: str = "event_too_large"
    setting: str = "this route's limit"
    stream: str = DEFAULT
    streams: int = 1  # how many share the cap on memory
    inflates: bool = True  # if not, the body is taken as it is, whatever its Content-Encoding

    def exceeded(self) -> EventTooLarge:
        detail = f"the body is larger than {self.max_bytes} bytes ({self.setting})"
        return EventTooLarge(self.reason, detail, limit=self.max_bytes)


class _Upload:
    """A body that is still arriving."""

    def __init__(self, limit: BodyLimit, timeout_seconds: float) -> None:
        self.limit = limit
        self.timer = asyncio.timeout(timeout_seconds)
        # A list is used because hundreds of growing buffers would fragment the heap.
        self.chunks: list[bytes] = []
        self.size = 0
        # The time until which it has kept up with MIN_BYTES_PER_SECOND; never past the present.
        self.kept_up_until = asyncio.get_running_loop().time()
        self.dropped: ReservoirError | None = None


class BodyReader:
    def __init__(self, max_in_flight_bytes: int, timeout_seconds: float) -> None:
        self._max_bytes = max_in_flight_bytes
        self._timeout_seconds = timeout_seconds
        self._floors_bytes = int(max_in_flight_bytes * USUAL_FLOORS)  # of all streams together
        self._used_bytes = 0
        self._used_by: defaultdict[str, int] = defaultdict(int)
        self._uploads: set[_Upload] = set()
        # Inflated bytes are counted only afterwards, so bodies are inflated one at a time.
        self._inflating = asyncio.Lock()

    @property
    def uploading(self) -> bool:
        return bool(self._uploads)

    def has_arrived(self, head: Head, content: StreamReader, limit: BodyLimit) -> bool:
        """Whether the body is plain, is here whole, and fits without evicting another."""
        size, headers = content.total_bytes, head.headers
        return (
            content.is_eof()
            and size <= limit.max_bytes
            and not (hdrs.CONTENT_ENCODING in headers or hdrs.TRANSFER_ENCODING in headers)
            and not content.exception()
            and self._short_bytes(size, limit) <= 0
        )

    async def read(self, request: web.Request, limit: BodyLimit) -> bytes:
        """The whole body, inflated. It counts towards the cap until `release`."""
        content = request.content
        if self.has_arrived(request, content, limit):
            body = content.read_nowait()
            if len(body) == content.total_bytes:  # or a host's middleware has read from it
                self.hold(len(body), limit)
                return body
        _check_transfer_encoding(request)
        most_bytes = self._max_bytes - (limit.streams - 1) * self._floor_bytes(limit)
        if limit.max_bytes > most_bytes:
            # A body above the cap can never fit, so it must get a 413, not a 503 that says retry.
            limit = replace(limit, max_bytes=most_bytes, setting="max_in_flight_bytes")
        is_inflated = request.body_exists and request.content.total_compressed_bytes is not None
        if is_inflated and not limit.inflates:
            detail = "this server inflates bodies, and a door must not: set auto_decompress=False"
            raise ReservoirError("unsupported_encoding", detail)
        if not (limit.inflates and _is_gzip(request)):
            return await self._receive(request, limit, limit.max_bytes)
        if is_inflated:
            return await self._receive_inflated(request, limit)

        # Random data grows a little when it is compressed.
        at_worst_bytes = min(limit.max_bytes + limit.max_bytes // 4 + 1024, most_bytes)
        packed = await self._receive(request, limit, at_worst_bytes)
        try:
            async with self._inflating:
                body = await asyncio.to_thread(_inflate, packed, limit.max_bytes + 1)
        finally:
            self.release(len(packed), limit)
        if len(body) > limit.max_bytes:
            raise limit.exceeded()
        self._charge(len(body), limit)
        return body

    def hold(self, size: int, limit: BodyLimit) -> None:
        self._used_bytes += size
        self._used_by[limit.stream] += size

    def release(self, size: int, limit: BodyLimit) -> None:
        self._used_bytes -= size
        self._used_by[limit.stream] -= size

    def close(self) -> None:
        for upload in list(self._uploads):
            self._drop(upload, ReservoirClosed("the server stopped before the body had arrived"))

    async def _receive_inflated(self, request: web.Request, limit: BodyLimit) -> bytes:
        """The application that we are mounted in has inflated the gzip, even if it was cut off."""
        body = await self._receive(request, limit, limit.max_bytes)
        # Truncation makes a JSON object or array invalid, so the handler will notice it.
        is_json = media_type(request.headers.get(hdrs.CONTENT_TYPE, "")) == "application/json"
        if is_json and body.rstrip().endswith((b"}", b"]")):
            return body
        self.release(len(body), limit)
        raise ReservoirError(
            "unsupported_encoding",
            "the gzip may be truncated: this server's own decompression cannot tell, so it "
            "takes gzip only for a whole object or array sent as application/json. "
            "Send it plain, or run the server with auto_decompress=False",
        )

    async def _receive(self, request: web.Request, limit: BodyLimit, max_bytes: int) -> bytes:
        if (request.content_length or 0) > max_bytes:
            raise limit.exceeded()
        _send_continue(request)
        upload = _Upload(limit, self._timeout_seconds)
        self._uploads.add(upload)
        try:
            async with upload.timer:
                complete = False
                while not complete:
                    chunk = await _next_chunk(request, first=not upload.size)
                    if upload.size + len(chunk) > max_bytes:
                        raise limit.exceeded()
                    complete = request.content.at_eof()
                    self._add(upload, chunk, complete)
            if upload.size != request.content.total_bytes:
                raise RuntimeError("a middleware of the host has consumed the request's body")
            self.hold(upload.size, limit)
            return b"".join(upload.chunks)
        except TimeoutError:
            detail = f"the body stalled for {self._timeout_seconds:g} s (read_timeout_seconds)"
            raise upload.dropped or ReservoirError("request_timeout", detail) from None
        finally:
            self._discard(upload)

    def _add(self, upload: _Upload, chunk: bytes, complete: bool) -> None:
        if upload.dropped:
            raise upload.dropped
        now = asyncio.get_running_loop().time()
        drop_if_behind = math.inf if complete else now - _STALLED_AFTER_SECONDS
        self._charge(len(chunk), upload.limit, upload, drop_if_behind)
        upload.kept_up_until = min(now, upload.kept_up_until + len(chunk) / MIN_BYTES_PER_SECOND)
        upload.timer.reschedule(upload.kept_up_until + self._timeout_seconds)
        upload.size += len(chunk)
        if upload.chunks and len(upload.chunks[-1]) < _SMALL_CHUNK_BYTES:
            chunk = upload.chunks.pop() + chunk
        upload.chunks.append(chunk)

    def _charge(
        self,
        size: int,
        limit: BodyLimit,
        upload: _Upload | None = None,
        drop_if_behind: float = math.inf,
    ) -> None:
        if (short_bytes := self._short_bytes(size, limit)) > 0:
            behind = [
                other
                for other in self._uploads
                if other.size and other.kept_up_until <= drop_if_behind and other is not upload
            ]
            if sum(other.size for other in behind) >= short_bytes:
                self._evict(sorted(behind, key=lambda other: other.kept_up_until), size, limit)
            if self._short_bytes(size, limit) > 0:
                raise self._overloaded("too many bytes are in flight")
        self.hold(size, limit)

    def _evict(self, uploads: list[_Upload], size: int, limit: BodyLimit) -> None:
        for other in uploads:
            stream = other.limit.stream
            if stream == limit.stream or self._used_by[stream] > self._floor_bytes(limit):
                self._drop(other, self._overloaded("this upload gave way to a faster one"))
                if self._short_bytes(size, limit) <= 0:
                    return

    def _short_bytes(self, size: int, limit: BodyLimit) -> int:
        """How much must be freed before the stream can hold that much more."""
        short_bytes = self._used_bytes + size - self._max_bytes
        if short_bytes + self._floors_bytes <= 0:
            return 0
        floor = self._floor_bytes(limit)
        used = (min(used, floor) for name, used in self._used_by.items() if name != limit.stream)
        return short_bytes + max((limit.streams - 1) * floor - sum(used), 0)

    def _floor_bytes(self, limit: BodyLimit) -> int:
        return self._floors_bytes // limit.streams

    def _overloaded(self, detail: str) -> CapacityRefused:
        return CapacityRefused("overloaded", detail, limit=self._max_bytes, used=self._used_bytes)

    def _drop(self, upload: _Upload, error: ReservoirError) -> None:
        self._discard(upload)
        upload.dropped = error
        if not upload.timer.expired():
            upload.timer.reschedule(0)

    def _discard(self, upload: _Upload) -> None:
        self._uploads.discard(upload)
        self.release(upload.size, upload.limit)
        upload.chunks, upload.size = [], 0


def _check_transfer_encoding(request: web.Request) -> None:
    # aiohttp decodes only `chunked`, so with `gzip, chunked` we would store compressed bytes.
    coding = ", ".join(request.headers.getall(hdrs.TRANSFER_ENCODING, ())).lower()
    if coding.strip(", \t") not in ("", "chunked"):
        error = ReservoirError(
            "unsupported_encoding",
            f"Transfer-Encoding {coding!r} is not plain chunked: name gzip in Content-Encoding",
        )
        error.status = 501
        raise error


def _is_gzip(request: web.Request) -> bool:
    encoding = ", ".join(request.headers.getall(hdrs.CONTENT_ENCODING, ())).lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise ReservoirError("unsupported_encoding", f"Content-Encoding {encoding!r} is not gzip")
    return encoding.endswith("gzip")


def _inflate(packed: bytes, max_bytes: int) -> bytes:
    if not packed:
        raise InvalidEvent("invalid_event", "the body is empty, which is not valid gzip")
    try:
        with gzip.open(io.BytesIO(packed)) as file:
            return file.read(max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidEvent("invalid_event", f"the body is not valid gzip: {error}") from None


def _send_continue(request: web.Request) -> None:
    """Answers `Expect`, now that the token and the declared size have passed."""
    expected = request.headers.get(hdrs.EXPECT, "").lower() == "100-continue"
    if expected and request.version == HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _next_chunk(request: web.Request, *, first: bool) -> bytes:
    content = request.content
    if first and content.total_bytes and content.at_eof() and not content.exception():
        # Middleware in the application we are mounted in read the body. aiohttp may have kept it.
        return await request.read()
    try:
        chunk = await content.readany()
        # A body that failed just after this chunk is also at EOF, and must not pass as complete.
        if error := content.exception():
            raise error
        return chunk
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidEvent("invalid_event", "the body is not encoded as its headers say") from None
    except (OSError, RuntimeError):
        raise InvalidRequest("the connection closed before the body had arrived") from None
