import asyncio
import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from reservoir import InvalidRequest, Limits, NewEvent
from reservoir.forward import NatsSink
from reservoir.http import Door, HttpSettings, create_app, listen
from tests.forward.harness import (
    dead_letters,
    drain,
    forwarding,
    metric,
    numbered,
    until,
    until_figure,
)
from tests.forward.sinks.test_http_connection import reset
from tests.http.client import Client
from tests.support import free_port, program

nats = pytest.importorskip("nats")


class NatsServer:
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}/events.in"
        self._command = [program("nats-server"), "-js", "-sd", folder, "-a", "127.0.0.1"]
        self._process = None

    async def start(self, *options):
        command = [*self._command, "-p", str(self.port), *options]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        await until(self._listens)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    @asynccontextmanager
    async def jetstream(self, **credentials):
        async with await nats.connect(f"nats://127.0.0.1:{self.port}", **credentials) as client:
            yield client.jetstream()

    async def add_stream(self, credentials=(), **options):
        async with self.jetstream(**dict(credentials)) as jetstream:
            await jetstream.add_stream(name="log", subjects=["events.>"], **options)

    async def messages(self):
        async with self.jetstream() as jetstream:
            state = (await jetstream.stream_info("log")).state
            seqs = range(state.first_seq, state.last_seq + 1) if state.messages else ()
            return [await jetstream.get_msg("log", seq) for seq in seqs]


@pytest.fixture
def server(tmp_path):
    server = NatsServer(tmp_path / "nats")
    yield server
    server.kill()


@asynccontextmanager
async def answering(server, answer):
    """A plain subscriber in a stream's place, which replies with `answer(message)`."""

    async def respond(message):
        reply = answer(message)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        await client.publish(message.reply, data)

    await server.start()
    async with await nats.connect(f"nats://127.0.0.1:{server.port}") as client:
        await client.subscribe("events.in", cb=respond)
        await client.flush()
        yield


# What replicated streams answer to an id that they have seen and refused: 2.10, and later.
KNOWN_ID = [
    {"stream": "log", "seq": 0, "duplicate": True},
    {"error": {"code": 409, "err_code": 10158, "description": "duplicate id is in process"}},
]


@pytest.mark.parametrize("known_id", KNOWN_ID)
async def test_a_full_stream_that_remembers_refused_ids_loses_nothing(buffer, server, known_id):
    seen, stored, room = set(), [], 5

    def answer(message):
        if message.headers["Nats-Msg-Id"] in seen:
            return known_id
        seen.add(message.headers["Nats-Msg-Id"])
        if len(stored) == room:
            return {"error": {"code": 503, "err_code": 10077, "description": "maximum messages"}}
        stored.append(message)
        return {"stream": "log", "seq": len(stored)}

    def tried_long_enough():
        outages = metric(forwarder, "failures_total", kind="outage")
        return outages > 10 or metric(forwarder, "delivered_total") > room

    await buffer.append_many(numbered(10))
    ids = {event.body: event.id for event in await buffer.events()}
    async with answering(server, answer), forwarding(buffer, NatsSink(server.url)) as forwarder:
        await until(tried_long_enough)
        assert metric(forwarder, "delivered_total") == len(stored) == 5
        room = 100
        await until_figure(buffer, "pending_rows", 0)

    assert sorted(message.data for message in stored) == sorted(ids)
    assert all(m.headers["Nats-Msg-Id"].partition("+")[0] == ids[m.data] for m in stored)


@pytest.mark.parametrize(
    "ack",
    [
        *KNOWN_ID,
        *({"stream": "log", "seq": seq} for seq in (0, -1, None, True)),
        {"stream": "", "seq": 1},
        {"stream": "log", "seq": 1, "error": {}},
        *(b"", b"+OK", b"{}", b"[]", b'{"stream": "\xff", "seq": 1}'),
    ],
    ids=str,
)
async def test_an_ack_without_a_place_in_a_stream_is_an_outage(buffer, server, ack):
    await buffer.append(b"x")
    sink = NatsSink(server.url)
    async with answering(server, lambda _: ack):
        failure = await sink.send(await buffer.claim())
    await sink.close()
    assert failure.kind == "outage"


async def test_each_event_is_in_the_stream_once_after_a_kill_midway(buffer, server):
    await server.start()
    await server.add_stream()
    await buffer.append_many(numbered(300))
    ids = {event.id: event.body for event in await buffer.events(limit=300)}
    async with forwarding(buffer, NatsSink(server.url), rate_per_second=1000) as forwarder:
        await until(lambda: metric(forwarder, "delivered_total") > 50)
        server.kill()
        await until(lambda: metric(forwarder, "failures_in_a_row") > 3)
        assert (await buffer.snapshot()).pending_rows > 0
        await server.start()
        await until_figure(buffer, "pending_rows", 0)

    messages = await server.messages()
    assert {message.headers["Nats-Msg-Id"]: message.data for message in messages} == ids
    assert len(messages) == 300


