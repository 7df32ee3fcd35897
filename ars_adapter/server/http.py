"""The tools over HTTP, with the core's bearer tokens and its format for errors."""

import asyncio
import time
from dataclasses import replace
from functools import partial

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import generate_latest

from ars_adapter.model.errors import ObjectsFailed
from ars_adapter.model.json_values import parse_json
from ars_adapter.nouns.registry import TOOLS
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.metrics import ServerMetrics
from reservoir import ReservoirError
from reservoir.http import Access, Gate, HttpSettings, Route, problem_reply

_TOOLS_PATH = "/v1/accounts/{account}/tools/"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Beside its largest field, a request has other fields, and the escapes of JSON.
_REQUEST_BYTES_PER_BODY_BYTE = 2
_MIN_REQUEST_BYTES = 1024 * 1024
_LARGEST_REQUESTS_AT_ONCE = 4


def create_app(
    accounts: Accounts,
    access: Access | None = None,
    registry: CollectorRegistry | None = None,
    *,
    keep_alive_seconds: float | None = None,
) -> web.Application:
    """An application for `reservoir.http.listen`.

    Writes need the operate token. The consume token may read, and like the scrape token it may
    scrape the metrics.
    """
    max_request_bytes = max(
        _REQUEST_BYTES_PER_BODY_BYTE * accounts.settings.store.max_body_bytes, _MIN_REQUEST_BYTES
    )
    settings = HttpSettings(
        access=access or Access(), max_in_flight_bytes=_LARGEST_REQUESTS_AT_ONCE * max_request_bytes
    )
    if keep_alive_seconds is not None:
        settings = replace(settings, keep_alive_seconds=keep_alive_seconds)
    gate, registry = Gate(settings), registry or CollectorRegistry()
    registry.register(gate.collector("ars"))
    api = _Api(accounts, registry)
    tools = [
        Route(
            "POST",
            _TOOLS_PATH + name,
            partial(api.call, name),
            role="operate" if tool.writes else "consume",
            max_body_bytes=max_request_bytes if tool.writes else None,
        )
        for name, tool in TOOLS.items()
    ]
    return gate.app(
        [
            *tools,
            Route("POST", _TOOLS_PATH + "{tool}", api.no_such_tool, role="consume"),
            Route("GET", "/v1/tools", api.tools, role="consume"),
            Route("GET", "/metrics", api.metrics, role="consume", scrapable=True),
            Route("GET", "/healthz", api.health, role=None),
        ]
    )


class _Api:
    def __init__(self, accounts: Accounts, registry: CollectorRegistry) -> None:
        self._accounts = accounts
        self._registry = registry
        self._metrics = ServerMetrics(accounts, registry)

    async def call(self, tool: str, request: web.Request, body: bytes) -> web.Response:
        started, status = time.perf_counter(), 500
        try:
            reply = await self._answer(request.match_info["account"], tool, body)
            status = reply.status
            return reply
        finally:
            self._metrics.called(tool, status, time.perf_counter() - started)

    async def _answer(self, account: str, tool: str, body: bytes) -> web.Response:
        try:
            # The content type is ignored, since `curl -d` calls everything a form.
            arguments = parse_json(body, "the body") if body.strip() else {}
            return _json_reply(await self._accounts.call(account, tool, arguments))
        except ObjectsFailed as error:
            return problem_reply(error, **error.context)
        except ReservoirError as error:
            return problem_reply(error)

    async def no_such_tool(self, request: web.Request, body: bytes) -> web.Response:
        name = request.match_info["tool"]
        raise ReservoirError("not_found", f"there is no tool {name!a}; GET /v1/tools lists them")

    async def tools(self, request: web.Request, body: bytes) -> web.Response:
        facts = ("name", "noun", "verb", "writes", "description", "schema")
        tools = [{fact: getattr(tool, fact) for fact in facts} for tool in TOOLS.values()]
        return _json_reply({"tools": tools})

    async def metrics(self, request: web.Request, body: bytes) -> web.Response:
        await self._accounts.read_statuses()
        text = await asyncio.to_thread(generate_latest, self._registry)
        return web.Response(body=text, headers={"Content-Type": _METRICS_TYPE})

    async def health(self, request: web.Request, body: bytes) -> web.Response:
        return _json_reply({"status": "ok"})


def _json_reply(value: object) -> web.Response:
    headers = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}
    return web.Response(body=msgspec.json.encode(value), headers=headers)
