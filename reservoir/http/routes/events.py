"""The operators' routes that read events: search them, fetch one, or export them."""

import logging
import re
from collections.abc import AsyncIterator
from typing import cast

from aiohttp import web
from msgspec import UNSET
from msgspec.structs import asdict

from reservoir.api import finding
from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.http import schemas
from reservoir.http.gate import Gate, Route
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.schemas import EventPage, EventsQuery, parse_query
from reservoir.model.errors import ReservoirClosed, ReservoirError
from reservoir.model.events import Event, is_damaged
from reservoir.model.search import Filters
from reservoir.model.stored_event import StoredEvent

log = logging.getLogger("reservoir.http")

# After this many reads, a search replies with what it has, and with where to go on.
_MAX_READS = 64
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# A body is a stranger's bytes, and this origin holds the operator's token.
_NEVER_RUN = _PRIVATE | {
    "Content-Type": "application/octet-stream",
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class EventRoutes:
    def __init__(self, buffer: AsyncReservoir, gate: Gate) -> None:
        self._buffer = buffer
        self._engine = engine_of(buffer)
        self._gate = gate

    def routes(self) -> list[Route]:
        return streams.for_every_stream(
            Route("GET", "/v1/events", self._of_one_stream, role="operate"),
            Route("GET", "/v1/search", self._of_any_streams, role="operate"),
            Route("GET", "/v1/events/{seq}", self._one, role="operate"),
            Route("GET", "/v1/events/{seq}/body", self._body, role="operate"),
            Route("GET", "/v1/export", self._export, role="operate"),
        )

    async def _of_one_stream(self, request: web.Request, body: bytes) -> web.Response:
        return await self._page(request, (await streams.of_request(self._buffer, request)).name)

    async def _of_any_streams(self, request: web.Request, body: bytes) -> web.Response:
        return await self._page(request, await streams.one_or_all(self._buffer, request))

    async def _page(self, request: web.Request, stream: str | None) -> web.Response:
        asked = parse_query(request, EventsQuery)
        limit, room_bytes = min(asked.limit, schemas.MAX_REPLY_EVENTS), schemas.MAX_REPLY_BYTES
        filters = filters_in(asked, stream)
        # A plain listing has no empty page but the last, however far apart its events are.
        may_be_empty = not filters.keys().isdisjoint(("since", "until", "contains"))
        pages = finding.pages_for(self._engine, filters, asked.newest_first, limit)
        found: list[StoredEvent] = []
        reads, fronts = 0, set()
        async for page in self._buffer._async.stepping(pages):
            for event in page.events:
                room_bytes -= event.size if asked.bodies else event.size - len(event.body)
                if found and room_bytes < 0:
                    return _page_reply(asked, found, found[-1].seq)
                found.append(StoredEvent.of(event, with_body=asked.bodies))
                if len(found) == limit:
                    return _page_reply(asked, found, event.seq)
            fronts.add(page.reached)
            # It gets no further until every stream has been read, and they may be many.
            is_enough = (reads := reads + 1) >= _MAX_READS and len(fronts) > 1
            if is_enough and (found or may_be_empty) and not page.is_last:
                return _page_reply(asked, found, page.reached)
        return _page_reply(asked, found, found[-1].seq if found else None)

    async def _one(self, request: web.Request, body: bytes) -> web.Response:
        reply = json_reply(StoredEvent.of(await self._event(request)))
        reply.headers.update(_PRIVATE)
        return reply

    async def _body(self, request: web.Request, body: bytes) -> web.Response:
        event = await self._event(request)
        if is_damaged(event):
            raise ReservoirError("conflict", f"event {event.seq} is {event.error}")
        download = {"Content-Disposition": f'attachment; filename="event-{event.seq}.bin"'}
        return web.Response(body=event.body, headers=_NEVER_RUN | download)

    async def _event(self, request: web.Request) -> Event:
        stream, seq = await streams.one_or_all(self._buffer, request), request.match_info["seq"]
        if re.fullmatch("[0-9]{1,18}", seq):
            async for event in self._buffer.find(stream=stream, seqs=[int(seq)]):
                return event
        raise ReservoirError("not_found", "no event has that seq, or it is no longer kept")

    async def _export(self, request: web.Request, body: bytes) -> web.StreamResponse:
        stream = await streams.one_or_all(self._buffer, request)
        filters = filters_in(parse_query(request, schemas.FilterQuery), stream)
        pages = finding.exported(finding.pages_for(self._engine, filters))
        reply = web.StreamResponse(headers=_PRIVATE | {"Content-Type": "application/x-ndjson"})
        try:
            if request.method != "HEAD":
                await self._send(request, reply, self._buffer._async.stepping(pages))
        except ConnectionError:
            pass  # the client has gone
        except ReservoirError as error:
            if not reply.prepared:
                raise
            # The status has gone out. Only a body that breaks off can still say that it failed.
            log.warning("an export was cut short: %s", error)
            if request.transport:
                request.transport.close()
        return reply

    async def _send(
        self, request: web.Request, reply: web.StreamResponse, pages: AsyncIterator[list[bytes]]
    ) -> None:
        async for lines in pages:
            if self._gate.closing:
                raise ReservoirClosed("the server is shutting down")
            await reply.prepare(request)
            await reply.write(b"".join(lines))


def filters_in(asked: schemas.FilterQuery | schemas.ReplayRequest, stream: str | None) -> Filters:
    given = {n: v for n, v in asdict(asked).items() if n in Filters.__annotations__}
    return cast(Filters, {n: v for n, v in given.items() if v is not UNSET} | {"stream": stream})


def _page_reply(asked: EventsQuery, events: list[StoredEvent], reached: int | None) -> web.Response:
    page = EventPage(events, None, reached) if asked.newest_first else EventPage(events, reached)
    reply = json_reply(page)
    reply.headers.update(_PRIVATE)
    return reply
