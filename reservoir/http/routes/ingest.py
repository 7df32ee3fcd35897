"""The producers' routes: one event, or a batch."""

from functools import partial

from msgspec.structs import replace

from reservoir.api.asynchronous import AsyncReservoir
from reservoir.http import json_bodies
from reservoir.http.gate import Gate, Route
from reservoir.http.head import Head
from reservoir.http.replies import as_json
from reservoir.http.routes import streams
from reservoir.http.routes.intake import Intake, Terms, Verdict
from reservoir.http.schemas import Accepted, BatchAccepted
from reservoir.model import batches
from reservoir.model.batches import BYTES, JSON
from reservoir.model.errors import InvalidEvent, ReservoirError
from reservoir.model.events import NewEvent, Receipt
from reservoir.senders.fields import is_json
from reservoir.senders.header_rules import KeptHeaders
from reservoir.senders.reception import Reply
from reservoir.senders.signatures import Standard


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
        post = partial(Intake, "POST", role="ingest", buffer=self._buffer)
        return streams.for_every_stream(
            post("/v1/events", check_head=self._event_terms),
            post("/v1/events/batch", check_head=self._batch_terms),
        )

    def _event_terms(self, head: Head) -> Terms:
        streams.check_query(self._buffer, head)
        if (name := streams.name_in(head)) in self._gate.settings.doors:
            detail = f"the stream {name} takes events only at its door, /in/{name}"
            raise ReservoirError("forbidden", detail, stream=name)
        return Terms(streams.event_limit(self._buffer, name), self._examine_event)

    def _batch_terms(self, head: Head) -> Terms:
        each, most = self._event_terms(head).limit, self._gate.settings.max_batch_bytes
        whole = replace(each, max_bytes=most, reason="batch_too_large", setting="max_batch_bytes")
        return Terms(whole, partial(self._examine_batch, each.max_bytes))

    def _examine_event(self, head: Head, body: bytes) -> Verdict:
        key, headers = self._key(head), self._kept_headers(head)
        content_type = head.headers.get("Content-Type")
        if content_type != JSON:
            content_type = _content_type(head)
        if content_type == JSON or is_json(content_type):
            json_bodies.check_document(body)
        batch = batches.one(streams.name_in(head), body, key, content_type, headers)
        return Verdict(batch, _accepted)

    def _examine_batch(self, max_event_bytes: int, head: Head, body: bytes) -> Verdict:
        key, headers = self._key(head), self._kept_headers(head)
        max_events = self._gate.settings.max_batch_events
        bodies = json_bodies.split_batch(body, _content_type(head), max_events, max_event_bytes)
        events = [NewEvent(each, None, JSON, headers) for each in bodies] if headers else bodies
        return Verdict(batches.many(streams.name_in(head), events, key, JSON), _batch_accepted)

    def _key(self, head: Head) -> str | None:
        for name in self._key_headers:
            if name in head.headers:
                if not (key := _header(head, name)):
                    raise InvalidEvent("invalid_event", f"the {name} header is empty")
                return key
        return None

    def _kept_headers(self, head: Head) -> dict[str, str] | None:
        if self._kept is None:
            return None
        return {name: _utf8(name, value) for name, value in self._kept.among(head.headers).items()}


def _accepted(receipts: list[Receipt]) -> Reply:
    return as_json(Accepted(receipts[0].seq, receipts[0].duplicate), 202)


def _batch_accepted(receipts: list[Receipt]) -> Reply:
    first, last = receipts[0], receipts[-1]
    return as_json(BatchAccepted(len(receipts), first.seq, last.seq, first.duplicate), 202)


def _content_type(head: Head) -> str:
    sent = _header(head, "Content-Type") or BYTES
    # These two types are not counted in an event's size, but only when in lower case.
    return sent.lower() if sent.lower() in (JSON, BYTES) else sent


def _header(head: Head, name: str) -> str:
    return _utf8(name, ", ".join(head.headers.getall(name, ())))


def _utf8(name: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidEvent("invalid_event", f"the {name} header is not UTF-8") from None
    return value
