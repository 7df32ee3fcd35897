import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from reservoir import InvalidRequest, Limits, NewEvent
from reservoir.forward import NatsSink
from tests.forward.harness import (
    dead_letters,
    drain,
    forwarding,
    metric,
    numbered,
    until,
    until_figure,
)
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


async def test_kept_headers_arrive_but_give_the_stream_no_orders(buffer, server):
    await server.start()
    await server.add_stream(allow_rollup_hdrs=True)
    headers = {"Nats-Rollup": "all", "nats-msg-id": "same", "content-type": "x", "X-Kept": "yes"}
    await buffer.append_many([NewEvent({"n": n}, headers=headers) for n in range(2)])
    await drain(buffer, NatsSink(server.url))

    first, _ = await server.messages()
    assert set(first.headers) == {"X-Kept", "Content-Type", "Nats-Msg-Id"}
    assert (first.headers["X-Kept"], first.headers["Content-Type"]) == ("yes", "application/json")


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
    "rest", ["", "/", "/a.*", "/a.>", "/a..b", "/a%20b", "/a%0D%0APUB", ":port/a", "/a?b=c"]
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
