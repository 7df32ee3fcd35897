"""The tools over MCP's Streamable HTTP."""

import json
import sys

import pytest

from ars_adapter import TOOLS, ArsSettings
from reservoir.http.accounts import AccountAccess
from tests.ars.harness import BY
from tests.ars.mcp_client import answer, over_http, sdk
from tests.ars.serving import serving

ITEM = {"id": "login", "title": "Fix login", "provenance": BY}
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


@pytest.fixture
async def client(tmp_path, bucket):
    async with serving(tmp_path / "served", bucket) as client:
        yield client


async def post(client, arguments=ITEM, account="acme", token=None, **headers):
    sdk()
    call = {"name": "board_upsert", "arguments": arguments}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    path = f"/v1/accounts/{account}/mcp"
    return await client.request(
        "POST", path, body.replace("TITLE", "title"), token, HEADERS | headers
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_old_and_new_clients_get_the_registrys_tools_and_exact_values(client, mode):
    async with over_http(client.url, mode=mode) as agent:
        assert {
            tool.name: (tool.description, tool.input_schema, tool.annotations.read_only_hint)
            for tool in (await agent.list_tools()).tools
        } == {
            name: (tool.description, tool.schema, not tool.writes) for name, tool in TOOLS.items()
        }
        result = {"big": 2**80, "text": "Zoë \0 \u2028 🙂", "long": "é" * 300_000, "none": None}
        run = {
            "run_id": (await answer(agent, "ars_task_run", prompt="Go", provenance=BY))["run_id"]
        }
        await answer(
            agent, "ars_task_complete", **run, status="succeeded", result=result, provenance=BY
        )
        assert (await answer(agent, "ars_task_result", **run))["result"] == result
    assert await client.metric("ars_tool_calls_total", tool="ars_task_run", outcome="ok") == 1


async def test_an_error_is_a_tool_error_with_all_that_plain_http_says(client):
    await client.note()
    async with over_http(client.url) as agent:
        for tool, arguments in [
            ("board_get", {"id": "none"}),
            ("board_upsert", ITEM | {"title": 7}),
        ]:
            problem = await answer(agent, tool, is_error=True, **arguments)
            assert problem == (await client.call(tool, arguments)).json()
            assert "fenced" not in problem
        assert (await answer(agent, "made_up", is_error=True))["reason"] == "not_found"


async def test_a_fenced_refusal_says_so_both_ways(client, restored):
    await client.note()
    await client.until("ars_mirror_lag_events", 0)
    restored()
    await client.note()
    await client.until("ars_fenced", 1)
    async with over_http(client.url) as agent:
        problem = await answer(agent, "board_upsert", is_error=True, **ITEM)
    assert (problem["reason"], problem["fenced"]) == ("conflict", True)
    assert problem == (await client.call("board_upsert", ITEM)).json()


async def test_each_token_can_do_what_it_can_over_plain_http(tmp_path, bucket):
    access = AccountAccess(
        consume_token="reader", account_tokens={"acme": "own", "other": "foreign"}
    )
    async with serving(tmp_path / "served", bucket, access) as client:
        for token, status in {None: 401, "guess": 401, "foreign": 403, "own": 200}.items():
            assert (await post(client, token=token)).status == status
        async with over_http(client.url, token="reader") as agent:
            listed = {tool.name for tool in (await agent.list_tools()).tools}
            assert listed == {name for name, tool in TOOLS.items() if not tool.writes}
            problem = await answer(agent, "board_upsert", is_error=True, **ITEM | {"title": "No"})
            assert problem["reason"] == "forbidden"
            assert (await answer(agent, "board_get", id="login"))["title"] == "Fix login"


async def test_the_gate_and_the_rules_for_json_hold_as_on_other_routes(tmp_path, bucket):
    async with serving(
        tmp_path / "served", bucket, store=ArsSettings(max_body_bytes=9999)
    ) as client:
        assert (await post(client, Origin="https://pages.example")).status == 403
        assert (await post(client, Host="pages.example")).status == 403
        assert (await post(client, ITEM | {"title": "x" * 2**20})).status == 413
        assert (await post(client, account="Acme")).status == 400
        assert "'title' twice" in (await post(client, ITEM | {"TITLE": "x"})).json()["detail"]
        assert (await client.request("GET", "/v1/accounts/acme/mcp")).status == 405
        assert list((tmp_path / "served").iterdir()) == []
        reply = await post(client, ITEM | {"title": "🙂\ud83d"})
        assert reply.json()["result"]["structuredContent"]["title"] == "🙂\ufffd"
        assert "Mcp-Session-Id" not in reply.headers


async def test_without_the_extra_the_route_says_how_to_install_it(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "ars_adapter.server.mcp.tools", raising=False)
    reply = await client.request("POST", "/v1/accounts/acme/mcp", b"{}")
    assert reply.status == 501
    assert "ingress-reservoir[mcp]" in reply.json()["detail"]
    assert (await client.note()).status == 200
