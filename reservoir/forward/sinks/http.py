"""An HTTP service as the downstream."""

import hashlib
import os
import re
import ssl
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC
from email.utils import parsedate_to_datetime

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from reservoir.forward.sinks.base import Failure, FailureKind, Sink, presentable
from reservoir.forward.sinks.http_address import below, proxy_address, target_address
from reservoir.forward.sinks.http_connection import BrokenReply, Client
from reservoir.model.batches import HEADER_NAME
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import Event, Origin
from reservoir.model.json_text import problem_with
from reservoir.model.limits import MIB, checked_integer
from reservoir.senders.door import Door
from reservoir.senders.fields import is_json
from reservoir.senders.signatures import Message, Standard, one_or_more

MIN_SECRET_CHARACTERS = 6  # hiding a header value such as "1" would only garble an error

# These describe one hop, or are ours to set. Neither an event nor the settings may supply them.
_RESERVED = frozenset(
    {
        *("connection", "content-encoding", "content-length", "expect", "keep-alive"),
        *("proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding"),
        *("upgrade", "accept-encoding", "idempotency-key"),
    }
)
_NOT_FROM_EVENTS = _RESERVED | {"host"}
_PROXY_STATUSES = (407, 502, 503, 504)
_PROXY_STATUS_ERROR = re.compile(r";\s*error=")  # RFC 9209
_LINE_BREAKS_TO_SPACES = bytes.maketrans(b"\r\n", b"  ")


