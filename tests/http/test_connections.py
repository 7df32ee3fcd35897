"""Clients that stall, hang up or crowd in, and a server that stops."""

import asyncio
import gzip

import pytest

from reservoir import InvalidRequest
from reservoir.http import Access, HttpSettings, body, create_app, listen, listening
from tests.http.client import GZIP, Client
from tests.http.conftest import hold_appends

pytestmark = pytest.mark.usefixtures("both_ways")

EXPECT = b"Expect: 100-continue"
IMPATIENT = HttpSettings(read_timeout_seconds=0.3)
CRAMPED = HttpSettings(max_in_flight_bytes=1000)


@pytest.fixture
def nothing_stalls(monkeypatch):
    monkeypatch.setattr(body, "_STALLED_AFTER_SECONDS", 3600)


async def test_a_stalled_body_times_out(serve):
    server = await serve(IMPATIENT)
    uploads = [await server.begin(length=10, sent=sent) for sent in (b"", b"12345")]
    for upload in uploads:
        assert (await upload.reply()).refusal == (408, "request_timeout")
    assert await server.stored() == []


async def test_a_trickle_times_out_as_silence_does(serve):
    server = await serve(IMPATIENT)
    upload = await server.begin(length=100)
    reply = asyncio.create_task(upload.reply())
    while not (await asyncio.wait([reply], timeout=0.05))[0]:
        await upload.send(b"x")
    assert reply.result().refusal == (408, "request_timeout")


async def test_an_upload_that_keeps_moving_may_outlast_the_timeout(serve):
    server = await serve(HttpSettings(read_timeout_seconds=1))
    upload = await server.begin(length=12 * 8192)
    for _ in range(12):
        await asyncio.sleep(0.1)
        await upload.send(bytes(8192))
    assert (await upload.reply()).status == 202


async def test_stalled_headers_lose_their_connection(serve):
    server = await serve(IMPATIENT)
    silent, partial = await server.connect(), await server.connect()
    reused = await server.begin(length=1, sent=b"x")
    assert (await reused.reply()).status == 202
    for connection in (partial, reused):
        await connection.send(b"POST /v1/events HTTP/1.1\r\nHost: loc")
    assert [await each.rest() for each in (silent, partial, reused)] == [b""] * 3


