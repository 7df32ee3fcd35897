"""The HTTP sink against servers that are written byte by byte."""

import asyncio
import base64
import re
import socket
import ssl
import struct
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest

from reservoir import InvalidRequest
from reservoir.forward import HttpSink
from reservoir.forward.sinks.base import FailureKind
from tests.support import free_port, program

OK = b"HTTP/1.1 200 OK\r\n"
EMPTY = b"Content-Length: 0\r\n\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"


class Server:
    """Answers each request by `steps`: bytes to write, or a function of the two streams."""

    def __init__(self, steps):
        self.steps, self.heads, self.writers = steps, [], []

    async def handle(self, reader, writer):
        self.writers.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                self.heads.append(head)
                length = re.search(r"Content-Length: (\d+)", head)
                await reader.readexactly(int(length[1]) if length else 0)
                for step in self.steps:
                    writer.write(step) if isinstance(step, bytes) else await step(reader, writer)
        writer.close()


async def pause(reader, writer):
    await asyncio.sleep(0.02)


async def hang_up(reader, writer):
    writer.close()


async def reset(reader, writer):
    no_linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    writer.transport.abort()


async def endless_headers(reader, writer):
    while True:
        writer.write(b"X-More: 1\r\n" * 100)
        await writer.drain()
        await asyncio.sleep(0)


def tunnel_to(port):
    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    return tunnel


@asynccontextmanager
async def http_sink(url, **options):
    sink = HttpSink(url, **options)
    try:
        yield sink
    finally:
        await sink.close()


@pytest.fixture
async def serve():
    async def serve(*steps, host="127.0.0.1", port=0, tls=None):
        server = Server(steps)
        listener = await asyncio.start_server(server.handle, host, port, ssl=tls)
        stack.callback(listener.close)
        stack.callback(lambda: [writer.transport.abort() for writer in server.writers])
        server.port = listener.sockets[0].getsockname()[1]
        server.url = f"http://{host}:{server.port}"
        return server

    async with AsyncExitStack() as stack:
        yield serve


@pytest.fixture
async def events(buffer):
    await buffer.append(b"x", headers={"Host": "stored", "user-agent": "stored"})
    return await buffer.claim()


@pytest.fixture
def send(events):
    async def send(url, **options):
        async with http_sink(url, **options) as sink:
            return await asyncio.wait_for(sink.send(events), 10)

    return send


# What surrounds the status

