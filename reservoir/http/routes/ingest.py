"""The producers' routes: one event, or a batch."""

from dataclasses import dataclass
from functools import partial

from aiohttp import web

from reservoir.api.async_queue import AsyncStream
from reservoir.api.asynchronous import AsyncReservoir
from reservoir.http import json_bodies
from reservoir.http.body import BodyLimit
from reservoir.http.gate import Gate, Route
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.schemas import Accepted, BatchAccepted
from reservoir.model.batches import BYTES, JSON
from reservoir.model.errors import InvalidEvent, ReservoirError
from reservoir.model.events import NewEvent
from reservoir.senders.fields import is_json
from reservoir.senders.header_rules import KeptHeaders
from reservoir.senders.signatures import Standard


@dataclass(frozen=True, kw_only=True)
class _IngestRoute(Route):
    """A route whose limits are its stream's, which can change, and whose refusals count."""

    buffer: AsyncReservoir
    gate: Gate
    takes_batches: bool = False

    async def _body_limit(self, request: web.Request) -> BodyLimit:
        streams.check_query(self.buffer, request)
        if (name := streams.name_in(request)) in self.gate.settings.doors:
            detail = f"the stream {name} takes events only at its door, /in/{name}"
            raise ReservoirError("forbidden", detail, stream=name)
        limit = await streams.event_limit(self.buffer, name)
        if not self.takes_batches:
            return limit
        most = self.gate.settings.max_batch_bytes
        return limit._replace(max_bytes=most, reason="batch_too_large", setting="max_batch_bytes")

    def _refused(self, request: web.Request, error: ReservoirError) -> None:
        streams.count_refusal(self.buffer, streams.name_in(request), error)


class IngestRoutes:
    def __init__(self, buffer: AsyncReservoir, gate: Gate) -> None:
        self._buffer = buffer
        self._gate, settings = gate, gate.settings
        self._kept = KeptHeaders(settings.keep_headers) if settings.keep_headers else None
        # Idempotency-Key still works when `key_header` names a webhook's header.
        named = settings.key_header
        aliases = Standard.ID_HEADERS if named.lower() in Standard.ID_HEADERS else ()
        self._key_headers = dict.fromkeys([named, *aliases, "Idempotency-Key"])

    def routes(self) -> list[Route]:
        post = partial(_IngestRoute, "POST", role="ingest", buffer=self._buffer, gate=self._gate)
        return streams.for_every_stream(
            post("/v1/events", self._append),
            post("/v1/events/batch", self._append_batch, takes_batches=True),
        )

    async def _append(self, request: web.Request, body: bytes) -> web.Response:
        name = streams.name_in(request)
        try:
            key, headers = self._key(request), self._kept_headers(request)
            content_type = request.headers.get("Content-Type")
            if content_type != JSON:
                content_type = _content_type(request)
            if content_type == JSON or is_json(content_type):
                json_bodies.check_document(body)
        except ReservoirError as error:
            streams.count_refusal(self._buffer, name, error)
            raise
        receipt = await AsyncStream(self._buffer._async, name).append(
            body, key=key, content_type=content_type, headers=headers
        )
        return json_reply(Accepted(receipt.seq, receipt.duplicate), 202)

    async def _append_batch(self, request: web.Request, body: bytes) -> web.Response:
        stream = await streams.find(self._buffer, streams.name_in(request))
        try:
            key, headers = self._key(request), self._kept_headers(request)
            max_bytes = (await streams.event_limit(self._buffer, stream.name)).max_bytes
            max_events = self._gate.settings.max_batch_events
            bodies = json_bodies.split_batch(body, _content_type(request), max_events, max_bytes)
        except ReservoirError as error:
            streams.count_refusal(self._buffer, stream.name, error)
            raise
        events = [NewEvent(each, None, JSON, headers) for each in bodies] if headers else bodies
        receipts = await stream.append_many(events, key=key, content_type=JSON)
        first, last = receipts[0], receipts[-1]
        return json_reply(BatchAccepted(len(receipts), first.seq, last.seq, first.duplicate), 202)

    def _key(self, request: web.Request) -> str | None:
        for name in self._key_headers:
            if name in request.headers:
                if not (key := _header(request, name)):
                    raise InvalidEvent("invalid_event", f"the {name} header is empty")
                return key
        return None

    def _kept_headers(self, request: web.Request) -> dict[str, str] | None:
        if self._kept is None:
            return None
        names = self._kept.candidates(request.headers)
        return {name: _header(request, name) for name in names}


def _content_type(request: web.Request) -> str:
    sent = _header(request, "Content-Type") or BYTES
    # These two types are not counted in an event's size, but only when in lower case.
    return sent.lower() if sent.lower() in (JSON, BYTES) else sent


def _header(request: web.Request, name: str) -> str:
    value = ", ".join(request.headers.getall(name, ()))
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidEvent("invalid_event", f"the {name} header is not UTF-8") from None
    return value
