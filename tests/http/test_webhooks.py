"""Signed senders, and the headers that are kept for whoever verifies downstream."""

import gzip
import hashlib
import hmac
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook

from reservoir.http import Access, HttpSettings
from reservoir.senders import signatures
from tests.http.client import FORM, GZIP, JSON

pytestmark = pytest.mark.usefixtures("both_ways")

GITHUB_SECRET = "tidal-pool"
SECRET = "whsec_dGlkYWwtcG9vbC10aWRhbC1wb29s"
STANDARD_HEADERS = ["webhook-id", "webhook-timestamp", "webhook-signature"]
BODIES = [
    (b'{ "price" :1.10,\n\t"id": 18446744073709551617 }\n', JSON),
    (b"payload=%7B%22a%22%3A+1%7D&b=%e9", FORM),
]


def from_github(body, secret=GITHUB_SECRET):
    digest = hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
    return {"X-Hub-Signature-256": f"sha256={digest}"}


def from_standard(body, secret=SECRET, at=None, message_id="msg_1"):
    at = at or datetime.now(UTC)
    signature = Webhook(secret).sign(message_id, at, body.decode())
    values = [message_id, str(int(at.timestamp())), signature]
    return dict(zip(STANDARD_HEADERS, values, strict=True))


@pytest.mark.parametrize(("body", "headers"), BODIES)
async def test_a_github_signature_still_verifies_downstream(serve, body, headers):
    settings = HttpSettings(github_secret=GITHUB_SECRET, keep_headers=["X-Hub-Signature-256"])
    server = await serve(settings)
    assert (await server.append(body, headers | from_github(body))).status == 202
    (event,) = (await server.claim())["events"]
    assert event["headers"] == from_github(event["body"].encode())


@pytest.mark.parametrize(("body", "headers"), BODIES)
async def test_a_standard_signature_still_verifies_downstream(serve, body, headers):
    server = await serve(HttpSettings(webhook_secret=SECRET, keep_headers=STANDARD_HEADERS))
    assert (await server.append(body, headers | from_standard(body))).status == 202
    (event,) = (await server.claim())["events"]
    Webhook(SECRET).verify(event["body"], event["headers"], json_parse=False)
    assert event["body"].encode() == body


async def test_what_is_not_properly_signed_is_refused_before_admission(serve):
    settings = HttpSettings(github_secret=GITHUB_SECRET, webhook_secret=SECRET)
    # Ingress is paused and the body is not JSON, but a stranger must learn neither.
    server = await serve(settings, max_pending_rows=0)
    signed = from_standard(b"{")
    for headers in [
        {},
        from_github(b"{ "),
        from_github(b"{", secret="other"),
        {"X-Hub-Signature-256": ""},
        {"X-Hub-Signature-256": "sha256=é"},
        from_standard(b"{ "),
        from_standard(b"{", secret="whsec_b3RoZXI="),
        signed | {"webhook-id": "msg_2"},
        signed | {"webhook-timestamp": str(int(signed["webhook-timestamp"]) + 1)},
        signed | {"webhook-timestamp": "9" * 5000},
        signed | {"webhook-timestamp": "nan"},
        signed | {"webhook-signature": ""},
        {"webhook-signature": signed["webhook-signature"]},
    ]:
        assert (await server.append(b"{", JSON | headers)).refusal == (401, "unauthorized")
        assert (await server.batch(b"{", headers)).refusal == (401, "unauthorized")
    raw = [b"webhook-id: \xff", b"webhook-timestamp: 1", b"webhook-signature: v1,\xff"]
    assert (await (await server.begin(*raw, length=0)).reply()).status == 401


async def test_a_timestamp_may_be_five_minutes_off_and_no_more(serve, monkeypatch):
    now = 1_800_000_000
    monkeypatch.setattr(signatures, "time", SimpleNamespace(time=lambda: now))
    server = await serve(HttpSettings(webhook_secret=SECRET))
    for off_seconds, status in {-301: 401, -300: 202, 300: 202, 301: 401}.items():
        headers = from_standard(b"x", at=datetime.fromtimestamp(now + off_seconds, UTC))
        assert (await server.append(b"x", headers)).status == status


async def test_a_sender_that_is_changing_its_secret_is_accepted(serve):
    server = await serve(HttpSettings(webhook_secret=SECRET))
    headers = from_standard(b"x")
    headers["webhook-signature"] = f"v1,b2xk v1a,b2xk {headers['webhook-signature']}"
    assert (await server.append(b"x", headers)).status == 202


async def test_a_signature_covers_the_inflated_body(serve):
    server = await serve(HttpSettings(github_secret=GITHUB_SECRET))
    assert (await server.append(gzip.compress(b"x"), GZIP | from_github(b"x"))).status == 202


