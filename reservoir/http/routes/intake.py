"""A route that appends: the ingest routes and the doors.

Its rules do no I/O. They go from a head to `Terms`, and from the body to a `Verdict`, or raise a
refusal. aiohttp's handler is here, and the fast lane (`http/lane.py`) calls the same rules.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web
from msgspec import Struct

from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.engine.writer import result
from reservoir.http.body import BodyLimit
from reservoir.http.gate import Route
from reservoir.http.head import Head
from reservoir.http.routes import streams
from reservoir.model.batches import Batch
from reservoir.model.errors import ReservoirError
from reservoir.model.events import Receipt
from reservoir.senders.reception import Reply


class Verdict(Struct):
    """What to store, and what to answer once it is on disk. A handshake stores nothing."""

    batch: Batch | None
    reply: Callable[[list[Receipt]], Reply]


class Terms(Struct):
    """How the body will be judged. The head settles that, though a reload may come between them."""

    limit: BodyLimit
    examine: Callable[[Head, bytes], Verdict]
    # A larger body is examined in a thread, since the event loop serves every other sender too.
    on_loop_bytes: float = float("inf")


_TERMS = web.RequestKey("terms", Terms)


@dataclass(frozen=True, kw_only=True)
class Intake(Route):
    """`check_head` refuses all that can be refused before the body is read."""

    handler: Callable[[web.Request, bytes], Awaitable[web.StreamResponse]] = field(init=False)
    buffer: AsyncReservoir
    check_head: Callable[[Head], Terms]

    def __post_init__(self) -> None:
        object.__setattr__(self, "handler", self._handle)

    def store(self, batch: Batch) -> asyncio.Future[list[Receipt] | Exception]:
        outcome: asyncio.Future[list[Receipt] | Exception] = self.buffer._async.append(batch, 0)
        return outcome

    async def _body_limit(self, request: web.Request) -> BodyLimit:
        while True:
            try:
                terms = request[_TERMS] = self.check_head(request)
                return terms.limit
            except streams.UnseenStream:
                await streams.find(self.buffer, streams.name_in(request))

    async def _handle(self, request: web.Request, body: bytes) -> web.Response:
        terms = request[_TERMS]
        if len(body) > terms.on_loop_bytes:
            verdict = await asyncio.to_thread(terms.examine, request, body)
        else:
            verdict = terms.examine(request, body)
        reply = verdict.reply(result(await self.store(verdict.batch)) if verdict.batch else [])
        return web.Response(status=reply.status, headers=reply.headers, body=reply.body)

    def _refused(self, head: Head, error: ReservoirError) -> None:
        engine, name = engine_of(self.buffer), streams.name_in(head)
        if name in engine.store.terms:  # or a client could make up names without end
            engine.tally.refused(error, name)