DELIVERIES = {
    "a long header": [OK + b"X: " + b"a" * 9000 + b"\r\n" + EMPTY],
    "a huge header": [OK + b"X: " + b"a" * 3_000_000 + b"\r\n" + EMPTY],
    "many headers": [OK + b"Set-Cookie: a=b\r\n" * 5000 + EMPTY],
    "endless headers": [OK, endless_headers],
    "a broken header": [OK + b"no colon\r\nX Y: \0\r\n" + EMPTY],
    "two lengths": [OK + b"Content-Length: 1\r\nContent-Length: x\r\n\r\n"],
    "a length and chunks": [OK + b"Content-Length: 1\r\n" + CHUNKED],
    "a stalled head": [OK + b"X: "],
    "a cut head": [OK + b"X: ", hang_up],
    "a broken chunk": [OK + CHUNKED + b"zz\r\n"],
    "a broken later chunk": [OK + CHUNKED, pause, b"zz\r\n"],
    "a stalled body": [OK + b"Content-Length: 9\r\n\r\nab"],
    "a cut body": [OK + b"Content-Length: 9\r\n\r\nab", hang_up],
    "too much body": [OK + EMPTY + b"surplus"],
    "false gzip": [OK + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\nab"],
    "a 204 with a body": [b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\nab"],
    "a reset": [OK + b"Content-Length: 9\r\n\r\n", pause, reset],
    "interim replies": [b"HTTP/1.1 100 Continue\r\n\r\n" * 50, pause, OK + EMPTY],
    "a huge interim": [b"HTTP/1.1 103 \r\nLink: " + b"a" * 99_000, pause, b"\r\n\r\n" + OK + EMPTY],
    "a split status": [b"HTTP/1.1 2", pause, b"02 Accepted\r\n" + EMPTY],
    "no reason": [b"HTTP/1.1 299\r\n" + EMPTY],
    "an odd reason": [b"HTTP/1.1 200 \xff\0" + b"k" * 99_000 + b"\r\n" + EMPTY],
    "odd spacing": [b"\r\nhttp/1.0  200\tOK\nContent-Length: 0\n\n"],
    "an odd version": [b"HTTP/2 200\r\n" + EMPTY],
}
NO_DELIVERIES = {
    "only an interim reply": [b"HTTP/1.1 100 Continue\r\n\r\n", hang_up],
    "a status in an interim header": [b"HTTP/1.1 103 \r\n" + OK + b"\r\n", hang_up],
    "an upgrade": [b"HTTP/1.1 101 Switching Protocols\r\n\r\n" + OK + EMPTY],
    "four digits": [b"HTTP/1.1 200", pause, b"0 OK\r\n" + EMPTY],
    "another protocol": [b"220 mail ready\r\n" + OK + EMPTY],
    "a status in an error's body": [b"HTTP/1.1 500 Oops\r\n" + CHUNKED + OK + EMPTY],
    "a rejection whose headers are lost": [b"HTTP/1.1 413 Large\r\nRetry-Af", hang_up],
}


@pytest.mark.parametrize("steps", DELIVERIES.values(), ids=DELIVERIES)
async def test_a_final_2xx_is_a_delivery_whatever_surrounds_it(serve, send, steps):
    assert await send((await serve(*steps)).url) is None


@pytest.mark.parametrize("steps", NO_DELIVERIES.values(), ids=NO_DELIVERIES)
async def test_nothing_else_is_a_delivery_or_a_rejection(serve, send, steps):
    assert (await send((await serve(*steps)).url)).kind in (FailureKind.FAILED, FailureKind.DROPPED)


async def test_a_connections_last_status_does_not_answer_its_next_request(serve, events):
    server = await serve(OK + EMPTY)
    async with http_sink(server.url) as sink:
        assert await sink.send(events) is None
        server.steps = [hang_up]
        assert (await sink.send(events)).kind is FailureKind.DROPPED
    assert len(server.writers) == 1


async def test_a_reply_that_came_unasked_does_not_answer_the_next_request(serve, events):
    server = await serve(OK + EMPTY)
    async with http_sink(server.url) as sink:
        assert await sink.send(events) is None
        server.writers[0].write(OK + EMPTY)
        await asyncio.sleep(0.05)
        server.steps = [b"HTTP/1.1 500 Oops\r\n" + EMPTY]
        assert (await sink.send(events)).kind is FailureKind.FAILED


async def test_a_cancelled_send_leaves_no_connection_for_its_late_reply(serve, events):
    async def cancel(reader, writer):
        sending.cancel()

    server = await serve(cancel)
    async with http_sink(server.url) as sink:
        await asyncio.wait([sending := asyncio.create_task(sink.send(events))])
        server.steps = [OK + EMPTY]
        assert await sink.send(events) is None
    assert (sending.cancelled(), len(server.writers)) == (True, 2)


@pytest.mark.parametrize("stall", ["a stalled head", "a stalled body"])
async def test_the_rest_of_a_2xx_does_not_outlast_a_short_timeout(serve, send, stall):
    server = await serve(*DELIVERIES[stall])
    assert await asyncio.wait_for(send(server.url), 0.9) is None


async def test_a_rejection_with_a_long_header_is_still_one(serve, send):
    server = await serve(b"HTTP/1.1 422 No\r\nX: " + b"a" * 9000 + b"\r\n" + EMPTY)
    assert (await send(server.url)).kind is FailureKind.REJECTED


@pytest.mark.parametrize("status", [400, 409, 413, 415, 422])
@pytest.mark.parametrize("when", [b"7", b"Sun, 01 Jan 2040 00:00:07 GMT"])
async def test_a_rejection_with_retry_after_is_temporary(serve, send, status, when):
    head = b"HTTP/1.1 %d No\r\nDate: Sun, 01 Jan 2040 00:00:00 GMT\r\nRetry-After: %s\r\n"
    server = await serve(head % (status, when) + EMPTY)
    assert await send(server.url, reject_statuses=[status]) == (
        FailureKind.OUTAGE,
        f"HTTP {status}",
        7,
        None,
    )


async def test_an_unreadable_retry_after_still_means_not_never(serve, send):
    server = await serve(b"HTTP/1.1 413 No\r\nretry-after: soon\r\n" + EMPTY)
    assert (await send(server.url)).kind is FailureKind.FAILED


# Where, and as, it was typed


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        *[(same, same) for same in ("/a%2fb%7E%41", "/a/../b/./c", "//a//", "/a?", "/100%")],
        *[(same, same) for same in ("/?sig=a%2Fb%3d%3A+c&&d", "/a;b=[c]|?d={e}&f=?")],
        ("", "/"),
        ("?a", "/?a"),
        ("/é b#fragment", "/%C3%A9%20b"),
    ],
)
async def test_the_path_and_query_go_as_typed(serve, send, typed, sent):
    server = await serve(OK + EMPTY)
    await send(server.url + typed)
    assert server.heads[0].startswith(f"POST {sent} HTTP/1.1\r\n")
    await send("http://127.0.0.1:9" + typed, proxy=server.url)
    assert server.heads[1].startswith(f"POST http://127.0.0.1:9{sent} HTTP/1.1\r\n")


