"""The operators' routes: redrive or purge dead letters, metrics and health."""

import asyncio

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import generate_latest

from reservoir.api.async_queue import AsyncStream
from reservoir.api.asynchronous import AsyncReservoir
from reservoir.api.dead_letters import why_left
from reservoir.http import schemas
from reservoir.http.gate import Route
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.schemas import Health, Mended, parse_body
from reservoir.model.errors import ReservoirError
from reservoir.model.streams import DEFAULT

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class OperateRoutes:
    def __init__(self, buffer: AsyncReservoir, registry: CollectorRegistry) -> None:
        self._buffer = buffer
        self._registry = registry

    def routes(self) -> list[Route]:
        return [
            *streams.for_every_stream(
                Route("POST", "/v1/dead-letters/redrive", self._redrive, role="operate"),
                Route("POST", "/v1/dead-letters/purge", self._purge, role="operate"),
            ),
            Route("GET", "/v1/capacity", self._capacity, role="operate"),
            Route("GET", f"{streams.PREFIX}/capacity", self._stream_capacity, role="operate"),
            Route("GET", "/metrics", self._metrics, role="operate", scrapable=True),
            Route("GET", "/healthz", self._health, role=None),
            Route("GET", "/readyz", self._readiness, role=None),
        ]

    async def _redrive(self, request: web.Request, body: bytes) -> web.Response:
        stream, asked = await self._stream(request), parse_body(body, schemas.Selection)
        count = await stream.redrive(asked.seqs, all=asked.all)
        if asked.all and (oldest := await stream.events(state="dead_letter", limit=1)):
            now = await stream.snapshot()
            return _mended(count, now.dead_letter_rows, why_left(oldest[0], now))
        return _mended_by_seq(count, asked.seqs)

    async def _purge(self, request: web.Request, body: bytes) -> web.Response:
        stream, asked = await self._stream(request), parse_body(body, schemas.Selection)
        return _mended_by_seq(await stream.purge(asked.seqs, all=asked.all), asked.seqs)

    async def _capacity(self, request: web.Request, body: bytes) -> web.Response:
        streams.check_query(self._buffer, request)
        return json_reply((await self._buffer.snapshot()).as_dict())

    async def _stream_capacity(self, request: web.Request, body: bytes) -> web.Response:
        stream = await self._stream(request)
        return json_reply((await stream.snapshot()).as_dict())

    async def _metrics(self, request: web.Request, body: bytes) -> web.Response:
        text = await asyncio.to_thread(generate_latest, self._registry)
        return web.Response(body=text, headers={"Content-Type": _METRICS_TYPE})

    async def _health(self, request: web.Request, body: bytes) -> web.Response:
        return json_reply(Health("ok"))

    async def _readiness(self, request: web.Request, body: bytes) -> web.Response:
        stream = await streams.find(self._buffer, request.query.get("stream") or DEFAULT)
        now = await stream.snapshot()
        if now.limiting is not None:
            detail = "new events are being refused"
            raise ReservoirError(now.limiting, detail, stream=now.limiting_stream)
        return json_reply(Health("ok"))

    async def _stream(self, request: web.Request) -> AsyncStream:
        return await streams.of_request(self._buffer, request)


def _mended_by_seq(count: int, seqs: list[int] | None) -> web.Response:
    why = ReservoirError("not_found", "the other seqs are not those of dead letters")
    why.action = "List the dead letters again."
    return _mended(count, len(set(seqs)) - count if seqs else 0, why)


def _mended(count: int, left: int, why: ReservoirError) -> web.Response:
    if not left:
        return json_reply(Mended(count))
    return json_reply(Mended(count, left, why.reason, why.detail, why.action))
