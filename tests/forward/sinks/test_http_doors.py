"""An event from a door leaves as the request that brought it."""

import hmac
import time
from contextlib import AsyncExitStack

import apsw
import pytest
from aiohttp import web
from standardwebhooks import Webhook

from reservoir import AsyncReservoir, Reservoir
from reservoir.forward import HttpSink
from reservoir.http import Door, HttpSettings, create_app, listen
from tests.forward.harness import SECRET, dead_letters, drain
from tests.http.client import JSON, Client
from tests.support.makers import (
    MAKERS,
    OTHER_SECRET,
    TIMED,
    Sent,
    Slack,
    Standard,
    Stripe,
    Svix,
    Twilio,
)
from tests.support.server import run

DAY = 86400


@pytest.fixture
async def through(buffer):
    """`await through(door)` gives a client of a server with that door, at /in/a."""
    async with AsyncExitStack() as stack:

        async def through(door):
            app = create_app(buffer, HttpSettings(doors={"a": door}))
            url = await stack.enter_async_context(listen(app, port=0))
            return await stack.enter_async_context(Client(url))

        yield through


@pytest.fixture
def accept_long_ago(through, monkeypatch):
    async def accept(maker, *events):
        client, real = await through(maker.door()), time.time
        events = events or [maker.event(number, seconds_ago=DAY) for number in (1, 2)]
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: real() - DAY)
            for event in events:
                assert (await client.post(*event.to("a"))).status == 200
        return events

    return accept


def as_sent(request):
    return Sent(request.body, request.headers, request.path.partition("?")[2])


@pytest.mark.parametrize("maker", MAKERS, ids=repr)
async def test_the_makers_sdk_verifies_a_day_later_with_the_secret_of_that_day(
    buffer, downstream, accept_long_ago, maker
):
    events = await accept_long_ago(maker)
    assert [maker.accepts(event) for event in events] == [maker not in TIMED] * 2
    door = maker.door(OTHER_SECRET, maker.secret)
    await drain(await buffer.stream("a"), HttpSink(downstream.url, door=door), ordered=True)

    assert downstream.bodies == [event.body for event in events]
    for request, event in zip(downstream.taken, events, strict=True):
        assert type(maker)(OTHER_SECRET).accepts(as_sent(request))
        assert maker.accepts(as_sent(request)) == (maker.sender in ("stripe", "standard"))
        assert all(len(request.headers.getall(name)) == 1 for name in event.headers)


async def test_each_family_of_standard_headers_that_arrived_is_fresh_and_no_other_is_added(
    buffer, downstream, accept_long_ago
):
    both, svix, standard, more = (
        maker.event(number, seconds_ago=DAY)
        for maker, number in ((Standard(), 1), (Svix(), 2), (Standard(), 3), (Svix(), 1))
    )
    both.headers.update(more.headers)
    await accept_long_ago(Standard(), both, svix, standard)
    sink = HttpSink(downstream.url, door=Standard().door())
    await drain(await buffer.stream("a"), sink, ordered=True)
    sent = [as_sent(request) for request in downstream.taken]
    assert [Svix().accepts(each) for each in sent] == [True, True, True]
    assert [Standard().accepts(each) for each in sent] == [True, False, True]
    assert [each.headers.get("svix-id") for each in sent] == ["key-1", "key-2", None]


@pytest.mark.parametrize("header", [("webhook-id", "unsigned"), ("Connection", "webhook-id")])
async def test_the_id_that_was_verified_is_the_one_that_is_signed(
    buffer, through, downstream, header
):
    event = Standard().event(1)
    client = await through(Standard().door())
    assert (await client.post("/in/a", event.body, [*event.headers.items(), header])).status == 200
    await drain(await buffer.stream("a"), HttpSink(downstream.url, door=Standard().door()))
    (request,) = downstream.taken
    assert request.headers["webhook-id"] == "key-1" and Standard().accepts(as_sent(request))


async def test_twilios_signature_covers_the_targets_own_parameters(
    buffer, downstream, accept_long_ago
):
    await accept_long_ago(Twilio())
    sink = HttpSink(f"{downstream.url}?code=ours", door=Twilio().door())
    await drain(await buffer.stream("a"), sink)
    assert [Twilio().accepts(as_sent(request)) for request in downstream.taken] == [True, True]


async def test_only_an_event_that_passed_this_senders_proof_is_signed(buffer, through, downstream):
    forged = Stripe(OTHER_SECRET).event(1)
    assert (await (await through(Door(sender="none"))).post(*forged.to("a"))).status == 200
    assert (await (await through(Slack().door())).post(*Slack().event(2).to("a"))).status == 200
    stream = await buffer.stream("a")
    await stream.append(forged.body, headers=forged.headers)

    await drain(stream, HttpSink(downstream.url, door=Stripe().door()), ordered=True)
    signatures = [request.headers.get("Stripe-Signature") for request in downstream.taken]
    theirs = forged.headers["Stripe-Signature"]
    assert signatures == [theirs, None, theirs]


