"""The routes mounted in a user's application (the host), and the gate in another service."""

import gzip

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from reservoir import InvalidRequest, ReservoirError
from reservoir.http import Access, Gate, HttpSettings, Route, create_app, listen, problem_reply
from tests.http.client import GZIP, JSON, LINES, Client


@pytest.fixture
def mount(stack, open_buffer):
    async def mount(*middlewares, registry=None, **runner_options):
        buffer = await open_buffer()
        host = web.Application(middlewares=middlewares, client_max_size=100)
        host.add_subapp("/buffer", create_app(buffer, registry=registry))
        runner = web.AppRunner(host, **runner_options)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/buffer"
        return await stack.enter_async_context(Client(url, buffer))

    return mount


async def test_the_routes_work_under_a_prefix_with_their_own_limits(mount):
    server = await mount()
    assert (await server.append(bytes(2**20))).status == 202
    assert (await server.append(bytes(2**20 + 1))).status == 413
    assert (await server.settle(await server.claim(), "ack")).json == {"count": 1}
    assert (await server.get("/nowhere")).refusal == (404, "not_found")
    assert (await server.get("")).body == (await server.get("/")).body


async def test_the_hosts_other_paths_are_left_alone(mount):
    server = await mount()
    async with Client(server.url.removesuffix("/buffer")) as host:
        assert (await host.get("/elsewhere")).body == b"404: Not Found"


async def test_a_hosts_registry_is_the_one_served(mount):
    registry = CollectorRegistry()
    Counter("host_logins", "Logins.", registry=registry)
    server = await mount(registry=registry)
    assert registry.get_sample_value("reservoir_pending_rows") == 0
    assert b"host_logins_total" in (await server.get("/metrics")).body


async def test_json_that_the_host_inflated_is_not_inflated_twice(mount):
    server = await mount()
    assert (await server.append(gzip.compress(b'{"a": 1}\n'), JSON | GZIP)).status == 202
    assert (await server.batch(gzip.compress(b"[2, 3]"), JSON | GZIP)).status == 202
    assert await server.stored() == [b'{"a": 1}\n', b"2", b"3"]
    bomb = gzip.compress(b"[" + b" " * 2**21 + b"]")
    assert (await server.append(bomb, JSON | GZIP)).refusal == (413, "event_too_large")


async def test_truncated_gzip_that_the_host_let_through_stores_nothing(mount):
    server = await mount()
    for body, headers in ((b"{}\n{}\n{}\n", LINES), (b"[[1],[2],[3]]", JSON)):
        whole = gzip.compress(body, compresslevel=0)
        for length in range(len(whole) - 9):
            assert (await server.batch(whole[:length], headers | GZIP)).status in (400, 415)
    assert "auto_decompress=False" in (await server.append(gzip.compress(b"x"), GZIP)).detail
    assert await server.stored() == []


async def test_corrupt_gzip_in_a_host_is_a_400(mount, caplog):
    server = await mount()
    assert (await server.append(b"not gzip at all", JSON | GZIP)).status == 400
    # The host's aiohttp logs it once more, as it discards the rest.
    caplog.clear()


async def test_a_host_that_leaves_gzip_to_us_takes_all_of_it(mount):
    server = await mount(auto_decompress=False)
    assert (await server.batch(gzip.compress(b"1\n2"), LINES | GZIP)).json["count"] == 2


async def test_a_body_that_the_hosts_middleware_read_is_still_stored(mount):
    @web.middleware
    async def audit(request, handler):
        await request.read()
        return await handler(request)

    server = await mount(audit)
    await server.append(b"whole")
    assert await server.stored() == [b"whole"]


async def test_a_body_that_the_hosts_middleware_bit_into_is_never_accepted(mount, caplog):
    @web.middleware
    async def peek(request, handler):
        await request.content.read(2)
        return await handler(request)

    server = await mount(peek)
    assert (await (await server.begin(length=5, sent=b"whole")).reply()).status == 500
    assert await server.stored() == []
    assert "middleware of the host" in caplog.text
    caplog.clear()


async def test_another_service_gets_the_same_guard_bounds_and_errors():
    async def shout(request, body):
        if not body:
            raise InvalidRequest("say something")
        if body == b"busy":
            return problem_reply(ReservoirError("conflict", "it is held"), holder="a")
        return web.Response(body=body.upper())

    gate = Gate(HttpSettings(access=Access(operate_token="t")))
    app = gate.app([Route("POST", "/shout", shout, role="operate", max_body_bytes=4)])
    token = {"Authorization": "Bearer t"}
    async with listen(app, port=0) as url, Client(url) as client:
        assert (await client.post("/shout", gzip.compress(b"four"), token | GZIP)).body == b"FOUR"
        assert (await client.post("/shout", b"four")).status == 401
        assert (await client.post("/shout", b"five!", token)).status == 413
        assert (await client.post("/shout", b"", token)).refusal == (400, "invalid_request")
        assert (await client.post("/shout", b"busy", token)).json["holder"] == "a"


async def test_listen_does_not_vouch_for_an_application_without_a_gate():
    with pytest.raises(InvalidRequest, match="create_app"):
        async with listen(web.Application(), port=0):
            pass
