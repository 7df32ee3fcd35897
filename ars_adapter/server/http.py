"""The tools over plain HTTP and MCP, with the core's bearer tokens and its format for errors."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import generate_latest

from ars_adapter.model.errors import Fenced
from ars_adapter.model.json_values import parse_json
from ars_adapter.model.replies import Reply
from ars_adapter.model.settings import check_account
from ars_adapter.nouns.registry import TOOLS
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.calls import facts_of, max_request_bytes
from ars_adapter.server.mcp import require_sdk
from ars_adapter.server.metrics import ServerMetrics
from reservoir import ReservoirError
from reservoir.http import Access, Gate, HttpSettings, Route, problem_reply
from reservoir.http.accounts import AccountRoute, may_operate

_ACCOUNT_PATH = "/v1/accounts/{account}"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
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
    scrape the metrics. An account's token may call every tool of that account.
    """
    max_bytes = max_request_bytes(accounts.settings.store)
    settings = HttpSettings(
        access=access or Access(), max_in_flight_bytes=_LARGEST_REQUESTS_AT_ONCE * max_bytes
    )
    if keep_alive_seconds is not None:
        settings = replace(settings, keep_alive_seconds=keep_alive_seconds)
    gate, registry = Gate(settings), registry or CollectorRegistry()
    registry.register(gate.collector("ars"))
    api = _Api(accounts, registry, gate)
    route = partial(AccountRoute, role="consume")
    tools = [
        route(
            "POST",
            f"{_ACCOUNT_PATH}/tools/{name}",
            partial(api.call, name),
            role="operate" if tool.writes else "consume",
            max_body_bytes=max_bytes if tool.writes else None,
        )
        for name, tool in TOOLS.items()
    ]
    return gate.app(
        [
            *tools,
            route("POST", _ACCOUNT_PATH + "/tools/{tool}", api.no_such_tool),
            route("POST", f"{_ACCOUNT_PATH}/mcp", api.mcp, max_body_bytes=max_bytes),
            route("GET", "/v1/tools", api.tools),
            Route("GET", "/metrics", api.metrics, role="consume", scrapable=True),
            Route("GET", "/healthz", api.health, role=None),
            Route("GET", "/readyz", api.readiness, role=None),
            route("GET", f"{_ACCOUNT_PATH}/readyz", api.account_readiness, scrapable=True),
        ]
    )


class _Api:
    def __init__(self, accounts: Accounts, registry: CollectorRegistry, gate: Gate) -> None:
        self._accounts = accounts
        self._registry = registry
        self._metrics = ServerMetrics(accounts, registry)
        self._gate = gate
        self._has_sdk = False

    async def call(self, tool: str, request: web.Request, body: bytes) -> web.Response:
        def arguments() -> Any:
            # The content type is ignored, since `curl -d` calls everything a form.
            return parse_json(body, "the body") if body.strip() else {}

        try:
            return _json_reply(await self._counted(request.match_info["account"], tool, arguments))
        except ReservoirError as error:
            return problem_reply(error, **facts_of(error))

    async def mcp(self, request: web.Request, body: bytes) -> web.Response:
        account = check_account(request.match_info["account"])
        if not self._has_sdk:
            # The import takes a second or more, for which no other request should wait.
            await asyncio.to_thread(require_sdk)
            self._has_sdk = True
        from ars_adapter.server.mcp import streamable_http, tools

        async def call(tool: str, arguments: Any) -> Reply:
            return await self._counted(account, tool, lambda: arguments)

        server = tools.server_for(call, may_write=may_operate(self._gate, request))
        return await streamable_http.answer(server, request, body)

    async def _counted(self, account: str, tool: str, arguments: Callable[[], Any]) -> Reply:
        started, status, given = time.perf_counter(), 500, None
        try:
            reply = await self._accounts.call(account, tool, given := arguments())
            status = 200
            return reply
        except ReservoirError as error:
            status = error.status
            raise
        finally:
            self._metrics.called(tool, given, status, time.perf_counter() - started)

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

    async def readiness(self, request: web.Request, body: bytes) -> web.Response:
        """It needs no token, so it names no account."""
        return self._readiness_reply(await self._accounts.not_ready())

    async def account_readiness(self, request: web.Request, body: bytes) -> web.Response:
        account = request.match_info["account"]
        not_ready = await self._accounts.not_ready(account)
        if account not in self._accounts.tenants:
            # A server that waits for a restore must not draw the account's agents to it.
            raise ReservoirError("not_found", f"there is no account {account} here")
        return self._readiness_reply(not_ready)

    def _readiness_reply(self, not_ready: dict[str, str]) -> web.Response:
        if not not_ready:
            return _json_reply({"status": "ok"})
        counts = Counter(sorted(not_ready.values()))
        listed = ", ".join(f"{count} {why}" for why, count in counts.items())
        detail = f"accounts that take no writes: {listed}"
        account, why = min(not_ready.items(), key=lambda item: item[1])
        error: ReservoirError
        if why == "fenced":
            error = Fenced(detail)
        else:
            tenant = self._accounts.tenants.get(account)
            limiting = tenant.status.outbox.limiting if tenant and tenant.status else None
            reason = "closed" if why == "stopping" else limiting or "storage_io"
            error = ReservoirError(reason, detail)
        error.status = 503
        return problem_reply(error, not_ready=counts, **facts_of(error))


def _json_reply(value: object) -> web.Response:
    headers = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}
    return web.Response(body=msgspec.json.encode(value), headers=headers)
