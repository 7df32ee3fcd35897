"""An HTTP service as the downstream."""

import asyncio
import base64
import hashlib
import os
import ssl
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from reservoir.errors import InvalidRequest
from reservoir.events import Event
from reservoir.forward.sink import Failure, Kind, Sink, presentable
from reservoir.json_text import problem_with
from reservoir.limits import MIB, checked_integer
from reservoir.measure import HEADER_NAME
from reservoir.signatures import sign, signing_key

CONNECT_SECONDS = 10.0
MAX_REPLY_BYTES = 16 * 1024
REPLY_SECONDS = 1.0
MIN_SECRET_CHARACTERS = 6  # hiding a header value such as "1" would only garble an error

# These describe one hop, or are ours to set. Neither an event nor the settings may supply them.
_RESERVED = frozenset(
    {
        *("connection", "content-encoding", "content-length", "expect", "host", "keep-alive"),
        *("proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding"),
        *("upgrade", "accept-encoding", "idempotency-key"),
    }
)
_LINE_BREAKS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")


class HttpSink(Sink):
    """POSTs each event to `url`, with its own bytes, content type and kept headers.

    With `secret`, each request gets a Standard Webhooks signature as it is sent. With
    `batch_events` above 1, JSON events that have no kept headers go together as JSON Lines.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        secret: str | None = None,
        batch_events: int = 1,
        batch_bytes: int = MIB,
        reject_statuses: Collection[int] = (400, 413, 415, 422),
    ) -> None:
        target = _checked_url(url)
        self.name = str(target.origin())  # a path or a query is often a secret too
        self._url = target.with_user(None)
        self._headers = _checked_headers(headers or {})
        if target.user or target.password:
            if "Authorization" in self._headers:
                raise InvalidRequest("give credentials in the URL or in a header, not in both")
            pair = f"{target.user or ''}:{target.password or ''}".encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._key = None if secret is None else signing_key(secret)
        self.batch_events = checked_integer("batch_events", batch_events, 1, 10_000)
        self._batch_bytes = checked_integer("batch_bytes", batch_bytes, 1)
        self._reject_statuses = {
            checked_integer("each of reject_statuses", status, 400, 599)
            for status in reject_statuses
        }
        self._session: aiohttp.ClientSession | None = None

        # An error page may quote the request.
        private = [target.raw_path_qs, target.path, *target.parts, *target.query.values()]
        private += [word for value in self._headers.values() for word in value.split()[-1:]]
        private += [target.user or "", (secret or "").strip().removeprefix("whsec_")]
        self._secrets = [text for text in private if len(text) >= MIN_SECRET_CHARACTERS]
        self._secrets += [target.password or "", *self._headers.getall("Authorization", ())]

    def __repr__(self) -> str:
        return f"<HttpSink {self.name}>"

    def group(self, events: list[Event]) -> list[list[Event]]:
        sends: list[list[Event]] = []
        room_bytes = 0
        for event in events:
            line_bytes = len(event.body) + 1
            if not self._is_line(event):
                sends.append([event])
                room_bytes = 0
            elif line_bytes <= room_bytes and len(sends[-1]) < self.batch_events:
                sends[-1].append(event)
                room_bytes -= line_bytes
            else:
                sends.append([event])
                room_bytes = self._batch_bytes - line_bytes
        return sends

    async def send(self, events: list[Event]) -> Failure | None:
        body, headers = self._request(events)
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the forwarder limits concurrency
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        try:
            async with self._session.post(
                self._url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return self._judge(response, await _start_of_reply(response))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return Failure(Kind.OUTAGE, f"cannot connect: {_cause(error)}")
        except (aiohttp.ClientError, OSError) as error:
            return Failure(Kind.DROPPED, f"no valid answer: {_cause(error)}")

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _is_line(self, event: Event) -> bool:
        """Whether it can go in a batch. Kept headers cannot, and may sign its exact bytes."""
        if self.batch_events == 1 or event.headers:
            return False
        media_type = event.content_type.partition(";")[0].strip().lower()
        return media_type.endswith(("/json", "+json")) and problem_with(event.body) is None

    def _request(self, events: list[Event]) -> tuple[bytes, CIMultiDict[str]]:
        first = events[0]
        body, content_type, key = first.body, first.content_type, first.id
        if len(events) > 1 or self._is_line(first):
            # In valid JSON a raw line break is only ever spacing, so no value changes.
            lines = (event.body.strip().translate(_LINE_BREAKS_TO_SPACES) for event in events)
            body, content_type = b"\n".join(lines) + b"\n", "application/x-ndjson"
        if len(events) > 1:
            key = hashlib.sha256(" ".join(event.id for event in events).encode()).hexdigest()

        headers = CIMultiDict[str]()
        for name, value in first.headers.items():
            if name.lower() not in _RESERVED:
                headers[name] = value
        headers["Content-Type"] = content_type
        headers.update(self._headers)
        headers["Accept-Encoding"] = "identity"
        headers["Idempotency-Key"] = key
        if self._key:
            timestamp = str(int(time.time()))
            headers["webhook-id"] = key
            headers["webhook-timestamp"] = timestamp
            headers["webhook-signature"] = sign(self._key, key, timestamp, body)
        return body, headers

    def _judge(self, response: aiohttp.ClientResponse, reply: bytes) -> Failure | None:
        status = response.status
        if 200 <= status < 300:
            return None
        text = "redirects are not followed" if status < 400 else reply.decode(errors="replace")
        error = f"HTTP {status}: {presentable(text, self._secrets)}".removesuffix(": ")
        if status in self._reject_statuses:
            return Failure(Kind.REJECTED, error)
        wait_seconds = retry_after_seconds(response.headers, time.time())
        if status == 429 or wait_seconds is not None:
            return Failure(Kind.OUTAGE, error, wait_seconds or 0.0)
        return Failure(Kind.FAILED, error)


def retry_after_seconds(headers: Mapping[str, str], now: float) -> float | None:
    """What `Retry-After` asks for. A date is read against the sender's own `Date`."""
    value = headers.get("Retry-After", "").strip()
    if value.isascii() and value.replace(".", "", 1).isdigit():
        return float(value)
    if (at := _unix_time(value)) is None:
        return None
    return max(0.0, at - (_unix_time(headers.get("Date", "")) or now))


def _unix_time(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


async def _start_of_reply(response: aiohttp.ClientResponse) -> bytes:
    """The status is the answer. The body only explains it, and frees the connection for reuse."""
    if response.content.is_eof():  # all of it has come, as is usual
        return response.content.read_nowait(MAX_REPLY_BYTES)
    reply = b""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(REPLY_SECONDS):
            while chunk := await response.content.read(MAX_REPLY_BYTES - len(reply)):
                reply += chunk
    return reply


def _cause(error: Exception) -> str:
    """Why a connection failed. aiohttp's own messages can quote the URL and the headers."""
    if isinstance(error.__cause__, ssl.SSLError):
        return presentable(str(error.__cause__))
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return type(error).__name__


def _checked_url(url: str) -> URL:
    with suppress(ValueError):
        target = URL(url.strip())
        if target.scheme in ("http", "https") and target.host and target.port:
            return target
    # Without the URL, which may hold a password.
    raise InvalidRequest("the URL to forward to must look like http://host:port/path, or https")


def _checked_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise InvalidRequest("an outgoing header's name has a space, a colon or the like")
        if name.lower() in _RESERVED:
            raise InvalidRequest(f"the {name} header is the forwarder's to set")
        if not isinstance(value, str) or not value.isprintable():
            raise InvalidRequest(f"the {name} header must be one line of text")
    return CIMultiDict(headers)
