"""Tokens, web pages, where the server will listen, and TLS."""

import logging
import ssl

import aiohttp
import pytest

from reservoir import InvalidRequest
from reservoir.http import Access, HttpSettings, create_app, listen, listening

pytestmark = pytest.mark.usefixtures("both_ways")

TOKENS = {"ingest": "in-7f3a", "consume": "out-91c2", "operate": "op-55d0", "scrape": "sc-08be"}
ALL = Access(**{f"{role}_token": token for role, token in TOKENS.items()})

ROUTES = {
    "ingest": ["POST /v1/events", "POST /v1/events/batch"],
    "consume": [
        "POST /v1/claims",
        *(f"POST /v1/claims/1.1/{verb}" for verb in ("ack", "retry", "dead-letter", "extend")),
    ],
    "operate": [
        "GET /v1/events",
        "GET /v1/events/{seq}",
        "GET /v1/events/{seq}/body",
        "GET /v1/search",
        "GET /v1/export",
        "GET /v1/capacity",
        "GET /v1/limits",
        "GET /metrics",
        *(f"POST /v1/{verb}" for verb in ("replay", "pause", "resume", "limits")),
        "POST /v1/dead-letters/redrive",
        "POST /v1/dead-letters/purge",
    ],
}
for routes in ROUTES.values():
    routes += [
        r.replace("/v1", "/v1/streams/default") for r in routes if "/v1" in r and "." not in r
    ]
ROUTES["operate"] += ["GET /v1/doors", "POST /v1/import"]


def bearer(role):
    return {"Authorization": f"Bearer {TOKENS[role]}"}


async def refusals(server, headers):
    """How each role's routes turn these headers away; None where they do not."""
    found = {}
    for role, routes in ROUTES.items():
        asked = (route.format(seq=1).split() for route in routes)
        replies = [await server.request(*each, b"{}", headers) for each in asked]
        (found[role],) = {r.status if r.status in (401, 403) else None for r in replies}
    return tuple(found.values())


async def test_each_token_opens_its_own_routes(serve):
    server = await serve(HttpSettings(access=ALL))
    assert await refusals(server, {}) == (401, 401, 401)
    assert await server.stored() == []
    assert await refusals(server, bearer("ingest")) == (None, 403, 403)
    assert await refusals(server, bearer("consume")) == (403, None, 403)
    assert await refusals(server, bearer("operate")) == (None, None, None)


async def test_no_route_but_health_is_left_out_of_that(server):
    operations = server.description["paths"].items()
    described = {f"{verb.upper()} {path}" for path, verbs in operations for verb in verbs}
    asked = (route for routes in ROUTES.values() for route in routes)
    checked = {route.replace("1.1", "{token}").replace("default", "{stream}") for route in asked}
    assert described - checked == {"GET /healthz", "GET /readyz"}


@pytest.mark.parametrize(
    ("role", "expected"),
    [("ingest", (401, None, None)), ("consume", (None, 401, 401)), ("operate", (None, 401, 401))],
)
async def test_a_token_for_reading_events_shuts_every_way_to_read_them(serve, role, expected):
    server = await serve(HttpSettings(access=Access(**{f"{role}_token": TOKENS[role]})))
    assert await refusals(server, {}) == expected


@pytest.mark.parametrize("access", [ALL, Access(scrape_token=TOKENS["scrape"])])
async def test_the_scrape_token_opens_the_metrics_and_nothing_else(serve, access):
    server = await serve(HttpSettings(access=access))
    guarded = ROUTES["consume"] + ROUTES["operate"] + ROUTES["ingest"] * (access is ALL)
    for route in guarded:
        reply = await server.request(*route.format(seq=1).split(), b"{}", bearer("scrape"))
        assert reply.status == (200 if route == "GET /metrics" else 403), route
    assert (await refusals(server, {}))[1:] == (401, 401)


async def test_only_the_exact_token_passes(serve):
    server = await serve(HttpSettings(access=ALL))
    for value in ("Bearer", "Bearer in-7f3", "Bearer in-7f3aa", "Bearer IN-7F3A", "Basic in-7f3a"):
        reply = await server.append(headers={"Authorization": value})
        assert (reply.refusal, reply.headers["WWW-Authenticate"]) == (
            (401, "unauthorized"),
            "Bearer",
        )
    raw = await server.begin(b"Authorization: Bearer \xff\xed\xa0\x80", length=0)
    assert (await raw.reply()).status == 401
    assert (await server.append(headers={"Authorization": "bearer  in-7f3a"})).status == 202


async def test_a_stray_byte_does_not_stand_in_for_a_character(serve):
    server = await serve(HttpSettings(access=Access(ingest_token="a?")))
    assert (
        await (await server.begin(b"Authorization: Bearer a\xff", length=0)).reply()
    ).status == 401


async def test_health_and_the_page_need_no_token(serve):
    server = await serve(HttpSettings(access=ALL))
    for path in ("/healthz", "/readyz", "/", "/openapi.json"):
        assert (await server.get(path, {"Host": "balancer.example"})).status == 200


