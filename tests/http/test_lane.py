"""The fast lane: it takes what it should, and nobody can tell it from the usual way."""

import asyncio
import gc
import gzip
import hmac
import os
from random import Random

import pytest
from aiohttp import StreamReader, web

from reservoir.engine.writer import Writer
from reservoir.http import Access, Door, HttpSettings, create_app, listen
from reservoir.http.connection import _HttpProtocol
from reservoir.http.lane import Lane
from tests.http.client import Client
from tests.http.conftest import hold_appends

SCALE = int(os.environ.get("SIMULATION_SCALE", "1"))
SECRET = "secret-of-the-door"
TOKEN = b"Authorization: Bearer t0ken"
JSON = b"Content-Type: application/json"


@pytest.fixture
def taken(monkeypatch):
    """The path of each request that a lane has taken."""
    paths, finish = [], Lane.finish

    def noting(lane, passage):
        paths.append(passage.head.rel_url.path)
        return finish(lane, passage)

    monkeypatch.setattr(Lane, "finish", noting)
    return paths


def request(path, body=b"x", *headers, method=b"POST", version=b"1.1", chunked=False):
    size = b"Transfer-Encoding: chunked" if chunked else b"Content-Length: %d" % len(body)
    if chunked:
        body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
    start = b"%s %s HTTP/%s" % (method, path, version)
    return b"\r\n".join([start, b"Host: localhost", size, *headers, b"", body])


async def test_a_connection_goes_in_and_out_of_the_lane(door, taken):
    server = await door(Door(sender="none"))
    connection = await server.connect()
    for sent, status, in_lane in [
        (request(b"/v1/events"), 202, True),
        (request(b"/healthz", b"", method=b"GET"), 200, False),
        (request(b"/v1/events/batch", b"1\n2"), 202, True),
        (request(b"/v1/events", chunked=True), 202, False),
        (request(b"/v1/streams/default/events", b"{", JSON), 400, False),
        (request(b"/v1/streams/default/events", b""), 202, True),
        (request(b"/v1/events", b"x" * 100_000), 202, False),
        (request(b"/in/a?x=1", method=b"PUT"), 200, True),
        (request(b"/in/b"), 404, False),
        (request(b"/v1/streams/d%65fault/events"), 202, False),
        (request(b"/in/a", b"x" * 30_000, b"X-Long: " + b"x" * 4_000), 200, False),
        (request(b"/in/a", b"x", b"Connection: upgrade", b"Upgrade: websocket"), 200, False),
        *[(request(b"/in/a"), 200, True)] * 40,  # more than aiohttp's parser lets wait
        (request(b"/v1/events", b"") * 2, 202, False),
        (b"", 202, False),
        (request(b"/in/a", b"x", b"Connection: keep-alive", version=b"1.0"), 200, False),
        (request(b"/in/a", version=b"1.0"), 200, True),
    ]:
        taken.clear()
        await connection.send(sent)
        assert ((await connection.reply()).status, bool(taken)) == (status, in_lane), sent[:40]


async def test_a_request_behind_one_in_the_lane_waits_for_its_reply(server, monkeypatch, taken):
    go_on = hold_appends(monkeypatch)
    connection = await server.connect()
    for sent in (request(b"/v1/events"), request(b"/v1/claims", b"{}")):
        await connection.send(sent)
        await server.catch_up()
    go_on.set()
    assert (await connection.reply()).status == 202
    assert len((await connection.reply()).json["events"]) == 1
    assert taken == ["/v1/events"]


async def test_a_connection_is_idle_only_from_its_last_reply(serve, monkeypatch, taken):
    server = await serve(HttpSettings(keep_alive_seconds=0.3))
    go_on = hold_appends(monkeypatch)
    connection = await server.begin(length=1, sent=b"x")
    await asyncio.sleep(0.4)
    go_on.set()
    assert (await connection.reply()).status == 202
    for _ in range(12):
        await asyncio.sleep(0.03)
        await connection.send(request(b"/v1/events"))
        assert (await connection.reply()).status == 202
    assert (await connection.rest(), len(taken)) == (b"", 13)


