"""Named streams over HTTP."""

import asyncio

import pytest

from reservoir import Limits, Reservoir
from reservoir.api.asynchronous import engine_of
from reservoir.http import Access, HttpSettings
from reservoir.storage.store import Store
from tests.http.client import LINES
from tests.http.test_connections import EXPECT, hold_appends

pytestmark = pytest.mark.usefixtures("both_ways")

ORDERS = "/v1/streams/orders"
ROUTES = [
    ("POST", "events", b"1"),
    ("POST", "events/batch", b"1"),
    ("POST", "claims", None),
    ("POST", "dead-letters/redrive", {"all": True}),
    ("POST", "dead-letters/purge", {"all": True}),
    ("GET", "events", None),
    ("GET", "capacity", None),
]


async def refusals(server, name):
    replies = [await server.request(m, f"/v1/streams/{name}/{p}", body) for m, p, body in ROUTES]
    return {reply.refusal for reply in [*replies, await server.get(f"/readyz?stream={name}")]}


async def test_a_stream_has_every_route_and_keeps_its_events_to_itself(server):
    await server.buffer.stream("orders")
    await server.append(b"other", {"Idempotency-Key": "k"})
    assert (await server.post(f"{ORDERS}/events", b"1", {"Idempotency-Key": "k"})).status == 202
    assert (await server.post(f"{ORDERS}/events/batch", b"2\n3", LINES)).json["count"] == 2

    claim = (await server.post(f"{ORDERS}/claims", {"limit": 9})).json
    assert [(e["stream"], e["body"]) for e in claim["events"]] == [("orders", n) for n in "123"]
    assert (await server.settle(claim, "dead-letter", seqs=[3, 4])).json == {"count": 2}
    assert (await server.settle(claim, "ack")).json == {"count": 1}

    assert (await server.post("/v1/dead-letters/purge", {"all": True})).json == {"count": 0}
    assert (await server.post(f"{ORDERS}/dead-letters/purge", {"seqs": [3]})).json == {"count": 1}
    assert (await server.post(f"{ORDERS}/dead-letters/redrive", {"all": True})).json == {"count": 1}
    listed = (await server.get(f"{ORDERS}/events")).json["events"]
    assert [(e["body"], e["state"]) for e in listed] == [("1", "delivered"), ("3", "pending")]
    assert (await server.get(f"{ORDERS}/capacity")).json["pending_rows"] == 1
    assert (await server.get("/v1/capacity")).json["pending_rows"] == 2
    assert (await server.get("/v1/streams/default/events")).json["events"][0]["body"] == "other"


@pytest.mark.parametrize("name", ["orders", "Orders", "%FF", "a" * 64, "%3Cb%3E"])
async def test_no_request_makes_a_stream(server, name):
    assert await refusals(server, name) == {(404, "not_found")}
    assert list((await server.buffer.snapshot()).streams) == ["default"]


async def test_a_stream_named_in_the_query_is_not_taken_for_the_default(server):
    assert (await server.post("/v1/events?stream=orders", b"1")).status == 202  # a sender's own
    await server.buffer.dead_letter(await server.buffer.claim(), error="no")
    await server.buffer.stream("orders")
    for method, path, body in ROUTES:
        reply = await server.request(method, f"/v1/{path}?stream=orders", body)
        assert reply.refusal == (400, "invalid_request")
        assert f"{ORDERS}/" in reply.json["detail"]
    now = await server.buffer.snapshot()
    assert (now.pending_rows, now.dead_letter_rows) == (0, 1)
    assert (await server.post(f"{ORDERS}/events?stream=orders", b"1")).status == 202


async def test_an_unknown_stream_is_refused_after_the_token_and_before_the_body(serve):
    server = await serve(HttpSettings(access=Access(ingest_token="in")))
    assert (await server.post(f"{ORDERS}/events", b"1")).status == 401
    upload = await server.begin(
        EXPECT, b"Authorization: Bearer in", length=9, path=f"{ORDERS}/events"
    )
    assert (await upload.reply()).status == 404