async def test_secrets_stay_out_of_reprs_replies_and_logs(serve, caplog):
    caplog.set_level(logging.DEBUG)
    settings = HttpSettings(access=ALL, github_secret="gh-7f3a", webhook_secret="whsec_7f3a")
    server = await serve(settings)
    broken = await server.begin(b"Authorization: Bearer in-7f3a\x01", length=0)
    long = await server.begin(b"Authorization: Bearer in-7f3a" + b"a" * 9000, length=0)
    replies = [
        await broken.reply(),
        await long.reply(),
        await server.get("/metrics", bearer("ingest")),
    ]
    assert [reply.status for reply in replies] == [400, 400, 403]
    with pytest.raises(InvalidRequest, match="ingest_token") as error:
        Access(ingest_token="in-7f3a\n")
    assert "7f3a" not in f"{settings!r} {[r.body for r in replies]} {caplog.text} {error.value}"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "localhost.rebound.example"},
        {"Host": "127.0.0.1.rebound.example:80"},
    ],
)
async def test_without_a_token_a_web_page_can_read_and_change_nothing(server, headers):
    assert await refusals(server, headers) == (403, 403, 403)
    assert await server.stored() == []


async def test_the_servers_own_names_and_page_are_let_in(serve):
    server = await serve(HttpSettings(access=Access(allowed_hosts=["Buffer.example"])))
    for host in ("localhost:8470", "LOCALHOST", "[::1]:8470", "192.0.2.7", "buffer.example.:443"):
        reply = await server.append(headers={"Host": host, "Origin": f"https://{host}"})
        assert reply.status == 202
    assert (await server.append(headers={"Host": "other.example"})).status == 403


async def test_allowing_every_host_still_keeps_other_sites_out(serve):
    server = await serve(HttpSettings(access=Access(allowed_hosts=["*"])))
    assert (await server.append(headers={"Host": "any.example"})).status == 202
    assert (await server.append(headers={"Origin": "https://other.example"})).status == 403


async def test_a_token_is_good_under_any_name(serve):
    server = await serve(HttpSettings(access=ALL))
    assert (await server.append(headers=bearer("ingest") | {"Host": "a.example"})).status == 202


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        (HttpSettings(), "ingest_token .* and operate_token"),
        (HttpSettings(github_secret="s"), "set operate_token"),
        (HttpSettings(access=Access(ingest_token="t")), "set operate_token"),
        (HttpSettings(access=Access(operate_token="t")), "set ingest_token"),
    ],
)
async def test_an_open_role_keeps_the_server_on_loopback(open_buffer, settings, missing):
    app = create_app(await open_buffer(), settings)
    for host in ("0.0.0.0", "::", "0"):
        with pytest.raises(InvalidRequest, match=f"{missing}.*allow_unprotected"):
            async with listen(app, host=host, port=0):
                pass


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        (HttpSettings(access=ALL), False),
        (HttpSettings(access=Access(operate_token="t"), github_secret="s"), False),
        (HttpSettings(access=Access(allow_unprotected=True)), True),
    ],
)
async def test_protection_or_asking_by_name_allows_more(
    open_buffer, monkeypatch, caplog, settings, warns
):
    # Loopback is made to look public, so that no test opens a port to the network.
    monkeypatch.setattr(listening, "_is_loopback", lambda address: False)
    async with listen(create_app(await open_buffer(), settings), port=0):
        assert ("anyone who can reach" in caplog.text) == warns


async def test_tls_is_served_from_a_certificate_and_key(open_buffer, certificate):
    cert, key = certificate
    app = create_app(await open_buffer())
    async with listen(app, port=0, tls_cert=cert, tls_key=key) as url:
        assert url.startswith("https://")
        trust = ssl.create_default_context(cafile=cert)
        async with aiohttp.ClientSession() as session:
            async with session.post(f"{url}/v1/events", data=b"x", ssl=trust) as reply:
                assert reply.status == 202
            with pytest.raises(aiohttp.ClientError):
                await session.get(url.replace("https", "http"))


async def test_bad_tls_files_are_named_and_never_fall_back_to_plain(open_buffer, certificate):
    cert, key = certificate
    app = create_app(await open_buffer())
    for files, cause in [
        ({"tls_key": key}, "needs tls_cert"),
        ({"tls_cert": cert}, "cert.pem"),
        ({"tls_cert": key, "tls_key": cert}, "key.pem"),
        ({"tls_cert": cert, "tls_key": key.with_name("absent")}, "No such file"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            async with listen(app, port=0, **files):
                pass


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (Access, "operate_token", ""),
        (Access, "operate_token", []),
        (Access, "scrape_token", ["a", "b c"]),
        (Access, "allowed_hosts", "buffer.example"),
        (Access, "allowed_hosts", ["https://buffer.example"]),
        (HttpSettings, "github_secret", ""),
        (HttpSettings, "max_batch_events", 0),
        (HttpSettings, "max_in_flight_bytes", -1),
        (HttpSettings, "read_timeout_seconds", 0),
        (HttpSettings, "keep_headers", ["X-A, X-B"]),
        (HttpSettings, "keep_headers", ["content-length"]),
        (HttpSettings, "keep_headers", ["AUTHORIZATION"]),
        (HttpSettings, "keep_headers", ["Cookie"]),
        (HttpSettings, "keep_headers", ["X-Gitlab-Token"]),
        (HttpSettings, "keep_headers", ["X-Token-*"]),
        (HttpSettings, "keep_headers", ["X-Forwarded-*"]),
        (HttpSettings, "key_header", "X-Api-Key"),
        (HttpSettings, "key_header", "ce-*"),
        (HttpSettings, "keep_alive_seconds", 0),
    ],
)
def test_a_setting_that_is_wrong_or_would_store_a_credential_is_named(make, name, value):
    with pytest.raises(InvalidRequest, match=name):
        make(**{name: value})
