"""The tools over HTTP."""

import asyncio
import json

import pytest

from ars_adapter import TOOLS, ArsSettings
from reservoir import Limits
from reservoir.http import Access
from reservoir.http.accounts import AccountAccess
from tests.ars.harness import BY, contents, count
from tests.ars.serving import serving

CHECK_IN = {"role": "builder", "class": "flight", "item_id": "login", "provenance": BY}
ITEM = {"id": "login", "title": "Fix login", "provenance": BY}

# A tool, a body, and what the detail starts with.
BAD_CALLS = [
    ("board_upsert", ITEM | {"title": 7}, "title"),
    ("board_upsert", ITEM | {"id": "two\nlines"}, "id"),
    ("board_upsert", ITEM | {"priority": 2**63}, "priority"),
    ("board_upsert", ITEM | {"titel": "x"}, "'titel'"),
    ("board_upsert", ITEM | {"provenance": {}}, "provenance.actor"),
    ("board_upsert", {"id": "login", "title": "x"}, "provenance"),
    ("board_upsert", [ITEM], "arguments"),
    ("ars_session_checkin", CHECK_IN | {"class": "pilot"}, "class"),
    ("ars_log_append", {"type": "t", "data": float("nan"), "provenance": BY}, "data"),
    ("ars_log_append", b'{"type": "t", "data": 1e999, "provenance": {"actor": "a"}}', "data"),
    ("ars_log_read", {"limit": 1001}, "limit"),
    ("ars_log_read", {"after_seq": "3"}, "after_seq"),
    ("board_get", None, "id"),
    ("board_get", b'{"id": "a", "id": "b"}', "the body is not valid JSON: one object has 'id'"),
    ("board_get", b"id=login", "the body is not valid JSON"),
    ("board_get", b'{"id": "caf\xe9"}', "the body is not UTF-8"),
    ("board_get", b"[" * 100_000, "the body is nested too deeply"),
]


@pytest.fixture
def data(tmp_path):
    return tmp_path / "served"


@pytest.fixture
async def client(data, bucket):
    async with serving(data, bucket) as client:
        yield client


async def test_every_tool_is_listed_with_its_schema_and_has_a_route(client):
    listed = (await client.request("GET", "/v1/tools")).json()["tools"]
    assert {tool["name"]: (tool["noun"], tool["verb"], tool["schema"]) for tool in listed} == {
        name: (tool.noun, tool.verb, tool.schema) for name, tool in TOOLS.items()
    }
    for name in TOOLS:
        assert (await client.call(name, {"colour": 1})).json()["detail"].startswith("'colour'")
    for name in ("board_import", "parity_check"):
        assert (await client.call(name, {})).status == 404


async def test_values_come_back_exactly(client):
    result = {"big": 2**80, "text": "Zoë \0 \u2028 🙂", "long": "é" * 300_000, "none": None}
    run_id = (await client.ok("ars_task_run", prompt="Go", provenance=BY))["run_id"]
    outcome = {"run_id": run_id, "status": "succeeded", "result": result}
    await client.ok("ars_task_complete", **outcome, provenance=BY)
    assert (await client.ok("ars_task_result", run_id=run_id))["result"] == result


async def test_a_string_cut_inside_an_emoji_is_stored_with_a_replacement(client):
    body = json.dumps(ITEM | {"title": "\\ud83d 🙂\ud83d"}).encode()
    assert (await client.call("board_upsert", body)).status == 200
    assert (await client.ok("board_get", id="login"))["title"] == "\\ud83d 🙂\ufffd"