async def test_the_operators_headers_and_credentials_go_as_typed(serve, send):
    server = await serve(OK + EMPTY)
    url = server.url.replace("//", "//a%40b:%FF+%25@")
    await send(url, headers={"Host": "hooks.test", "User-Agent": "ours"})
    basic = base64.b64encode(b"a@b:\xff+%").decode()
    lines = set(server.heads[0].splitlines())
    assert {"Host: hooks.test", "User-Agent: ours", f"Authorization: Basic {basic}"} <= lines
    assert "stored" not in server.heads[0]


async def test_neither_the_environment_nor_a_cookie_changes_a_request(
    serve, events, monkeypatch, tmp_path
):
    server, proxy = await serve(OK + b"Set-Cookie: a=b\r\n" + EMPTY), await serve(OK + EMPTY)
    (tmp_path / "netrc").write_text("default login me password pw\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    async with http_sink(f"http://localhost:{server.port}") as sink:
        await sink.send(events)
        await sink.send(events)
    first, second = server.heads
    assert first == second
    assert "Authorization" not in first


async def test_a_name_that_moves_is_followed_under_steady_traffic(serve, events, monkeypatch):
    old = await serve(OK + EMPTY)
    new = await serve(OK + EMPTY, host="127.0.0.2", port=old.port)
    address, resolve = "127.0.0.1", socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *rest, **more: resolve(address, *rest, **more)
    )
    loop = asyncio.get_running_loop()
    clock, skipped = loop.time, 0
    monkeypatch.setattr(loop, "time", lambda: clock() + skipped)
    async with http_sink(f"http://localhost:{old.port}") as sink:
        while skipped < 45:
            assert await sink.send(events) is None
            address, skipped = "127.0.0.2", skipped + 1
    assert len(new.heads) > 10
    assert len(old.writers) + len(new.writers) <= 3


# Proxies

PROXY_BASIC = base64.b64encode(b"someone:hunter@2").decode()


def with_login(proxy):
    return proxy.url.replace("//", "//someone:hunter%402@")


async def test_a_plain_request_goes_to_the_proxy_with_its_credentials(serve, send):
    target, proxy = await serve(OK + EMPTY), await serve(OK + EMPTY)
    assert await send(target.url, proxy=with_login(proxy)) is None
    assert f"Proxy-Authorization: Basic {PROXY_BASIC}\r\n" in proxy.heads[0]
    assert "\nAuthorization" not in proxy.heads[0]
    assert target.heads == []


