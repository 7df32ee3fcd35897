"""Access behind a proxy, whose clients look local; and the count and log of denials."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reservoir.http import Access, HttpSettings
from tests.http.test_access import ALL, bearer, refusals
from tests.http.test_webhooks import GITHUB_SECRET, SECRET, from_github, from_standard
from tests.support.nginx import nginx

pytestmark = pytest.mark.usefixtures("both_ways")

# nginx speaks HTTP/1.1 by default from 1.29.7, and then only this header gives it away.
RECIPE_HEADER = re.search(
    r"proxy_set_header .*;", (Path(__file__).parents[2] / "docs/security.md").read_text()
)[0]
SIGNS = [
    *("Forwarded", "X-Forwarded-For", "x-forwarded-proto", "X-Forwarded-Anything", "X-Real-IP"),
    *("Via", "CF-Connecting-IP", "True-Client-IP", "X-Envoy-Expected-Rq-Timeout-Ms"),
]


@pytest.mark.parametrize(
    "directives", ["proxy_http_version 1.0;", f"proxy_http_version 1.1; {RECIPE_HEADER}"]
)
async def test_nginx_passes_signed_events_in_and_nothing_out(serve, tmp_path, directives):
    server = await serve(HttpSettings(webhook_secret=SECRET))
    with nginx(server.url, tmp_path, directives) as proxy:
        posted = await asyncio.to_thread(proxy.post, "/v1/events", b"mine", from_standard(b"mine"))
        assert posted.status == 202
        for route in ("GET /v1/events", "POST /v1/claims", "GET /v1/capacity", "GET /metrics"):
            reply = await asyncio.to_thread(proxy.request, *route.split())
            assert (reply.status, b"mine" in reply.body) == (403, False)
            assert "operate_token" in reply.json()["detail"]
        assert (await asyncio.to_thread(proxy.get, "/readyz")).status == 200
    assert [event["body"] for event in (await server.claim())["events"]] == ["mine"]


@pytest.mark.parametrize(
    "settings", [HttpSettings(github_secret="s"), HttpSettings(access=Access(ingest_token="t"))]
)
async def test_once_ingest_is_protected_open_routes_are_for_local_programs(serve, caplog, settings):
    server = await serve(settings)
    assert "set operate_token" in caplog.text
    assert await refusals(server, {}) == (401, None, None)
    for name in SIGNS:
        assert await refusals(server, {name: ""}) == (401, 403, 403), name


@pytest.mark.parametrize(
    "settings",
    [
        HttpSettings(),
        HttpSettings(access=ALL),
        HttpSettings(access=Access(ingest_token="in-7f3a", allow_unprotected=True)),
    ],
)
async def test_a_proxy_is_served_with_a_token_by_consent_or_where_nothing_is_protected(
    serve, caplog, settings
):
    server = await serve(settings)
    headers = bearer("operate") | dict.fromkeys(SIGNS, "192.0.2.7")
    assert (await server.get("/v1/events", headers)).status == 200
    assert "set operate_token" not in caplog.text


async def denied(server, headers=None):
    text = (await server.get("/metrics", headers)).body.decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return {each.labels["cause"]: each.value for each in families["reservoir_http_denied"].samples}


async def test_every_denial_is_counted_by_its_cause(serve):
    access = Access(ingest_token="in-7f3a")
    server = await serve(HttpSettings(access=access, github_secret=GITHUB_SECRET))
    assert set((await denied(server)).values()) == {0}
    for _ in range(6):
        await server.append(b"x", from_github(b"x", secret="other"))
    await server.batch(b"1", bearer("consume"))
    await server.append()
    await server.get("/v1/events", {"Via": "1.1 edge"})
    await server.get("/v1/events", {"Origin": "https://other.example"})
    assert (await server.batch(b"{", bearer("ingest"))).status == 400
    once = dict.fromkeys(["wrong_token", "no_credentials", "proxy", "web_page"], 1)
    assert await denied(server) == {"wrong_signature": 6, "role": 0, **once}

    server = await serve(HttpSettings(access=ALL))
    await server.append(headers=bearer("consume"))
    assert (await denied(server, bearer("operate")))["role"] == 1


async def test_each_cause_is_logged_once_a_minute_without_what_was_offered(
    serve, caplog, monkeypatch, clock
):
    monkeypatch.setattr("reservoir.throttle.time", SimpleNamespace(monotonic=clock.monotonic))
    server = await serve(HttpSettings(access=ALL, github_secret=GITHUB_SECRET))
    for seconds in (0, 1, 58, 1):
        clock.advance(seconds)
        await server.append(b"x", {"X-Hub-Signature-256": "sha256=offered"})
    await server.post("/v1/claims/offered/ack", headers={"Authorization": "Bearer offered"})

    first, second, token = [line for line in caplog.messages if line.startswith("denied")]
    assert "POST /v1/events from 127.0.0.1: X-Hub-Signature-256 does not match" in first
    assert "wrong_signature, 4 so far" in second
    assert "wrong_token, 1 so far" in token
    assert "offered" not in caplog.text
