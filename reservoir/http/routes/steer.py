"""The operators' routes that steer: replay, import, pause and resume, and the limits."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from reservoir.api import restoring
from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.api.restoring import Done
from reservoir.http import schemas
from reservoir.http.gate import Gate, Route
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.routes.events import filters_in
from reservoir.http.schemas import parse_body, parse_query
from reservoir.model.errors import InvalidRequest, ReservoirClosed, ReservoirError, Unfinished
from reservoir.model.limits import Limits, Retention
from reservoir.model.snapshot import Figures

Stored = TypeVar("Stored", Limits, Retention)


class SteerRoutes:
    def __init__(self, buffer: AsyncReservoir, gate: Gate) -> None:
        self._buffer = buffer
        self._engine = engine_of(buffer)
        self._gate = gate

    def routes(self) -> list[Route]:
        route = partial(Route, role="operate")
        most = self._gate.settings.max_batch_bytes
        return [
            *streams.for_every_stream(
                route("POST", "/v1/replay", self._replay),
                route("POST", "/v1/pause", partial(self._set_pause, True)),
                route("POST", "/v1/resume", partial(self._set_pause, False)),
                route("GET", "/v1/limits", self._limits),
                route("POST", "/v1/limits", self._set_limits),
            ),
            route("POST", "/v1/import", self._import, max_body_bytes=most),
        ]

    async def _replay(self, request: web.Request, body: bytes) -> web.Response:
        stream = await streams.one_or_all(self._buffer, request)
        filters = filters_in(parse_body(body, schemas.ReplayRequest), stream)
        done, why = await self._run(restoring.replay(self._engine, filters, 0))
        why = why or restoring.shortfall(done, filters)
        return json_reply(schemas.ReplayReply(**asdict(done), **_outcome(why)))

    async def _import(self, request: web.Request, body: bytes) -> web.Response:
        trust = parse_query(request, schemas.ImportQuery).trust
        if trust and "operate" in self._gate._open_roles():
            # A trusted import keeps each event's claim to have passed a door, so the forwarder
            # signs it as that sender. With no token, any local program could forge such an event.
            raise ReservoirError("forbidden", "trust needs the operate token, and none is set")
        steps = restoring.import_events(self._engine, [body], trust, 0, create=False)
        done, why = await self._run(steps)
        return json_reply(schemas.ImportReply(**asdict(done), **_outcome(why)))

    async def _run(self, steps: Iterator[Done]) -> tuple[Done, ReservoirError | None]:
        """How far the steps got, and the error that stopped them after some events were stored.

        That error goes in a 200 reply: a client that retried an error status would repeat the work.
        """
        try:
            async for done in self._buffer._async.stepping(steps):
                if self._gate.closing:
                    return done, ReservoirClosed("the server is shutting down")
        except Unfinished as error:
            return error.done, error
        return done, None

    async def _set_pause(self, is_paused: bool, request: web.Request, body: bytes) -> web.Response:
        stream = await streams.one_or_all(self._buffer, request)
        change = self._buffer.pause if is_paused else self._buffer.resume
        await change(parse_body(body, schemas.PauseRequest).flow, stream=stream)
        terms = self._engine.store.terms.values()
        ingress = sorted(each.name for each in terms if each.ingress_paused_at)
        delivery = sorted(each.name for each in terms if each.delivery_paused_at)
        return json_reply(schemas.Paused(ingress, delivery))

    async def _limits(self, request: web.Request, body: bytes) -> web.Response:
        name = await streams.one_or_all(self._buffer, request)
        subject = await streams.find(self._buffer, name) if name else self._buffer
        now: Figures = await subject.snapshot()
        return json_reply(schemas.StoredLimits(now.limits, now.retention, now.compression))

    async def _set_limits(self, request: web.Request, body: bytes) -> web.Response:
        name = await streams.one_or_all(self._buffer, request)
        asked = parse_body(body, schemas.LimitsRequest)
        change = partial(self._buffer.stream, name, create=False) if name else None
        await (change or self._buffer.set_limits)(
            limits=_named(Limits, asked.limits),
            retention=_named(Retention, asked.retention),
            compression=asked.compression,
        )
        return await self._limits(request, body)


def _outcome(why: ReservoirError | None) -> dict[str, Any]:
    if why is None:
        return {"complete": True}
    return {"complete": False, "reason": why.reason, "detail": why.detail, "action": why.action}


def _named(kind: type[Stored], values: dict[str, Any]) -> Stored:
    known = [each.name for each in fields(kind)]
    if unknown := values.keys() - known:
        raise InvalidRequest(f"in the body: {min(unknown)!r} is not among {', '.join(known)}")
    return kind(**values)
