"""The operators' routes for searching, fetching, replaying, moving and steering."""

import json
from datetime import UTC, datetime

import pytest
from aiohttp import ClientPayloadError

from reservoir import Limits, NewEvent, Retention
from reservoir.api import finding
from reservoir.http import Access, HttpSettings
from reservoir.http.routes import events
from reservoir.storage.queue import search
from tests.support import noise


async def pages(server, path, cursor="after"):
    """The seqs of each page, following the cursor to its end."""
    found, place = [], ""
    while place is not None:
        page = (await server.get(f"{path}&{cursor}={place}")).json
        found.append([event["seq"] for event in page["events"]])
        place = page[f"next_{cursor}"]
    return found


async def deliver(server, *values):
    await server.buffer.append_many(values)
    await server.buffer.ack(await server.buffer.claim(len(values)))


async def test_a_search_covers_all_streams_and_pages_both_ways(server):
    orders = await server.buffer.stream("orders")
    for queue in [server.buffer, orders] * 2 + [orders]:
        await queue.append(b"x")
    assert await pages(server, "/v1/search?limit=2") == [[1, 2], [3, 4], [5], []]
    newest_first = await pages(server, "/v1/search?limit=2&newest_first=true", "before")
    assert newest_first == [[5, 4], [3, 2], [1], []]
    assert await pages(server, "/v1/events?") == [[1, 3], []]
    for route in ("events", "search"):
        assert await pages(server, f"/v1/streams/orders/{route}?") == [[2, 4, 5], []]


