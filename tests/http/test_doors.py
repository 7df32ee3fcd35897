"""What a door stores, what it answers, and its bounds."""

import gzip
import json
import threading

import pytest
from aiohttp import web

from reservoir import InvalidEvent, InvalidRequest, Limits, Origin, Retention
from reservoir.http import Door, HttpSettings, create_app, listen
from reservoir.senders import fields
from tests.http.client import FORM, JSON, Client
from tests.support import noise
from tests.support.makers import GitHub, Stripe

pytestmark = pytest.mark.usefixtures("both_ways")

OPEN = Door(sender="none")
TOKEN = "t0ken-of-the-door"
PROTOBUF = {"Content-Type": "application/x-protobuf"}


@pytest.mark.parametrize(
    ("body", "headers", "reply"),
    [
        (b"{not json", JSON, b"{}"),
        (b"", {"Content-Type": "application/cloudevents+json; charset=utf-8"}, b"{}"),
        (noise(300_000), PROTOBUF | {"Content-Encoding": "snappy"}, b""),
        (gzip.compress(b"x" * 9_000_000)[:-5], PROTOBUF | {"Content-Encoding": "gzip"}, b""),
        (b"\xff", {}, b""),
    ],
    ids=["invalid", "empty", "snappy", "cut gzip", "no type"],
)
async def test_any_body_is_stored_as_it_came_and_answered_in_its_type(door, body, headers, reply):
    server = await door(OPEN)
    got = await server.post("/in/a", body, headers)
    assert (got.status, got.body) == (200, reply)
    assert got.headers["Content-Type"] == headers.get("Content-Type", "text/plain")
    (event,) = await server.at_door()
    assert (event.body, event.origin.encoding) == (body, headers.get("Content-Encoding"))
    assert event.origin.has_content_type == bool(headers)


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        ({"reply_status": 204}, (204, None, b"")),
        ({"reply_status": 202}, (202, "application/json", b"{}")),
        ({"reply_body": "[accepted]"}, (200, "text/plain", b"[accepted]")),
        ({"reply_body": '{"ok": true}'}, (200, "application/json", b'{"ok": true}')),
    ],
)
async def test_the_reply_can_be_set(door, settings, reply):
    got = await (await door(Door(sender="none", **settings))).post("/in/a", b"1", JSON)
    assert (got.status, got.headers.get("Content-Type"), got.body) == reply


async def test_only_the_listed_paths_are_taken_and_nothing_can_be_read(door):
    server = await door(Door(sender="none", paths=["/v1/logs"]))
    for path in ("/", "/v1", "/v1/logs/", "/V1/logs", "/v1/logs/../x", "//v1/logs", "/v1/logs%0A"):
        assert (await server.post(f"/in/a{path}")).refusal == (404, "not_found")
    for path in ("/in/b", "/in/A", "/in/", "/in"):
        assert (await server.post(path)).refusal == (404, "not_found")
    assert (await server.get("/in/a")).status == 405
    assert (await server.request("PUT", "/in/a/v1/logs?b=%2f&stream=default&a")).status == 200

    origin = Origin(
        method="PUT", path="/v1/logs", query="b=%2f&stream=default&a", has_content_type=False
    )
    assert [event.origin for event in await server.at_door()] == [origin]
    (listed,) = (await server.get("/v1/streams/a/events")).json["events"]
    assert Origin(**listed["origin"]) == origin