async def test_a_connection_to_the_proxy_is_reused(serve, events):
    proxy = await serve(OK + EMPTY)
    async with http_sink((await serve()).url, proxy=with_login(proxy)) as sink:
        assert [await sink.send(events) for _ in range(3)] == [None] * 3
    assert len(proxy.writers) == 1


async def test_a_tunnel_keeps_each_partys_credentials_from_the_other(
    serve, send, tmp_path, monkeypatch
):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options += " -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *options.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)
    target = await serve(b"HTTP/1.1 502 Bad Gateway\r\n" + EMPTY, tls=tls)
    proxy = await serve(OK + b"\r\n", tunnel_to(target.port))
    url = f"https://me:pw@127.0.0.1:{target.port}/a%2fb"

    failure = await send(url, proxy=with_login(proxy))
    assert (failure.kind, "CERTIFICATE_VERIFY_FAILED" in failure.error) == (
        FailureKind.OUTAGE,
        True,
    )
    trusting = ssl.create_default_context(cafile=cert)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    assert (
        await send(url, proxy=with_login(proxy))
    ).kind is FailureKind.FAILED  # the target's own 502
    target.steps = [OK + CHUNKED + b"zz\r\n"]
    assert await send(url, proxy=with_login(proxy)) is None

    assert proxy.heads[-1].startswith(f"CONNECT 127.0.0.1:{target.port} ")
    assert PROXY_BASIC in proxy.heads[-1]
    assert "\nAuthorization" not in proxy.heads[-1]
    assert target.heads[-1].startswith("POST /a%2fb ")
    assert PROXY_BASIC not in target.heads[-1]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    "head",
    [
        *("407 Who", "502 No", "503 No", "504 No"),
        "400 No\r\nX-Squid-Error: ERR_INVALID_URL 0",
        "400 No\r\nProxy-Status: edge; error=http_request_denied",
    ],
)
async def test_a_proxys_own_error_blames_no_event_and_tells_no_secret(serve, send, scheme, head):
    quoted = f"someone hunter@2 {PROXY_BASIC}"
    proxy = await serve(f"HTTP/1.1 {head}\r\n\r\n{quoted}".encode(), hang_up)
    options = {"proxy": with_login(proxy), "reject_statuses": range(400, 600)}
    failure = await send(f"{scheme}://127.0.0.1:9/", **options)
    assert failure.kind is FailureKind.OUTAGE
    assert "proxy" in failure.error
    assert head[:3] in failure.error
    assert [word for word in quoted.split() if word in failure.error] == []


async def test_a_rejection_that_a_proxy_passes_on_is_still_one(serve, send):
    proxy = await serve(b"HTTP/1.1 400 No\r\nProxy-Status: edge\r\n" + EMPTY)
    assert (await send("http://127.0.0.1:9/", proxy=proxy.url)).kind is FailureKind.REJECTED


@pytest.mark.parametrize("steps", [[hang_up], [OK + b"\r\n", hang_up], [OK + b"\0\r\n\r\n"]])
async def test_a_tunnel_that_fails_is_an_outage_even_after_a_200(serve, send, steps):
    proxy = await serve(*steps)
    assert (await send("https://127.0.0.1:9/", proxy=proxy.url)).kind is FailureKind.OUTAGE


async def test_a_proxy_that_is_down_is_named_and_not_gone_around(serve, send):
    target = await serve(OK + EMPTY)
    failure = await send(target.url, proxy=f"http://127.0.0.1:{free_port()}")
    assert failure[:2] == (
        FailureKind.OUTAGE,
        "cannot connect through the proxy: Connection refused",
    )
    assert target.heads == []


@pytest.mark.parametrize(
    "proxy", ["socks5://{}", "{}:3128", "http://{}:port", "http://{}/a.pac", "http://me:1#{}"]
)
def test_a_bad_proxy_is_refused_without_quoting_it(proxy):
    with pytest.raises(InvalidRequest, match="proxy must look like") as refusal:
        HttpSink("http://127.0.0.1/", proxy=proxy.format("me:hunter2@127.0.0.1"))
    assert "hunter2" not in str(refusal.value)