async def test_a_client_that_leaves_gives_its_bytes_back(serve, monkeypatch, taken):
    server = await serve(HttpSettings(max_in_flight_bytes=1000))
    go_on = hold_appends(monkeypatch)
    connection = await server.begin(length=1000, sent=b"x" * 1000)
    await server.catch_up()
    connection.close()
    assert (await server.append()).refusal == (503, "overloaded")
    go_on.set()
    await server.claim(wait_seconds=10)
    assert (await server.append(b"x" * 1000)).status == 202
    assert len(taken) == 2


async def test_a_connections_first_request_is_taken_though_it_came_before_aiohttps_task(
    server, monkeypatch, taken
):
    """On uvloop it often does."""
    start, go_on = _HttpProtocol.start, asyncio.Event()

    async def late(protocol):
        await go_on.wait()
        await start(protocol)

    monkeypatch.setattr(_HttpProtocol, "start", late)
    connection = await server.begin(length=1, sent=b"x")
    await server.catch_up()
    go_on.set()
    assert ((await connection.reply()).status, taken) == (202, ["/v1/events"])


async def test_an_idle_connection_holds_no_body(server, taken):
    connection = await server.connect()
    await connection.send(request(b"/v1/events", b"y" * 12_345))
    assert ((await connection.reply()).status, taken) == (202, ["/v1/events"])
    readers = [each for each in gc.get_objects() if type(each) is StreamReader]
    assert 12_345 not in [reader._size for reader in readers]


async def test_a_client_that_does_not_read_its_replies_leaves_the_lane(door, taken):
    server = await door(Door(sender="none", reply_body="x" * 20_000_000))
    connection = await server.connect()
    for _ in range(2):
        await connection.send(request(b"/in/a"))
        await server.append()  # it shares or follows that commit
    assert taken.count("/in/a") == 1


async def test_another_machine_needs_a_token_beside_a_door(door, monkeypatch):
    server = await door(Door(sender="none"))
    monkeypatch.setattr(_HttpProtocol, "peername", ("192.0.2.1", 1))
    connection = await server.begin(length=1, sent=b"x")
    assert (await connection.reply()).refusal == (401, "unauthorized")


async def test_an_unexpected_error_is_a_500_and_is_logged(server, monkeypatch, caplog, taken):
    monkeypatch.setattr(Writer, "submit", lambda *_: 1 / 0)
    connection = await server.begin(length=1, sent=b"x")
    assert ((await connection.reply()).status, await connection.rest()) == (500, b"")
    assert taken and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("addition", ["middleware", "signal", "route"])
async def test_what_is_added_to_the_application_sees_every_request(open_buffer, addition):
    app, seen = create_app(await open_buffer()), []

    @web.middleware
    async def middleware(request, handler):
        seen.append(request.path)
        return await handler(request)

    async def note(request, *_):
        seen.append(request.path)
        return web.Response()

    if addition == "middleware":
        app.middlewares.append(middleware)
    elif addition == "signal":
        app.on_response_prepare.append(note)
    else:
        app.router.add_post("/v1/streams/default/events", note)
    async with listen(app, port=0) as url, Client(url) as client:
        await (await client.begin(length=1, sent=b"x", path="/v1/streams/default/events")).reply()
    assert "/v1/streams/default/events" in seen