async def test_a_reset_while_the_client_holds_unsent_bytes_is_an_outage_at_once(buffer):
    async def greet_then_reset(reader, writer):
        writer.write(b'INFO {"headers": true, "max_payload": 1000}\r\n')
        await reader.readuntil(b"PING")
        writer.write(b"PONG\r\n")
        await reader.readuntil(b"HPUB")
        sink._connections[0].client._pending_data_size = 1  # as if another send had just begun
        await reset(reader, writer)

    await buffer.append(b"x")
    async with await asyncio.start_server(greet_then_reset, "127.0.0.1") as listener:
        sink = NatsSink(f"nats://127.0.0.1:{listener.sockets[0].getsockname()[1]}/events")
        failure = await asyncio.wait_for(sink.send(await buffer.claim()), 5)
        assert isinstance(sink._connections[0].client._reading_task.exception(), OSError)
        await sink.close()
    assert failure.kind == "outage"


async def test_a_server_that_is_not_there_is_an_outage_with_its_cause(buffer, server):
    await buffer.append(b"x")
    sink = NatsSink(server.url)
    failure = await sink.send(await buffer.claim())
    await sink.close()
    assert (failure.kind, failure.error.partition(":")[0]) == ("outage", "ConnectionRefusedError")


async def test_a_forbidden_subject_is_an_outage_with_its_cause(buffer, server, tmp_path, caplog):
    config = tmp_path / "nats.conf"
    config.write_text("authorization {users=[{user: me, password: pw, permissions: {publish: x}}]}")
    await server.start("--config", config)
    await buffer.append(b"x")
    async with forwarding(buffer, NatsSink(server.url.replace("//", "//me:pw@"))) as forwarder:
        await until(lambda: metric(forwarder, "failures_total", kind="outage") > 1)
    assert 'permissions violation for publish to "events.in"' in caplog.text.lower()


async def test_only_a_streams_ack_counts(buffer, server, caplog):
    await server.start()
    await buffer.append(b"x")
    async with forwarding(buffer, NatsSink(server.url), timeout_seconds=0.2) as forwarder:
        await until(lambda: "no stream takes the subject events.in" in caplog.text)
        async with await nats.connect(f"nats://127.0.0.1:{server.port}") as bystander:
            replies = [b"{}", b"ok", None]

            async def listen(message):
                if replies and (reply := replies.pop()):
                    await message.respond(reply)

            await bystander.subscribe("events.in", cb=listen)
            await until(lambda: metric(forwarder, "failures_total", kind="failed") >= 3)
        assert (await buffer.snapshot()).pending_rows == 1
        await server.add_stream()
        await until_figure(buffer, "delivered_rows", 1)


async def test_a_doors_request_goes_as_headers_that_its_sender_cannot_forge(buffer, server):
    await server.start()
    await server.add_stream()
    app = create_app(buffer, HttpSettings(doors={"default": Door(sender="none", paths=["/p"])}))
    async with listen(app, port=0) as url, Client(url) as client:
        headers = {"Content-Encoding": "snappy", "Reservoir-Query": "forged"}
        await client.request("PUT", "/in/default/p", b"x", headers)
    await drain(buffer, NatsSink(server.url))
    (message,) = await server.messages()
    names = ("Content-Encoding", "Reservoir-Method", "Reservoir-Path", "Reservoir-Query")
    assert list(map(message.headers.get, names)) == ["snappy", "PUT", "/p", None]


async def test_kept_headers_arrive_but_give_the_stream_no_orders(buffer, server):
    await server.start()
    await server.add_stream(allow_rollup_hdrs=True)
    headers = {"Nats-Rollup": "all", "nats-msg-id": "same", "content-type": "x", "X-Kept": "yes"}
    await buffer.append_many([NewEvent({"n": n}, headers=headers) for n in range(2)])
    await drain(buffer, NatsSink(server.url))

    first, _ = await server.messages()
    assert set(first.headers) == {"X-Kept", "Content-Type", "Nats-Msg-Id"}
    assert (first.headers["X-Kept"], first.headers["Content-Type"]) == ("yes", "application/json")


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"X-Nats-Msg-Id": "same"}},
        {"headers": {"X-Note": "Nats-Msg-Id: same"}},
        {"headers": {"X-Nats-Rollup": "all"}},
        {"content_type": "text/plain; Nats-Msg-Id: same"},
    ],
)
async def test_an_order_inside_another_header_loses_no_event(buffer, server, options):
    await server.start()
    await server.add_stream(allow_rollup_hdrs=True)
    await buffer.append_many([NewEvent(body, **options) for body in numbered(2)])
    await drain(buffer, NatsSink(server.url))
    assert len(await server.messages()) == 2


async def test_the_subject_goes_as_typed(buffer, server):
    await server.start()
    await server.add_stream()
    await buffer.append(b"x")
    await drain(buffer, NatsSink(f"{server.url}.Team/a+b#1"))
    assert [message.subject for message in await server.messages()] == ["events.in.Team/a+b#1"]