async def test_a_stream_that_another_process_makes_or_drops_is_noticed_at_once(server):
    with Reservoir.open(engine_of(server.buffer).store.path) as other:
        other.stream("orders")
        assert (await server.post(f"{ORDERS}/events", b"1")).status == 202
        claim = (await server.post(f"{ORDERS}/claims")).json
        other.drop_stream("orders", discard=True)
    assert (await server.settle(claim, "ack")).refusal == (404, "not_found")
    assert await refusals(server, "orders") == {(404, "not_found")}


async def test_a_full_stream_is_named_and_leaves_the_node_ready(server):
    await server.buffer.stream("orders")
    await server.buffer.stream("audit", copy_of="orders", limits=Limits(max_pending_rows=1))
    assert (await server.post("/v1/streams/audit/events", b"1")).refusal == (400, "invalid_request")
    await server.post(f"{ORDERS}/events", b"1")
    for reply in (
        await server.post(f"{ORDERS}/events", b"2"),
        await server.get("/readyz?stream=orders"),
    ):
        assert (reply.refusal, reply.json["stream"]) == ((503, "pending_rows"), "audit")
    assert (await server.get("/readyz")).status == 200
    assert (await server.append()).status == 202


async def test_a_stream_has_its_own_limit_on_an_event_and_its_own_count_of_refusals(serve):
    server = await serve(max_event_bytes=2)
    await server.buffer.stream("orders", limits=Limits(max_event_bytes=4))
    for path in ("events", "events/batch"):
        assert (await server.post(f"{ORDERS}/{path}", b"1234")).status == 202
        assert (await server.post(f"{ORDERS}/{path}", b"12345")).json["limit"] == 4
    assert (await server.append(b"123")).json["limit"] == 2
    streams = (await server.buffer.snapshot()).streams
    assert [each.refusals["event_too_large"] for each in streams.values()] == [1, 2]


async def test_a_flood_of_uploads_leaves_another_stream_its_floor(serve, monkeypatch):
    server = await serve(HttpSettings(max_in_flight_bytes=1000))
    await server.buffer.stream("orders")
    assert (await server.append(b"x" * 901)).refusal == (413, "event_too_large")
    go_on = hold_appends(monkeypatch)
    flood = await server.begin(length=900, sent=b"x" * 900)
    await server.catch_up()
    assert (await server.append(b"x")).refusal == (503, "overloaded")
    order = await server.begin(length=100, sent=b"x" * 100, path=f"{ORDERS}/events")
    await server.catch_up()
    go_on.set()
    assert [(await each.reply()).status for each in (flood, order)] == [202, 202]


async def test_an_upload_within_its_streams_floor_is_not_evicted_by_a_flood(serve):
    server = await serve(HttpSettings(max_in_flight_bytes=1000))
    await server.buffer.stream("orders")
    order = await server.begin(length=100, sent=b"x" * 99, path=f"{ORDERS}/events")
    stalled = await server.begin(length=900, sent=b"x" * 899)
    await server.catch_up()
    assert (await server.append(b"x" * 50)).status == 202
    await order.send(b"x")
    assert [(await each.reply()).status for each in (stalled, order)] == [503, 202]


async def test_a_waiting_claim_takes_no_write_lock_until_its_stream_has_events(server, monkeypatch):
    await server.buffer.stream("orders")
    engine_of(server.buffer).maintenance.stop()
    begun, begin = [], Store.begin
    monkeypatch.setattr(Store, "begin", lambda *a, **k: begun.append(1) or begin(*a, **k))
    assert (await server.post(f"{ORDERS}/claims", {"wait_seconds": 0.6})).json["events"] == []
    assert len(begun) == 1

    waiting = asyncio.create_task(server.post(f"{ORDERS}/claims", {"wait_seconds": 60}))
    await server.catch_up()
    await server.append(b"other")
    await server.post(f"{ORDERS}/events", b"mine")
    assert [event["body"] for event in (await waiting).json["events"]] == ["mine"]


async def test_a_stream_that_waits_for_room_says_later_and_not_never(server):
    engine_of(server.buffer).streams_awaiting_room.add("orders")
    assert await refusals(server, "orders") == {(503, "storage_full")}