async def test_a_mark_that_was_edited_into_the_file_is_damage(
    buffer, through, downstream, tmp_path
):
    await (await through(Door(sender="none"))).post(*Stripe(OTHER_SECRET).event(1).to("a"))
    db = apsw.Connection(str(tmp_path / "events.db"))
    ((table,),) = db.execute("SELECT name FROM sqlite_schema WHERE name GLOB 'reservoir_*events?*'")
    db.execute(f"""UPDATE {table} SET origin = '{{"proof":"stripe"}}'""")
    db.close()
    stream = await buffer.stream("a")
    await drain(stream, HttpSink(downstream.url, door=Stripe().door()))
    assert (downstream.seen, len(await dead_letters(stream))) == ([], 1)


async def test_a_copy_a_redrive_and_a_salvage_keep_the_mark(
    buffer, downstream, accept_long_ago, tmp_path
):
    await buffer.stream("a")
    copy = await buffer.stream("b", copy_of="a")
    await accept_long_ago(Stripe())
    await copy.dead_letter(await copy.claim(2), error="set aside")
    await copy.redrive(all=True)
    assert run("salvage", tmp_path / "new.db", "--db", tmp_path / "events.db").returncode == 0

    async with await AsyncReservoir.open(tmp_path / "new.db") as salvaged:
        await drain(await salvaged.stream("b"), HttpSink(downstream.url, door=Stripe().door()))
    assert [Stripe().accepts(as_sent(request)) for request in downstream.taken] == [True, True]
    with Reservoir.open(tmp_path / "new.db") as salvaged:
        assert salvaged.check() == []
        assert salvaged.snapshot().streams["a"].key_rows == 2


async def test_an_hmac_is_made_afresh_even_in_a_header_that_is_never_stored(
    buffer, through, downstream
):
    door = Door(sender="hmac", secrets=["k"], signature_header="Authorization")
    signature = {"Authorization": hmac.digest(b"k", b"x", "sha256").hex()}
    await (await through(door)).post("/in/a", b"x", signature)
    stream = await buffer.stream("a")
    assert "Authorization" not in (await stream.events())[0].headers
    await drain(stream, HttpSink(downstream.url, door=door))
    assert downstream.taken[0].headers["Authorization"] == signature["Authorization"]


@pytest.mark.parametrize(
    ("ending", "sent", "arrives"),
    [
        ("", "?b=%2f%41&a", "/hook?b=%2f%41&a"),
        ("/", "/v1/logs", "/hook/v1/logs"),
        ("/", "?token=secret", "/hook/"),
        ("?org=ours", "/v1/logs?%6Frg=theirs&n=1", "/hook/v1/logs?org=ours&n=1"),
    ],
)
async def test_the_path_and_query_go_below_the_target(
    buffer, through, downstream, ending, sent, arrives
):
    await (await through(Door(sender="none", paths=["/v1/logs"]))).post(f"/in/a{sent}")
    await drain(await buffer.stream("a"), HttpSink(downstream.url + ending))
    assert [request.path for request in downstream.taken] == [arrives]


async def test_the_method_type_encoding_and_key_are_the_senders_and_nothing_is_batched(
    buffer, through, downstream
):
    client, methods = await through(Door(sender="none")), []
    downstream.answer = lambda _: methods.append(downstream.raw.method) or 200
    await client.request("PUT", "/in/a", b"\xff", {"Content-Encoding": "snappy", "X-Org": "theirs"})
    await client.post("/in/a", b"1\n", JSON | {"Idempotency-Key": "theirs"})
    await client.post("/in/a", b"2\n", JSON)
    stream = await buffer.stream("a")
    ids = [event.id for event in await stream.events()]
    sink = HttpSink(downstream.url, batch_events=9, headers={"X-Org": "ours"}, secret=SECRET)
    await drain(stream, sink, ordered=True)

    names = ("Content-Type", "Content-Encoding", "Idempotency-Key", "X-Org")
    assert [tuple(map(request.headers.get, names)) for request in downstream.taken] == [
        (None, "snappy", ids[0], "ours"),
        ("application/json", None, "theirs", "ours"),
        ("application/json", None, ids[2], "ours"),
    ]
    assert (methods, downstream.bodies) == (["PUT", "POST", "POST"], [b"\xff", b"1\n", b"2\n"])
    assert Webhook(SECRET).verify(b"2\n", dict(downstream.taken[2].headers)) == 2


async def test_a_reply_that_quotes_the_secret_is_stored_without_it(buffer, through, downstream):
    await (await through(Stripe().door())).post(*Stripe().event(1).to("a"))
    downstream.answer = lambda _: web.Response(status=400, text=f"not by {Stripe().secret}")
    stream = await buffer.stream("a")
    await drain(stream, HttpSink(downstream.url, door=Stripe().door()))
    (error,) = (await dead_letters(stream)).values()
    assert error.startswith("HTTP 400: not by") and "forTheTests" not in error