async def test_an_old_connection_is_replaced_without_failing_a_send(buffer, server, monkeypatch):
    monkeypatch.setattr("reservoir.forward.sinks.nats.CONNECTION_LIFE_SECONDS", 0, raising=False)
    await server.start()
    await server.add_stream()
    await buffer.append_many(numbered(20))
    forwarder = await drain(buffer, NatsSink(server.url))

    assert not metric(forwarder, "failures_total", kind="outage")
    assert len(await server.messages()) == 20
    async with await nats.connect(f"nats://127.0.0.1:{server.port}") as client:
        assert client.client_id > 20  # the server numbers its connections
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})


@pytest.mark.parametrize("scheme", ["tls", "TLS", "nats"])
async def test_nothing_goes_in_clear_under_tls_or_to_a_server_not_named(buffer, scheme):
    heard, strays = [], []

    async def greet(reader, writer):
        info = {"auth_required": True, "connect_urls": [f"127.0.0.1:{port_of(other)}"]}
        writer.write(f"INFO {json.dumps(info)}\r\n".encode())
        heard.append(await reader.readline())
        writer.close()

    def port_of(listener):
        return listener.sockets[0].getsockname()[1]

    await buffer.append(b"x")
    events = await buffer.claim()
    async with (
        await asyncio.start_server(lambda *_: strays.append(1), "127.0.0.1") as other,
        await asyncio.start_server(greet, "127.0.0.1") as named,
    ):
        sink = NatsSink(f"{scheme}://someone:@127.0.0.1:{port_of(named)}/events")
        failures = [await sink.send(events) for _ in range(3)]
        await sink.close()
        await until(lambda: len(heard) >= 3)

    assert {failure.kind for failure in failures} == {"outage"}
    assert strays == []
    if scheme == "nats":
        assert json.loads(heard[0].removeprefix(b"CONNECT"))["user"] == "someone"
    else:
        assert set(heard) == {b""}


def test_tls_is_refused_with_a_client_that_would_send_it_in_clear(monkeypatch):
    monkeypatch.setattr("nats.aio.client.__version__", "2.9.0")
    NatsSink("nats://127.0.0.1/events")
    with pytest.raises(InvalidRequest, match=r"tls:// needs nats-py 2\.17"):
        NatsSink("tls://127.0.0.1/events")


async def test_an_event_too_large_for_server_or_stream_is_dead_lettered(open_buffer, server):
    await server.start()
    await server.add_stream(max_msg_size=1000)
    buffer = await open_buffer(limits=Limits(max_event_bytes=None))
    await buffer.append_many([bytes(2000), bytes(2**20), b"fits"])
    await drain(buffer, NatsSink(server.url))

    errors = await dead_letters(buffer)
    assert "exceeds maximum" in errors[bytes(2000)]
    assert "the server takes 1048576" in errors[bytes(2**20)]
    assert [message.data for message in await server.messages()] == [b"fits"]


async def test_a_full_stream_is_an_outage(buffer, server):
    await server.start()
    await server.add_stream(max_msgs=2, discard="new")
    await buffer.append_many(numbered(10))
    async with forwarding(buffer, NatsSink(server.url)) as forwarder:
        await until(lambda: metric(forwarder, "failures_total", kind="outage") > 8)
    assert (await buffer.snapshot()).pending_rows == 8


@pytest.mark.parametrize(
    ("options", "credentials", "userinfo"),
    [
        (["--auth", "hunter@2"], {"token": "hunter@2"}, "hunter%402"),
        (
            ["--user", "me", "--pass", "hunter@2"],
            {"user": "me", "password": "hunter@2"},
            "me:hunter%402",
        ),
    ],
)
async def test_credentials_are_used_and_never_told(
    buffer, server, caplog, options, credentials, userinfo
):
    caplog.set_level("DEBUG")
    await server.start(*options)
    await server.add_stream(credentials)
    await buffer.append(b"x")
    wrong = NatsSink(server.url.replace("//", f"//{userinfo}3@"))
    async with forwarding(buffer, wrong):
        await until(lambda: "Authorization Violation" in caplog.text)
    [event] = await buffer.events()
    await drain(buffer, NatsSink(server.url.replace("//", f"//{userinfo}@")))

    assert (await buffer.snapshot()).delivered_rows == 1
    assert "hunter" not in f"{caplog.text} {event.error} {wrong!r}"
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "/",
        "/a.*",
        "/a.>",
        "/a..b",
        "/a%20b",
        "/a%0D%0APUB",
        ":port/a",
        "/a?b=c",
        "/a?",
        ":0/a",
        "/a%FF",
        "/a\tb",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(rest):
    with pytest.raises(InvalidRequest, match="nats://host:port/subject") as refusal:
        NatsSink(f"nats://me:hunter2@127.0.0.1{rest}")
    assert "hunter2" not in str(refusal.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nats", None)
    with pytest.raises(InvalidRequest, match="needs the nats extra"):
        NatsSink("nats://127.0.0.1/events")


def test_nats_is_imported_only_when_used():
    script = "import sys, reservoir.forward; sys.exit('nats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