@pytest.mark.parametrize(
    ("field", "body", "headers", "key"),
    [
        ("data.id", b'\xef\xbb\xbf{"id": "no", "data": {"id": "yes"}}', JSON, "yes"),
        ("id", b'{"id": 18446744073709551617}', {}, "18446744073709551617"),
        ("a.b", b"x=1&a.b=caf%C3%A9", FORM, "café"),
        ("id", b'{"text": "cut in an emoji \\ud83d", "id": "yes"}', JSON, "yes"),
        ("data.id", b'{"data": [1]}', JSON, None),
        ("id", b"[" * 100_000, JSON, None),
        ("id", b"id=%ff", FORM, None),
        ("id", b'{"id": "\xff"}', JSON, None),
        ("id", b'{"id": "\\ud83d"}', JSON, None),
        *(
            ("id", json.dumps({"id": value}).encode(), JSON, None)
            for value in (None, "", True, {}, "a\0", "x" * 1025)
        ),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_a_key_that_cannot_be_read_costs_no_event(door, field, body, headers, key):
    server = await door(Door(sender="none", key_field=field))
    for _ in range(2):
        assert (await server.post("/in/a", body, headers)).status == 200
    assert [event.key for event in await server.at_door()] == ([key] if key else [None, None])


async def test_a_large_form_is_parsed_off_the_event_loop_and_less_its_long_fields(
    door, monkeypatch
):
    parsed, parse = {}, fields.form_fields

    def noting(body):
        parsed[body] = threading.get_ident()
        return parse(body)

    monkeypatch.setattr(fields, "form_fields", noting)
    server = await door(Door(sender="none", key_field="id"))
    await server.post("/in/a", b"text=" + b"%41" * 20_000 + b"&id=1", FORM)
    assert [event.key for event in await server.at_door()] == ["1"]
    assert list(parsed) == [b"id=1"] and threading.get_ident() not in parsed.values()


async def test_a_programs_event_is_never_taken_for_a_retry_of_a_doors(door):
    server = await door(Door(sender="none", key_header="X-Id"))
    stream = await server.buffer.stream("a")
    await server.post("/in/a", b"1", {"X-Id": "door"})
    for bodies in ([b"2"], [b"1", b"2"]):
        with pytest.raises(InvalidEvent, match="idempotency_conflict"):
            await stream.append_many(bodies, key="door")
    await stream.append_many([b"2", b"3"], key="batch")
    assert (await server.post("/in/a", b"4", {"X-Id": "batch"})).status == 200
    assert [event.body for event in await server.at_door()] == [b"1", b"2", b"3"]


async def test_a_header_that_is_not_text_costs_no_event(door):
    server = await door(Door(sender="none", key_header="X-Id"))
    raw = [b"X-Id: \xff", b"Content-Type: \xff", b"Content-Encoding: \xff", b"X-Good: 1"]
    assert (await (await server.begin(*raw, length=0, path="/in/a")).reply()).status == 200
    (event,) = await server.at_door()
    assert (event.key, event.headers) == (None, {"X-Good": "1"})


async def test_a_known_key_gets_its_reply_from_a_full_reservoir_for_seven_days(door, clock):
    server = await door(Stripe().door(), max_pending_rows=5, min_share=0)
    replies = [await server.post(*Stripe().event(number).to("a")) for number in range(6)]
    assert [reply.status for reply in replies] == [200] * 5 + [503]
    assert "Retry-After" in replies[-1].headers
    assert (await server.post(*Stripe().event(0, attempt=1).to("a"))).status == 200

    stream = await server.buffer.stream("a")
    await stream.ack(await stream.claim(5))
    for days, pending in ((6.9, 0), (0.2, 1)):
        clock.advance(days * 86400)
        await server.buffer.maintain()
        assert (await server.post(*Stripe().event(0).to("a"))).status == 200
        assert (await stream.snapshot()).pending_rows == pending


async def test_a_senders_usual_limits_give_way_to_the_streams_own(stack, open_buffer):
    buffer = await open_buffer()
    await buffer.stream("own", limits=Limits(max_event_bytes=99), retention=Retention(keys=60))
    settings = HttpSettings(doors=dict.fromkeys(("own", "new"), GitHub().door()))
    await stack.enter_async_context(listen(create_app(buffer, settings), port=0))
    streams = (await buffer.snapshot()).streams
    found = {n: (s.limits.max_event_bytes, s.retention.keys) for n, s in streams.items()}
    assert found == {"default": (2**20, 86400), "own": (99, 60), "new": (25 * 2**20, 7 * 86400)}


async def test_a_copy_can_have_no_door(open_buffer):
    buffer = await open_buffer()
    await buffer.stream("a", copy_of="default")
    with pytest.raises(InvalidRequest, match="a is a copy of default"):
        async with listen(create_app(buffer, HttpSettings(doors={"a": OPEN})), port=0):
            pass


async def test_a_signing_sender_keeps_its_own_headers_and_trace_headers(door):
    server, event = await door(GitHub().door()), GitHub().event(1)
    trace = {"traceparent": "00-1-2-01", "User-Agent": "GitHub-Hookshot/1"}
    await server.post("/in/a", event.body, event.headers | trace | {"X-Admin": "yes"})
    (stored,) = await server.at_door()
    assert stored.headers | JSON == event.headers | trace


async def test_a_shipper_keeps_every_header_but_those_that_could_mislead_or_be_secret(door):
    server = await door(Door(sender="token", secrets=[TOKEN], token_header="X-Pass"))
    kept = {"X-Scope-OrgID": "7", "Idempotency-Key": "k", "User-Agent": "u", "Accept": "*/*"}
    left_out = (
        *("Cookie", "X-Api-Key", "DD-API-KEY", "Proxy-Authorization", "X-Auth-Request-User"),
        *("X-Forwarded-User", "X_Forwarded_For", "Forwarded", "X-Real-IP", "Remote-User"),
        *("X-HTTP-Method-Override", "X-Original-URL", "TE", "Keep-Alive", "X-One-Hop"),
    )
    headers = kept | dict.fromkeys(left_out, "private") | {"Connection": "keep-alive, x-one-hop"}
    headers |= {"X-Pass": TOKEN, "X-Echo": f"/in/a?token={TOKEN}", "Authorization": "Bearer other"}
    headers |= {"Referer": "/in/a?Token=older"}
    query = f"a=1&token=older&Token={TOKEN}&%74oken=x&again={TOKEN}&z"
    assert (await server.post(f"/in/a?{query}", b"x", headers)).status == 200
    (event,) = await server.at_door()
    assert (event.headers, event.origin.query) == (kept, "a=1&z")


async def test_what_can_be_refused_by_its_head_is_refused_before_its_body(door):
    server = await door(Door(sender="token", secrets=[TOKEN]), max_event_bytes=1000)
    expect, bearer = b"Expect: 100-continue", b"Authorization: Bearer " + TOKEN.encode()
    for headers, length, path, status in [
        ([], 5, "/in/a", 401),
        ([], 5, "/in/a/secret-path", 401),
        ([bearer], 5, "/in/a/other", 404),
        ([bearer], 1001, "/in/a", 413),
        ([bearer], 5, "/in/a", 100),
    ]:
        connection = await server.begin(expect, *headers, length=length, path=path)
        assert (await connection.reply()).status == status
    chunked = await server.begin(bearer, length=None, sent=b"3e9\r\n" + bytes(1001), path="/in/a")
    assert (await chunked.reply()).refusal == (413, "event_too_large")
    assert (await server.buffer.snapshot()).streams["a"].refusals["event_too_large"] == 2


async def test_a_stalled_body_times_out(serve):
    server = await serve(HttpSettings(doors={"a": OPEN}, read_timeout_seconds=0.05))
    stalled = await server.begin(length=9, sent=b"x", path="/in/a")
    assert (await stalled.reply()).refusal == (408, "request_timeout")


async def test_uploads_at_one_door_leave_the_others_their_room(serve):
    server = await serve(HttpSettings(doors={"a": OPEN, "b": OPEN}, max_in_flight_bytes=30_000))
    # Each of the three streams has a floor of 2,000 bytes.
    modest = await server.begin(length=2000, sent=bytes(1999), path="/in/b")
    greedy = await server.begin(length=26_000, sent=bytes(25_999), path="/in/a")
    await server.catch_up()
    one_more = await server.begin(length=9, sent=b"xx", path="/in/a")
    assert (await one_more.reply()).refusal == (503, "overloaded")
    for upload in (modest, greedy):
        await upload.send(b"x")
        assert (await upload.reply()).status == 200


async def test_a_host_that_inflates_bodies_is_told_to_stop(stack, open_buffer):
    host = web.Application()
    host.add_subapp("/r", create_app(await open_buffer(), HttpSettings(doors={"a": OPEN})))
    runner = web.AppRunner(host)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    async with Client(f"http://127.0.0.1:{runner.addresses[0][1]}/r") as client:
        assert (await client.post("/in/a", b"{}", JSON)).status == 200
        reply = await client.post("/in/a", gzip.compress(b"{}"), {"Content-Encoding": "gzip"})
        assert reply.status == 415 and "auto_decompress=False" in reply.detail