async def test_a_signature_or_a_token_will_do_for_ingest_and_a_signature_for_nothing_else(serve):
    access = Access(ingest_token="in", operate_token="op")
    server = await serve(HttpSettings(access=access, github_secret=GITHUB_SECRET))
    assert (await server.append(b"a", {"Authorization": "Bearer in"})).status == 202
    assert (await server.append(b"b", from_github(b"b") | {"Host": "hooks.example"})).status == 202
    assert (await server.post("/v1/claims", b"{}", from_github(b"{}"))).status == 401


async def test_a_redelivery_is_known_by_the_configured_header(serve):
    server = await serve(HttpSettings(key_header="X-GitHub-Delivery"))
    for headers in ({"x-github-delivery": "d-1"}, {"Idempotency-Key": "k-1"}):
        replies = [await server.append(headers=headers) for _ in range(2)]
        assert [reply.json["duplicate"] for reply in replies] == [False, True]
    assert [event.key for event in await server.buffer.events()] == ["d-1", "k-1"]


async def test_only_the_named_headers_are_kept(serve):
    sent = [("x-topic", "é"), ("X-Topic", "b"), ("X-Other", "c"), ("Authorization", "Bearer t")]
    plain, keeping = await serve(), await serve(HttpSettings(keep_headers=["X-Topic", "X-Absent"]))
    for server, kept in ((plain, {}), (keeping, {"X-Topic": "é, b"})):
        lines = [f"{name}: {value}".encode() for name, value in sent]
        for path in ("/v1/events", "/v1/events/batch"):
            await (await server.begin(*lines, length=3, sent=b"1\n2", path=path)).reply()
        events = (await server.claim(limit=9))["events"]
        assert [event["headers"] for event in events] == [kept] * 3


async def test_a_kept_header_that_is_not_utf_8_is_named(serve):
    server = await serve(HttpSettings(keep_headers=["X-Topic"]))
    reply = await (await server.begin(b"X-Topic: \xe9", length=1, sent=b"x")).reply()
    assert reply.refusal == (400, "invalid_event")
    assert "X-Topic" in reply.detail


async def test_svix_signs_under_its_own_names_and_its_retries_are_known(serve):
    server = await serve(HttpSettings(webhook_secret=SECRET, key_header="Webhook-Id"))
    signed = {name.replace("webhook", "Svix"): value for name, value in from_standard(b"x").items()}
    replies = [await server.append(b"x", signed) for _ in range(2)]
    assert [(each.status, each.json["duplicate"]) for each in replies] == [
        (202, False),
        (202, True),
    ]
    stale = from_standard(b"x", at=datetime.fromtimestamp(1, UTC))
    for body, headers, named in [
        (b"y", signed, "svix-signature"),
        (b"x", signed | {"Svix-id": "msg_2"}, "svix-signature"),
        (b"x", {name.replace("webhook", "svix"): stale[name] for name in stale}, "svix-timestamp"),
    ]:
        reply = await server.append(body, headers)
        assert (reply.status, reply.detail.split()[0]) == (401, named)


NEVER_KEPT = [
    *("Authorization", "Proxy-Authorization", "Cookie", "ce-token", "X-Api-Key", "X-Api_Key"),
    *("X-Auth-Key", "X-Functions-Key", "Cf-Access-Jwt-Assertion", "X-Amzn-Oidc-Data", "TE"),
    *("Content-Type", "Connection", "Accept-Encoding", "X-Forwarded-For", "X-Real-IP", "Via"),
]


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["ce-*"], {"CE-Id": "1", "ce-author": "2, 3"}),
        (["CE-*", "*-ID", "ce-id"], {"ce-id": "1", "ce-author": "2, 3", "X-Trace-Id": "4"}),
        (["c.-*", "X-Real-IP"], {"X-Real-IP": "no"}),
        (["*"], {"CE-Id": "1", "ce-author": "2, 3", "X-Trace-Id": "4"}),
    ],
)
async def test_a_wildcard_keeps_the_events_headers_and_no_others(serve, names, kept):
    server = await serve(HttpSettings(keep_headers=names))
    lines = [b"CE-Id: 1", b"ce-author: 2", b"Ce-Author: 3", b"X-Trace-Id: 4"]
    lines += [f"{name}: no".encode() for name in NEVER_KEPT]
    for path in ("/v1/events", "/v1/events/batch"):
        await (await server.begin(*lines, length=1, sent=b"1", path=path)).reply()
    assert [event.headers for event in await server.buffer.events()] == [kept] * 2