def random_request(random, is_last):
    """Mostly in order, so that most are stored, but each part is sometimes odd or wrong."""

    def usually(usual, *others):
        return usual if random.random() < 0.85 else random.choice(others)

    path = random.choice([b"/v1/events", b"/v1/events/batch", b"/in/signed", b"/in/open"])
    path = usually(
        path,
        *(path + end for end in (b"?a=%20&token=x", b"?stream=open", b"/", b"/sub", b"#part")),
        *(b"/v1/streams/%s/events" % name for name in (b"default", b"open", b"none", b"d%65fault")),
        *(b"http://localhost" + path, b"/" + path, b"/healthz"),
    )
    text = b'{"n":%d}' % random.randrange(3)
    body = usually(text, b"", b"{", b"[1,2]", b"\xff", b'"%s"' % (b"x" * random.randrange(50_000)))
    signature = hmac.digest(SECRET.encode(), usually(body, b"other"), "sha256").hex().encode()
    number = random.randrange(20)
    headers = [
        usually(TOKEN, b"Authorization: Bearer wrong", b"X-None: 1"),
        usually(JSON, b"Content-Type: text/\xc3\xa9", b"Content-Type: \xff", b"content-type: "),
        b"X-Hub-Signature-256: sha256=" + signature,
        b"X-GitHub-Delivery: %d" % number,
        usually(b"X-Kept: a", b"Idempotency-Key: %d" % (number % 3), b"Idempotency-Key: "),
        usually(b"X-Kept: b ", b"Origin: https://other.example", b"Via: proxy", b"X-Kept: \xff"),
        usually(b"Accept: */*", b"Content-Encoding: br"),
    ]
    if random.random() < 0.05:
        body, headers = gzip.compress(body, mtime=0), [*headers, b"Content-Encoding: gzip"]
    version = b"1.1"
    if is_last:
        version = random.choice([version, b"1.0"])
        headers.append(usually(b"Connection: close", b"Connection: upgrade, close\r\nUpgrade: h2c"))
    random.shuffle(headers)
    options = {"method": usually(b"POST", b"PUT", b"DELETE"), "chunked": usually(False, True)}
    return request(path, body, *headers, version=version, **options)


async def converse(server, requests, random):
    """Sends them, cut and joined at random. Gives the replies, until the server ends."""
    connection, replies, owed, unsent = await server.connect(), [], 0, b""
    for sent in requests:
        unsent, owed = unsent + sent, owed + 1
        if sent is not requests[-1] and random.random() < 0.15:
            continue
        cuts = sorted(random.choices(range(len(unsent)), k=random.choice([0, 0, 0, 1, 3])))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            await connection.send(unsent[start:end])
            await asyncio.sleep(0)
        unsent = b""
        if sent is requests[-1] or random.random() < 0.7:
            while owed:
                reply, owed = await connection.reply(), owed - 1
                assert reply.headers.pop("Date").endswith(" GMT")
                replies.append((reply.status, dict(reply.headers), reply.body))
    assert await connection.rest() == b""
    return replies


@pytest.mark.parametrize("seed", range(3 * SCALE))
async def test_the_same_bytes_get_the_same_replies_and_store_the_same_events(
    serve, monkeypatch, taken, seed
):
    # A refusal that comes before the whole body ends the connection, and whether it does is a race.
    monkeypatch.setattr(web.Response, "force_close", lambda _: None)
    doors = {
        "signed": Door(sender="github", secrets=[SECRET]),
        "open": Door(sender="none", paths=["/sub"], reply_status=[200, 204, 299][seed % 3]),
    }
    settings = HttpSettings(access=Access(ingest_token="t0ken"), doors=doors, keep_headers=["X-K*"])

    async def outcome():
        server = await serve(settings, max_event_bytes=40_000, max_pending_rows=60)
        random, replies = Random(seed), []
        for _ in range(20):
            requests = [random_request(random, is_last=left == 0) for left in range(9, -1, -1)]
            replies += await converse(server, requests, random)
        stored = []
        for name in ("default", *doors):
            stream = await server.buffer.stream(name, create=False)
            events = await stream.events()
            stored += [(e.seq, e.body, e.key, e.content_type, e.headers, e.origin) for e in events]
        lines = (await server.get("/metrics")).body.decode().splitlines()
        counts = [line for line in lines if "denied_total{" in line or "refus" in line]
        return replies, stored, counts

    with_lane = await outcome()
    assert len(taken) > 20
    assert {202, 400, 401, 503} <= {status for status, *_ in with_lane[0]}
    monkeypatch.setattr(Lane, "take", lambda *_: None)
    for found, expected in zip(await outcome(), with_lane, strict=True):
        for one, other in zip(found, expected, strict=True):
            assert one == other