class HttpSink(Sink):
    """POSTs each event to `url`, with its own bytes, content type and kept headers.

    With `secret`, each request gets a Standard Webhooks signature as it is sent; with a list of
    secrets, it gets one for each.
    With `batch_events` above 1, JSON events that have no kept headers go together as JSON Lines.
    With `proxy`, every request goes through it; the environment's proxies are never used.

    An event from a door goes as the request that brought it, to its path below `url`. With `door`,
    those that passed its sender's proof are signed afresh, as that sender would sign them.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        secret: str | Sequence[str] | None = None,
        batch_events: int = 1,
        batch_bytes: int = MIB,
        reject_statuses: Collection[int] = (400, 413, 415, 422),
        proxy: str | None = None,
        door: Door | None = None,
    ) -> None:
        target = target_address(url)
        self.name = str(target.url.origin())  # a path or a query is often a secret too
        self._url = target.url
        self._headers = _checked_headers(headers or {})
        if target.authorization:
            if "Authorization" in self._headers:
                raise InvalidRequest("give credentials in the URL or in a header, not in both")
            self._headers["Authorization"] = target.authorization

        via = None if proxy is None else proxy_address(proxy)
        self._proxy = via.url if via else None
        self._tunnel_headers = CIMultiDict[str]()
        # An https request passes through a tunnel, in which the proxy can neither read nor answer.
        self._proxy_may_answer = via is not None and target.url.scheme == "http"
        if via and via.authorization:
            read_by_proxy = self._headers if self._proxy_may_answer else self._tunnel_headers
            read_by_proxy["Proxy-Authorization"] = via.authorization

        signing = one_or_more("secret", secret)
        self._standard = Standard(signing) if signing else None
        self._door = door
        self._limit_batches(batch_events, batch_bytes)
        self._reject_statuses = {
            checked_integer("each of reject_statuses", status, 400, 599)
            for status in reject_statuses
        }
        self._client: Client | None = None

        # An error page may quote the request, so these are masked in what is logged and stored.
        private = target.private + (via.private if via else [])
        private += [word for value in self._headers.values() for word in value.split()[-1:]]
        private += [each.strip().removeprefix("whsec_") for each in signing]
        private += [each.removeprefix("whsec_") for each in door.secrets] if door else []
        self._secrets = [text for text in private if len(text) >= MIN_SECRET_CHARACTERS]
        self._secrets += target.secrets + (via.secrets if via else [])
        self._secrets += self._headers.getall("Authorization", ())

    def _bytes_in_batch(self, event: Event) -> int | None:
        return len(event.body) + 1 if self._is_line(event) else None

    async def send(self, events: list[Event]) -> Failure | None:
        origin = events[0].origin
        url = below(self._url, origin.path, origin.query) if origin else self._url
        body, headers = self._request(events, url)
        method = origin.method if origin else "POST"
        self._client = self._client or Client(self._proxy, self._tunnel_headers)
        try:
            return self._classify(*await self._client.request(method, url, headers, body))
        except BrokenReply as broken:
            if broken.status is None:
                return Failure(FailureKind.DROPPED, f"no valid answer: {_cause(broken.__cause__)}")
            failure = self._classify(broken.status, {}, b"the rest of the reply is broken")
            # This is no rejection, since the unreadable headers may have held a Retry-After.
            if failure and failure.kind is FailureKind.REJECTED:
                return failure._replace(kind=FailureKind.FAILED)
            return failure
        except (aiohttp.ClientError, OSError) as error:
            through = " through the proxy" if self._proxy else ""
            return Failure(FailureKind.OUTAGE, f"cannot connect{through}: {_cause(error)}")

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    def _is_line(self, event: Event) -> bool:
        """Whether it can go in a batch. A batch would lose kept headers, such as a signature."""
        if self.batch_events == 1 or event.headers or event.origin:
            return False
        return is_json(event.content_type) and problem_with(event.body) is None

    def _request(self, events: list[Event], url: URL) -> tuple[bytes, CIMultiDict[str]]:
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
            if name.lower() not in _NOT_FROM_EVENTS:
                headers[name] = value
        origin = first.origin
        if not origin or origin.has_content_type:
            headers["Content-Type"] = content_type
        if origin:
            headers.update(self._as_sent(first, origin, url, headers))
        headers.update(self._headers)
        headers["Accept-Encoding"] = "identity"
        headers.setdefault("Idempotency-Key", key)
        if self._standard:
            headers.update(self._standard.sign(Message({"webhook-id": key}, body)))
        return body, headers

    def _as_sent(
        self, event: Event, origin: Origin, url: URL, headers: CIMultiDict[str]
    ) -> dict[str, str]:
        """The further headers of an event that came through a door."""
        further = {"Content-Encoding": origin.encoding} if origin.encoding else {}
        # The service knows its sender's retries by this key, which a new one would hide.
        further |= {n: v for n, v in event.headers.items() if n.lower() == "idempotency-key"}
        # Without that proof, anyone who can append could have an event signed.
        if (door := self._door) and door._scheme and origin.proof == door.sender:
            # The service verifies the query that it gets, which has the target's parameters too.
            query = url.raw_path.partition("?")[2]
            further |= door._scheme.sign(Message(headers, event.body, origin.path, query))
        return further

    def _classify(self, status: int, headers: Mapping[str, str], reply: bytes) -> Failure | None:
        if 200 <= status < 300:
            return None
        redirect = 300 <= status < 400
        text = "redirects are not followed" if redirect else reply.decode(errors="replace")
        error = f"HTTP {status}: {presentable(text, self._secrets)}".removesuffix(": ")
        wait_seconds = retry_after_seconds(headers, time.time())
        if self._proxy_may_answer and _is_a_proxys_error(status, headers):
            return Failure(FailureKind.OUTAGE, f"the proxy answered {error}", wait_seconds or 0.0)
        if wait_seconds is not None:  # "try later" is not "never", whatever the status
            return Failure(FailureKind.OUTAGE, error, wait_seconds)
        # A Retry-After whose value cannot be read still rules out a rejection.
        if status in self._reject_statuses and "Retry-After" not in headers:
            return Failure(FailureKind.REJECTED, error)
        return Failure(FailureKind.OUTAGE if status == 429 else FailureKind.FAILED, error)


def _is_a_proxys_error(status: int, headers: Mapping[str, str]) -> bool:
    """The downstream's own 502 also matches. That is safe, since an outage keeps the event."""
    return (
        status in _PROXY_STATUSES
        or "X-Squid-Error" in headers
        or _PROXY_STATUS_ERROR.search(headers.get("Proxy-Status", "")) is not None
    )


def retry_after_seconds(headers: Mapping[str, str], now: float) -> float | None:
    """What `Retry-After` asks for. A date is read against the reply's own `Date`."""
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


def _cause(error: BaseException | None) -> str:
    """Why a connection failed. aiohttp's own messages can quote the URL and the headers."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"HTTP {error.status}"
    if error and isinstance(error.__cause__, ssl.SSLError):
        return presentable(str(error.__cause__))
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return type(error).__name__


def _checked_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name):
            raise InvalidRequest("an outgoing header's name has a space, a colon or the like")
        if name.lower() in _RESERVED:
            raise InvalidRequest(f"the {name} header is the forwarder's to set")
        if not isinstance(value, str) or not value.isprintable():
            raise InvalidRequest(f"the {name} header must be one line of text")
    return CIMultiDict(headers)