async def test_a_body_saved_by_a_windows_editor_reads_the_same(client):
    body = json.dumps(ITEM, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert (await client.call("board_upsert", body)).json()["title"] == "Fix login"


async def test_bad_arguments_get_a_400_that_names_the_field_and_change_nothing(client, data):
    async def send_all():
        for tool, body, field in BAD_CALLS:
            reply = await client.call(tool, body)
            assert (reply.status, reply.json()["reason"]) == (400, "invalid_request"), field
            assert reply.json()["detail"].startswith(field)
            assert reply.headers["Content-Type"] == "application/problem+json"

    await send_all()
    assert list(data.iterdir()) == []
    await client.ok("board_upsert", **ITEM)
    before = contents(data / "acme.db")
    await send_all()
    assert contents(data / "acme.db") == before


async def test_no_account_name_leaves_the_data_folder_or_the_key_prefix(client, tmp_path, bucket):
    names = ["..", ".", "%2e%2e", "..%2Fup", "%2Ftmp%2Fx", "a%2Fb", "a%5Cb", "a%00", "a%0A", "%FF"]
    names += ["Acme", "caf%C3%A9", "acme.db", "-rf", "_a", "%20", "a" * 64]
    for name in names:
        reply = await client.note(account=name)
        assert reply.status == 400, name
        assert reply.json()["detail"].startswith("account must be")
    for name in ("", "../up"):
        assert (await client.note(account=name)).status == 404
    assert list(tmp_path.rglob("*")) == [tmp_path / "served"]
    assert bucket.calls == []
    assert (await client.note(account="a" * 63)).status == 200


async def test_a_call_that_needs_a_record_makes_no_account(client, data):
    for tool, arguments in [
        ("board_list", {}),
        ("ars_session_heartbeat", {"session_id": "s", "provenance": BY}),
        ("ars_lease_release", {"lease_id": "l", "provenance": BY}),
        ("ars_task_run", {"prompt": "Go", "session_id": "s", "provenance": BY}),
        ("member_remove", {"id": "m", "provenance": BY}),
    ]:
        problem = (await client.call(tool, arguments)).json()
        assert (problem["status"], problem["detail"]) == (404, "there is no account acme here")
    assert list(data.iterdir()) == []


async def test_accounts_do_not_see_each_other(client):
    await client.ok("board_upsert", **ITEM)
    await client.note(account="other")
    assert (await client.call("board_get", {"id": "login"}, "other")).status == 404


async def test_of_many_first_check_ins_to_one_item_one_wins_and_the_rest_learn_who(client, data):
    replies = await asyncio.gather(
        *(client.call("ars_session_checkin", CHECK_IN) for _ in range(20))
    )
    won, *lost = sorted(replies, key=lambda reply: reply.status)
    assert won.status == 200
    assert {reply.status for reply in lost} == {409}
    assert all(won.json()["session_id"] in reply.json()["detail"] for reply in lost)
    assert count(data / "acme.db", "sessions") == 1


async def test_the_same_check_in_sent_twice_makes_one_session_and_one_lease(client, data):
    once = CHECK_IN | {"idempotency_key": "k"}
    first, second = await asyncio.gather(*(client.ok("ars_session_checkin", **once) for _ in "ab"))
    assert first == second
    assert count(data / "acme.db", "sessions") == count(data / "acme.db", "leases") == 1


async def test_a_result_that_is_out_of_reach_still_gives_its_status(client, bucket):
    run_id = (await client.ok("ars_task_run", prompt="Go", provenance=BY))["run_id"]
    await client.ok("ars_task_complete", run_id=run_id, status="succeeded", result=1, provenance=BY)
    await client.until("ars_mirror_lag_events", 0)
    bucket.down = True
    reply = await client.call("ars_task_result", {"run_id": run_id})
    assert (reply.status, reply.json()["run_status"]) == (503, "succeeded")
    assert reply.headers["Retry-After"]


async def test_a_field_at_the_limit_is_taken_and_one_past_it_is_a_413(data, bucket):
    async with serving(data, bucket, store=ArsSettings(max_body_bytes=100_000)) as client:
        await client.ok("ars_task_run", prompt="x" * 100_000, provenance=BY)
        for size, naming in ((100_001, "prompt"), (1024 * 1024, "body")):
            reply = await client.call("ars_task_run", {"prompt": "x" * size, "provenance": BY})
            assert reply.status == 413
            assert naming in reply.json()["detail"]
        assert count(data / "acme.db", "runs") == 1


async def test_the_consume_token_reads_and_only_the_operate_token_writes(data, bucket):
    access = Access(operate_token="operator", consume_token="reader")
    async with serving(data, bucket, access) as client:
        for token, write, read in [
            (None, 401, 401),
            ("guess", 401, 401),
            ("operator", 200, 200),
            ("reader", 403, 200),
        ]:
            assert (await client.call("board_upsert", ITEM, token=token)).status == write
            assert (await client.call("board_list", token=token)).status == read
            assert (await client.request("GET", "/metrics", token=token)).status == read
        for name, tool in TOOLS.items():
            assert ((await client.call(name, token="reader")).status == 403) == tool.writes
        assert (await client.request("GET", "/healthz")).status == 200


async def test_calls_are_counted_by_outcome_and_unknown_tools_add_no_series(client):
    await client.note()
    await client.call("ars_log_append", {})
    await client.call("made_up")
    for outcome, calls in {"ok": 1, "rejected": 1, "refused": 0}.items():
        labels = {"tool": "ars_log_append", "outcome": outcome}
        assert await client.metric("ars_tool_calls_total", **labels) == calls
    assert await client.metric("ars_tool_duration_seconds_count", kind="write") == 2
    assert b"made_up" not in (await client.request("GET", "/metrics")).body


async def test_an_accounts_token_opens_that_account_and_nothing_else(data, bucket):
    access = AccountAccess(account_tokens={"acme": ["old", "new"], "other": "foreign"})
    async with serving(data, bucket, access) as client:
        for token, status in {
            None: 401,
            "guess": 401,
            "foreign": 403,
            "old": 200,
            "new": 200,
        }.items():
            assert (await client.call("board_upsert", ITEM, token=token)).status == status
            assert (await client.call("board_list", token=token)).status == status
            ready = await client.request("GET", "/v1/accounts/acme/readyz", token=token)
            assert ready.status == status
        for name in TOOLS:
            assert (await client.call(name, account="other", token="new")).status == 403
        assert (await client.request("GET", "/metrics", token="new")).status == 403
        assert (await client.request("GET", "/v1/tools", token="new")).status == 200


async def test_a_fenced_account_says_so_in_its_readiness_and_the_servers(client, restored):
    async def statuses():
        paths = ("", "/v1/accounts/acme", "/v1/accounts/other", "/v1/accounts/absent")
        return [(await client.request("GET", f"{path}/readyz")).status for path in paths]

    await client.note()
    await client.note(account="other")
    await client.until("ars_mirror_lag_events", 0)
    assert await statuses() == [200, 200, 200, 404]
    restored()
    await client.note()
    await client.until("ars_fenced", 1)
    assert await statuses() == [503, 503, 200, 404]
    reply = await client.request("GET", "/readyz")
    assert (reply.json()["fenced"], reply.json()["not_ready"]) == (True, {"fenced": 1})
    assert b"acme" not in reply.body


async def test_an_account_that_refuses_writes_is_not_ready_until_it_drains(data, bucket):
    async with serving(data, bucket, limits=Limits(max_pending_rows=3)) as client:
        await client.note()
        await client.until("ars_mirror_lag_events", 0)
        bucket.down = True
        assert [(await client.note()).status for _ in range(5)][-1] == 503
        problem = (await client.request("GET", "/readyz")).json()
        assert (problem["reason"], problem["not_ready"]) == ("pending_rows", {"refusing": 1})
        bucket.down = False
        await client.until("ars_mirror_lag_events", 0)
        assert (await client.request("GET", "/readyz")).status == 200
