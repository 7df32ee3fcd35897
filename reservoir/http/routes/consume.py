"""The consumers' routes: claim events, then settle them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web
from msgspec import UNSET

from reservoir.api.asynchronous import AsyncReservoir
from reservoir.http import claim_tokens, schemas
from reservoir.http.connection import should_not_wait
from reservoir.http.gate import Gate, Route
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.schemas import Claim, Count, parse_body
from reservoir.model.errors import LeaseLost
from reservoir.model.events import Lease
from reservoir.model.stored_event import StoredEvent

# A waiting claim checks this often whether its client has gone or the server is stopping.
_WAIT_SLICE_SECONDS = 0.25
_MAX_REMEMBERED_CLAIMS = 10_000


class ConsumeRoutes:
    def __init__(self, buffer: AsyncReservoir, gate: Gate) -> None:
        self._buffer = buffer
        self._gate = gate
        self._handed_back = _HandedBack()

    def routes(self) -> list[Route]:
        return [
            *streams.for_every_stream(Route("POST", "/v1/claims", self._claim, role="consume")),
            Route("POST", "/v1/claims/{token}/ack", self._ack, role="consume"),
            Route("POST", "/v1/claims/{token}/retry", self._retry, role="consume"),
            Route("POST", "/v1/claims/{token}/dead-letter", self._dead_letter, role="consume"),
            Route("POST", "/v1/claims/{token}/extend", self._extend, role="consume"),
        ]

    async def _claim(self, request: web.Request, body: bytes) -> web.Response:
        stream = await streams.of_request(self._buffer, request)
        asked = parse_body(body, schemas.ClaimRequest)
        claim = partial(
            stream.claim,
            min(asked.limit, schemas.MAX_REPLY_EVENTS),
            lease_seconds=asked.lease_seconds,
            max_bytes=schemas.MAX_REPLY_BYTES,
        )
        deadline = time.monotonic() + asked.wait_seconds
        with self._buffer._async.listening(stream.name) as changed:
            events = await claim()
            gone = request.transport is None
            while not events and (left_seconds := deadline - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), min(left_seconds, _WAIT_SLICE_SECONDS))
                if changed.is_set():
                    changed.clear()
                    events = await claim()
                # A client that left looks the same as one that only shut its sending side. Before
                # any wait, assume that it still listens. After a wait, assume that it has left.
                if (gone := should_not_wait(request)) or self._gate.closing:
                    break
        if events and gone:
            await self._buffer.retry(events)
            events = []
        if not events:
            return json_reply(Claim(None, []))
        assert events[0].token is not None
        token = claim_tokens.pack(stream.name, events[0].token, (event.seq for event in events))
        return json_reply(Claim(token, [StoredEvent.of(event) for event in events]))

    async def _ack(self, request: web.Request, body: bytes) -> web.Response:
        return await self._settle(request, parse_body(body, schemas.AckRequest), self._buffer.ack)

    async def _retry(self, request: web.Request, body: bytes) -> web.Response:
        asked = parse_body(body, schemas.RetryRequest)
        retry = partial(self._buffer.retry, delay_seconds=asked.delay_seconds, error=asked.error)
        return await self._settle(request, asked, retry, hands_back=True)

    async def _dead_letter(self, request: web.Request, body: bytes) -> web.Response:
        asked = parse_body(body, schemas.DeadLetterRequest)
        dead_letter = partial(self._buffer.dead_letter, error=asked.error)
        return await self._settle(request, asked, dead_letter, hands_back=True)

    async def _extend(self, request: web.Request, body: bytes) -> web.Response:
        asked = parse_body(body, schemas.ExtendRequest)
        extend = partial(self._buffer.extend, lease_seconds=asked.lease_seconds)
        return await self._settle(request, asked, extend)

    async def _settle(
        self,
        request: web.Request,
        asked: schemas.AckRequest,
        settle: Callable[[list[Lease]], Awaitable[int]],
        *,
        hands_back: bool = False,
    ) -> web.Response:
        stream, token, claimed = claim_tokens.unpack(request.match_info["token"])
        if asked.seqs is UNSET:
            seqs = set(claimed) - self._handed_back.among(token, claimed)
        else:
            seqs = set(asked.seqs)
        lost = seqs.difference(claimed)
        count = 0
        try:
            count = await settle([Lease(seq, token, stream) for seq in claimed if seq in seqs])
        except LeaseLost as error:
            lost.update(error.seqs)
        if hands_back and asked.seqs is not UNSET:
            self._handed_back.add(token, claimed, seqs - lost)
        if lost:
            raise LeaseLost(lost)
        return json_reply(Count(count))


class _HandedBack:
    """Remembers which events a claim has retried or dead-lettered by seq.

    Settling "the whole claim" must leave them out: once another claim takes one, the database sees
    it as a lost lease. Forgetting costs only a needless 409, since the rest is still settled.
    """

    def __init__(self) -> None:
        # By token: a bit for each position in the claim.
        self._bits: OrderedDict[int, int] = OrderedDict()

    def add(self, token: int, claimed: list[int], seqs: set[int]) -> None:
        bits = sum(1 << index for index, seq in enumerate(claimed) if seq in seqs)
        self._bits[token] = self._bits.get(token, 0) | bits
        if len(self._bits) > _MAX_REMEMBERED_CLAIMS:
            self._bits.popitem(last=False)

    def among(self, token: int, claimed: list[int]) -> set[int]:
        if not (bits := self._bits.get(token)):
            return set()
        return {seq for index, seq in enumerate(claimed) if bits >> index & 1}
