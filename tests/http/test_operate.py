"""Listing events, redriving and purging, metrics, and the OpenAPI description."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reservoir import StorageFailed
from reservoir.http import create_app, problem_reply
from tests.http.client import Reply
from tests.http.schema import mismatches


@pytest.fixture
async def dead(serve):
    """Room for three pending events, and three dead letters."""
    server = await serve(max_pending_rows=3)
    await server.batch(b"1\n2\n3")
    await server.settle(await server.claim(limit=3), "dead-letter", error="bad")
    return server


async def test_listing_pages_through_everything_and_claims_nothing(server):
    await server.batch(b"1\n2\n3\n4\n5")
    pages, after = [], 0
    while after is not None:
        page = (await server.get(f"/v1/events?after={after}&limit=2")).json
        pages.append([event["body"] for event in page["events"]])
        after = page["next_after"]
    assert pages == [["1", "2"], ["3", "4"], ["5"], []]
    assert len(await server.stored("pending")) == 5


async def test_listing_by_state_shows_why_an_event_is_dead(dead):
    await dead.append()
    events = (await dead.get("/v1/events?state=dead_letter")).json["events"]
    assert [(event["state"], event["error"]) for event in events] == [("dead_letter", "bad")] * 3
    assert len((await dead.get("/v1/events?state=&after=&limit=")).json["events"]) == 4


async def test_a_bad_query_is_named(server):
    assert (await server.get(f"/v1/events?after={2**63 - 1}&limit={2**63 - 1}")).status == 200
    for query in (
        f"after={2**63}",
        "after=" + "9" * 5000,
        "after=-1",
        "after=1.5",
        "after=%FF",
        "limit=0",
        "limit=ten",
        "state=gone",
        "stat=pending",
    ):
        reply = await server.get(f"/v1/events?{query}")
        assert reply.refusal == (400, "invalid_request")
        assert query.partition("=")[0] in reply.detail


async def test_raw_bytes_in_a_url_are_no_500(server):
    for target in (
        b"/v1/events?state=\xff",
        b"/v1/events?\xed\xa0\x80=1",
        b"/\xff",
        b"//[",
        b"/%0A",
    ):
        connection = await server.connect()
        await connection.send(b"GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n" % target)
        assert (await connection.reply()).refusal in ((400, "invalid_request"), (404, "not_found"))


async def test_dead_letters_are_redriven_within_the_quota_or_purged(dead):
    await dead.batch(b"4\n5")
    refused = await dead.post("/v1/dead-letters/redrive", {"seqs": [1, 2]})
    assert refused.refusal == (503, "pending_rows")
    assert (await dead.post("/v1/dead-letters/redrive", {"seqs": [2]})).json == {"count": 1}
    assert (await dead.post("/v1/dead-letters/purge", {"all": True})).json == {"count": 2}
    assert await dead.stored() == [b"2", b"4", b"5"]


@pytest.mark.parametrize("verb", ["redrive", "purge"])
async def test_all_dead_letters_must_be_asked_for_by_name(dead, verb):
    for body in (b"", {}, {"all": False}, {"all": "yes"}, {"all": True, "seqs": [1]}):
        assert (await dead.post(f"/v1/dead-letters/{verb}", body)).status == 400
    assert (await dead.post(f"/v1/dead-letters/{verb}", {"seqs": []})).json == {"count": 0}
    assert len(await dead.stored("dead_letter")) == 3


async def test_a_full_reservoir_is_healthy_but_not_ready(serve):
    server = await serve(max_pending_rows=1)
    assert (await server.get("/readyz")).status == 200
    await server.append()
    assert (await server.get("/readyz")).refusal == (503, "pending_rows")
    assert (await server.get("/healthz")).status == 200
    await server.settle(await server.claim(), "ack")
    assert (await server.request("HEAD", "/readyz")).status == 200


async def test_capacity_and_metrics_show_the_backlog(server):
    await server.batch(b"10\n200")
    capacity = (await server.get("/v1/capacity")).json
    assert (capacity["pending_rows"], capacity["pending_bytes"]) == (2, 5)
    families = text_string_to_metric_families((await server.get("/metrics")).body.decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (values["reservoir_pending_rows"], values["reservoir_pending_bytes"]) == (2, 5)


async def test_unknown_routes_and_methods_are_problems_too(server):
    assert (await server.get("/v1/event")).refusal == (404, "not_found")
    reply = await server.request("DELETE", "/v1/events")
    assert reply.refusal == (405, "invalid_request")
    assert reply.json["status"] == 405
    assert reply.headers["Allow"] == "GET, HEAD, POST"
    assert reply.headers["Content-Type"] == "application/problem+json"


def test_a_failed_sync_is_neither_accepted_nor_refused():
    response = problem_reply(StorageFailed("outcome_unknown", "the sync failed"))
    reply = Reply(response.status, response.headers, response.body)
    assert (reply.status, reply.json["accepted"]) == (503, None)


async def test_the_description_has_every_route_but_the_doors_and_no_other(server):
    routes = create_app(server.buffer).router.routes()
    served = {(r.method, r.resource.canonical) for r in routes if r.method not in ("*", "HEAD")}
    static = {"", "/", "/openapi.json", *(path for _, path in served if "/static/" in path)}
    paths = server.description["paths"]
    described = {(method.upper(), path) for path in paths for method in paths[path]}
    doors = {(method, "/in/{stream}{path}") for method in ("POST", "PUT")}
    assert described == served - doors - {("GET", path) for path in static}


async def test_a_reply_that_strays_from_the_description_would_be_caught(server):
    schema = {"$ref": "#/components/schemas/Accepted"}
    found = list(mismatches({"seq": "1", "extra": 1}, schema, server.description))
    assert len(found) == 3