async def test_a_reply_that_is_not_read_is_not_held_for_ever(serve):
    server = await serve(IMPATIENT)
    # Each byte becomes six in JSON, which is more than the sockets' buffers take.
    await server.buffer.append_many([b"\x01" * 2**20] * 4)
    deaf = await server.connect()
    await deaf.send(b"GET /v1/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
    await deaf.reader.readuntil(b"200 OK")
    await asyncio.sleep(0.5)
    assert len(await deaf.rest()) < 24 * 2**20


async def test_a_client_that_hangs_up_stores_nothing_and_keeps_no_room(serve, nothing_stalls):
    server = await serve(CRAMPED)
    (await server.begin(length=1000, sent=b"x" * 999)).close()
    await server.catch_up()
    upload = await server.begin(length=1000, sent=b"y" * 999)
    await server.catch_up()
    await upload.send(b"y")
    assert (await upload.reply()).status == 202
    assert await server.stored() == [b"y" * 1000]


async def test_continue_is_sent_once_the_request_has_passed(server):
    upload = await server.begin(EXPECT, length=2)
    assert (await upload.reply()).status == 100
    await upload.send(b"ok")
    assert (await upload.reply()).status == 202


async def test_a_body_that_would_be_refused_is_not_asked_for(serve):
    server = await serve(HttpSettings(access=Access(ingest_token="in")), max_event_bytes=10)
    token = b"Authorization: Bearer in"
    for status, upload in {
        401: await server.begin(EXPECT, length=10),
        404: await server.begin(EXPECT, length=10, path="/nowhere"),
        413: await server.begin(EXPECT, token, length=11),
        415: await server.begin(EXPECT, token, b"Content-Encoding: br", length=10),
    }.items():
        reply = await upload.reply()
        assert (reply.status, reply.headers["Connection"]) == (status, "close")


async def test_bytes_that_are_only_declared_take_no_room(serve, nothing_stalls):
    server = await serve(CRAMPED)
    uploads = [await server.begin(length=1000) for _ in range(5)]
    for upload in uploads:
        await upload.send(b"x" * 1000)
        assert (await upload.reply()).status == 202


async def test_bodies_waiting_for_the_disk_fill_the_cap_exactly(serve, monkeypatch):
    server = await serve(CRAMPED)
    go_on = hold_appends(monkeypatch)
    held = [await server.begin(length=size, sent=b"x" * size) for size in (900, 100)]
    await server.catch_up()

    reply = await server.append(b"x")
    assert (reply.refusal, reply.json["used"]) == ((503, "overloaded"), 1000)
    assert (await server.post("/v1/claims", {"limit": 1})).status == 200
    assert (await server.get("/v1/capacity")).json["refusals"]["overloaded"] == 1
    assert (await server.get("/readyz")).status == 200

    go_on.set()
    assert [(await each.reply()).status for each in held] == [202, 202]
    assert (await server.append(b"x" * 1000)).status == 202


async def test_unfinished_uploads_give_way_to_a_whole_one(serve, nothing_stalls):
    server = await serve(CRAMPED)
    oldest = await server.begin(length=501, sent=b"a" * 500)
    await server.catch_up()
    newer = await server.begin(length=501, sent=b"b" * 500)
    await server.catch_up()

    assert (await server.append(b"honest")).status == 202
    assert (await oldest.reply()).refusal == (503, "overloaded")
    await newer.send(b"b")
    assert (await newer.reply()).status == 202
    assert await server.stored() == [b"honest", b"b" * 501]


@pytest.mark.parametrize("stalled", [True, False])
async def test_only_a_stalled_upload_gives_way_to_an_unfinished_one(serve, monkeypatch, stalled):
    monkeypatch.setattr(body, "_STALLED_AFTER_SECONDS", 0 if stalled else 3600)
    server = await serve(CRAMPED)
    first = await server.begin(length=601, sent=b"a" * 600)
    await server.catch_up()
    second = await server.begin(length=601, sent=b"b" * 600)

    loser, winner = (first, second) if stalled else (second, first)
    assert (await loser.reply()).refusal == (503, "overloaded")
    await winner.send(b".")
    assert (await winner.reply()).status == 202


async def test_a_body_larger_than_the_cap_is_not_told_to_retry(serve):
    server = await serve(CRAMPED, max_event_bytes=None)
    for reply in (
        await server.append(b"x" * 1001),
        await server.append(gzip.compress(b"x" * 1001), GZIP),
    ):
        assert reply.refusal == (413, "event_too_large")
        assert "max_in_flight_bytes" in reply.detail


@pytest.fixture
def hasty(monkeypatch):
    """Ask for it before `stoppable`, since a server takes its handlers' grace as it starts."""
    monkeypatch.setattr(listening, "_GRACE_SECONDS", 0.05)


@pytest.fixture
async def stoppable(stack, open_buffer):
    """A client, and a function that begins to stop its server."""
    buffer = await open_buffer()
    own = await stack.enter_async_context(type(stack)())
    url = await own.enter_async_context(listen(create_app(buffer), port=0))
    client = await stack.enter_async_context(Client(url, buffer))
    return client, lambda: asyncio.create_task(own.aclose())


async def test_stopping_answers_what_is_in_flight(stoppable, monkeypatch):
    server, stop = stoppable
    go_on = hold_appends(monkeypatch)
    committing = await server.begin(length=1, sent=b"a")
    uploading = await server.begin(length=2, sent=b"b")
    await server.catch_up()

    stopped = stop()
    assert (await server.get("/readyz")).refusal == (503, "closed")
    with pytest.raises(ConnectionRefusedError):
        await server.connect()
    await uploading.send(b"b")
    await asyncio.wait([stopped], timeout=0.1)
    go_on.set()

    assert [(await each.reply()).status for each in (committing, uploading)] == [202, 202]
    await stopped
    assert await server.stored() == [b"a", b"bb"]


async def test_stopping_gives_up_on_an_append_that_has_not_begun(hasty, stoppable, monkeypatch):
    server, stop = stoppable
    go_on = hold_appends(monkeypatch)
    held = await server.begin(length=1, sent=b"a")
    await server.catch_up()
    await stop()
    go_on.set()
    await server.buffer.append(b"b")
    await server.buffer.append(b"c")
    assert (await held.rest(), await server.stored()) == (b"", [b"b", b"c"])


async def test_a_url_that_trips_the_parser_is_a_400(server):
    connection = await server.connect()
    await connection.send(b"POST http://[[]@ HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert (await connection.reply()).refusal == (400, "invalid_request")


async def test_stopping_waits_for_neither_a_stalled_upload_nor_a_waiting_claim(
    stoppable, monkeypatch
):
    monkeypatch.setattr(listening, "_GRACE_SECONDS", 0.05)  # by now, only for uploads
    server, stop = stoppable
    stalled = await server.begin(length=2, sent=b"a")
    waiting = asyncio.create_task(server.claim(wait_seconds=3600))
    await server.catch_up()

    stopped = stop()
    assert (await stalled.reply()).refusal == (503, "closed")
    assert (await waiting)["events"] == []
    stalled.close()
    await stopped


async def test_a_port_in_use_is_one_clear_error(server):
    port = int(server.url.rpartition(":")[2])
    with pytest.raises(InvalidRequest, match=f"port {port}: Address already in use"):
        async with listen(create_app(server.buffer), port=port):
            pass