async def test_each_filter_is_in_the_query(server, clock):
    await deliver(server, NewEvent(b"first", key="a&b"))
    clock.advance(10)
    await server.buffer.append(b"second")
    first, _ = await server.buffer.events()
    between = datetime.fromtimestamp(clock.time() - 5, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    expected = {
        "key=a%26b": [1],
        f"id={first.id}": [1],
        "contains=eco": [2],
        f"since={between}": [2],
        f"until={clock.time() - 5}": [1],
        "state=delivered,pending": [1, 2],
        "state=dead_letter&state=pending": [2],
    }
    assert {q: (await pages(server, f"/v1/search?{q}"))[0] for q in expected} == expected
    for wrong in ("since=2026-01-01T00:00:00", "state=lost", "keys=a", "stream=default"):
        assert (await server.get(f"/v1/search?{wrong}")).refusal == (400, "invalid_request")
    assert "body" not in (await server.get("/v1/search?bodies=false")).json["events"][0]


async def test_a_long_search_answers_early_with_where_to_go_on(server, monkeypatch):
    monkeypatch.setattr(search, "WINDOW_SEQS", 5)
    monkeypatch.setattr(events, "_MAX_READS", 2)
    await server.buffer.append_many([b"hay"] * 24 + [b"needle"])
    assert await pages(server, "/v1/search?contains=needle") == [[], [], [25], []]


async def test_a_search_gets_further_even_with_more_streams_than_it_may_read(server, monkeypatch):
    monkeypatch.setattr(events, "_MAX_READS", 2)
    for name in "abcd":
        await (await server.buffer.stream(name)).append(b"needle")
    page = (await server.get("/v1/search?contains=needle")).json
    assert page["next_after"] > 0


@pytest.mark.parametrize("content_type", ["text/html", "image/svg+xml", "text/javascript"])
async def test_a_body_comes_whole_and_as_nothing_that_a_browser_would_run(server, content_type):
    body = b"<script>alert(1)</script>" + noise(100_000)
    await (await server.buffer.stream("a")).append(body, content_type=content_type)
    reply = await server.get("/v1/events/1/body")
    assert (reply.body, reply.headers["Content-Type"]) == (body, "application/octet-stream")
    assert reply.headers["Content-Disposition"].startswith("attachment")
    assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in reply.headers["Content-Security-Policy"]
    assert (await server.get("/v1/streams/a/events/1")).json["content_type"] == content_type


async def test_an_event_that_is_not_there_is_not_found(server):
    await (await server.buffer.stream("a")).append(b"x")
    for path in ("events/2", "events/x/body", f"events/{10**30}", "streams/default/events/1"):
        assert (await server.get(f"/v1/{path}")).refusal == (404, "not_found")


async def test_a_replay_must_say_what_it_is_for(server):
    await deliver(server, b"1", b"2")
    for body in ({}, {"all": False}, {"key": ""}, {"key": None}, {"sinse": 0}):
        assert (await server.post("/v1/replay", body)).refusal == (400, "invalid_request")
    for body, count in (({"seqs": []}, 0), ({"contains": "2"}, 1), ({"all": True}, 2)):
        reply = (await server.post("/v1/replay", body)).json
        assert (reply["count"], reply["complete"]) == (count, True)


async def test_a_replay_that_did_only_a_part_says_so(server, clock):
    await server.buffer.set_limits(retention=Retention(delivered=0))
    await deliver(server, b"gone")
    await server.buffer.set_limits(retention=Retention(delivered=None))
    await deliver(server, b"2", b"3")

    async def replay(**asked):
        reply = (await server.post("/v1/replay", asked)).json
        await server.buffer.dead_letter(await server.buffer.claim(10))
        return reply["count"], reply["complete"], reply["reason"], reply["detail"]

    *outcome, detail = await replay(since=clock.time() - 60)
    assert (outcome, "no longer kept" in detail) == ([2, False, "not_found"], True)
    assert (await replay(seqs=[1, 2]))[:3] == (1, False, "not_found")
    await server.buffer.set_limits(Limits(max_pending_rows=1))
    assert (await replay(all=True))[:3] == (1, False, "pending_rows")


async def test_an_export_is_imported_by_another_server_which_makes_no_stream(serve):
    source, target = await serve(), await serve()
    await source.buffer.append(noise(100))
    await (await source.buffer.stream("a")).append(b"text")
    lines = (await source.get("/v1/export")).body
    assert lines.splitlines()[1:] == (await source.get("/v1/streams/a/export")).body.splitlines()

    reply = (await target.post("/v1/import", lines)).json
    assert (reply["count"], reply["complete"], reply["reason"]) == (1, False, "not_found")
    await target.buffer.stream("a")
    reply = (await target.post("/v1/import", lines)).json
    assert (reply["count"], reply["known"], reply["complete"]) == (1, 1, True)
    assert (await target.get("/v1/export")).body == lines
    assert (await target.post("/v1/import", b"{}")).refusal == (400, "invalid_event")


async def test_an_export_that_fails_breaks_off_and_does_not_seem_whole(server, monkeypatch):
    await server.buffer.append_many([b"sound", b"damaged"])
    monkeypatch.setattr(finding, "is_damaged", lambda event: event.seq == 2)
    with pytest.raises(ClientPayloadError):
        await server.get("/v1/export")


async def test_trust_needs_the_operate_token(serve):
    open_to_all, guarded = (
        await serve(),
        await serve(HttpSettings(access=Access(operate_token="t"))),
    )
    await open_to_all.append()
    event = json.loads((await open_to_all.get("/v1/export")).body)
    event |= {"id": "new", "origin": {"method": "POST", "proof": "stripe"}}
    assert (await open_to_all.post("/v1/import?trust=true", event)).refusal == (403, "forbidden")
    assert (await open_to_all.post("/v1/import", event)).json["unmarked"] == 1
    await guarded.post("/v1/import?trust=true", event, {"Authorization": "Bearer t"})
    assert (await guarded.buffer.events())[0].origin.proof == "stripe"


async def test_a_pause_shows_everywhere(server, clock):
    await server.buffer.stream("a")
    await server.post("/v1/streams/a/pause", {"flow": "delivery"})
    reply = await server.post("/v1/pause", {"flow": "ingress"})
    assert reply.json == {"ingress": ["a", "default"], "delivery": ["a"]}
    refusal = await server.append()
    assert (refusal.refusal, "Retry-After" in refusal.headers) == ((503, "paused"), True)
    assert (await server.get("/readyz")).status == 503
    streams = (await server.get("/v1/capacity")).json["streams"]
    assert [each["delivery_paused_at"] for each in streams.values()].count(clock.time()) == 1
    assert (
        b'reservoir_stream_delivery_paused{stream="a"} 1.0' in (await server.get("/metrics")).body
    )
    await server.post("/v1/resume", {"flow": "ingress"})
    assert (await server.append()).status == 202


async def test_only_the_limits_that_are_named_change(serve):
    server = await serve(max_pending_rows=7, max_event_bytes=9)
    await server.buffer.stream("a")
    changed = await server.post("/v1/limits", {"limits": {"max_pending_rows": None}})
    assert (
        changed.json["limits"]["max_pending_rows"],
        changed.json["limits"]["max_event_bytes"],
    ) == (None, 9)
    await server.post("/v1/streams/a/limits", {"retention": {"delivered": 5}})
    assert (await server.get("/v1/streams/a/limits")).json["retention"]["delivered"] == 5
    for wrong in (
        {"max_rows": 1},
        {"max_pending_rows": -1},
        {"resume_ratio": "x"},
        {"unknown_disk": []},
    ):
        assert (await server.post("/v1/limits", {"limits": wrong})).refusal == (
            400,
            "invalid_request",
        )
    assert (await server.get("/v1/limits")).json == changed.json
