import asyncio
import base64
import hmac
import json
import logging
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web
from prometheus_client import generate_latest
from standardwebhooks import Webhook, WebhookVerificationError

from reservoir import InvalidRequest, NewEvent
from reservoir.forward import HttpSink
from reservoir.forward.sinks.base import FailureKind
from reservoir.forward.sinks.http import retry_after_seconds
from tests.forward.harness import (
    SECRET,
    dead_letters,
    drain,
    forwarding,
    numbered,
    registry_of,
    until,
)

ODD_BODIES = {
    "application/x-www-form-urlencoded": b"payload=%7B%22a%22%3A+1%7D&z=%c3%a9",
    "application/json; charset=utf-8": b'{ "price" :1.10,\r\n\t"n": 18446744073709551617 }\n',
    "application/octet-stream": bytes(range(256)),
}


@pytest.fixture
async def send_one(buffer, downstream):
    """Send one event straight through a sink, and return the failure."""
    await buffer.append(b"x")
    events = await buffer.claim()

    async def send_one(**options):
        sink = HttpSink(downstream.url, **options)
        try:
            return await sink.send(events)
        finally:
            await sink.close()

    return send_one


@pytest.mark.parametrize("batch_events", [1, 10])
async def test_a_kept_github_signature_verifies_downstream(buffer, downstream, batch_events):
    def signature(body):
        return "sha256=" + hmac.new(b"hush", body, "sha256").hexdigest()

    for content_type, body in ODD_BODIES.items():
        headers = {"X-Hub-Signature-256": signature(body)}
        await buffer.append(body, content_type=content_type, headers=headers)
    ids = {event.body: event.id for event in await buffer.events()}
    await drain(buffer, HttpSink(downstream.url, batch_events=batch_events))

    assert {r.headers["Content-Type"]: r.body for r in downstream.taken} == ODD_BODIES
    for body, headers, _ in downstream.taken:
        assert headers["X-Hub-Signature-256"] == signature(body)
        assert headers["Idempotency-Key"] == ids[body]


async def test_a_stale_standard_webhooks_signature_is_replaced(buffer, downstream):
    webhook, then = Webhook(SECRET), datetime.now(UTC) - timedelta(hours=1)
    for content_type, body in ODD_BODIES.items():
        stale = {
            "Webhook-Id": "msg_1",
            "Webhook-Timestamp": str(int(then.timestamp())),
            "Webhook-Signature": webhook.sign("msg_1", then, body),
        }
        with pytest.raises(WebhookVerificationError, match="too old"):
            webhook.verify(body, stale)
        await buffer.append(body, content_type=content_type, headers=stale)
    await drain(buffer, HttpSink(downstream.url, secret=SECRET))

    assert sorted(downstream.bodies) == sorted(ODD_BODIES.values())
    for body, headers, _ in downstream.taken:
        webhook.verify(body, dict(headers), json_parse=False)
        assert headers.getall("webhook-id") == [headers["Idempotency-Key"]]


async def test_kept_headers_override_nothing_that_matters(buffer, downstream):
    forged = ["Content-Length", "transfer-encoding", "HOST", "Content-Encoding", "Content-Type"]
    forged += ["Idempotency-Key", "Connection", "Expect", "Upgrade", "authorization"]
    await buffer.append({"a": 1}, headers=dict.fromkeys(forged, "1") | {"X-Kept": "é ok"})
    await drain(buffer, HttpSink(downstream.url, headers={"Authorization": "Bearer ours"}))

    [(body, headers, _)] = downstream.taken
    assert json.loads(body) == {"a": 1}
    assert "1" not in headers.values()
    assert (headers["X-Kept"], headers["Authorization"]) == ("é ok", "Bearer ours")


@pytest.mark.parametrize(
    ("kind", "statuses"),
    [
        (None, [200, 202, 204]),
        (FailureKind.REJECTED, [400, 413, 415, 422]),
        (FailureKind.OUTAGE, [429]),
        (FailureKind.FAILED, [304, 401, 403, 404, 405, 408, 409, 410, 500, 502, 503, 504]),
    ],
)
async def test_each_status_has_its_meaning(send_one, downstream, kind, statuses):
    for status in statuses:
        downstream.answer = lambda _, status=status: status
        failure = await send_one()
        assert (failure and failure.kind) is kind, status


async def test_the_statuses_that_reject_can_be_chosen(send_one, downstream):
    downstream.answer = lambda _: 409
    assert (await send_one(reject_statuses=[409])).kind is FailureKind.REJECTED
    downstream.answer = lambda _: 400
    assert (await send_one(reject_statuses=[])).kind is FailureKind.FAILED


@pytest.mark.parametrize("status", [301, 302, 307])
async def test_a_redirect_is_not_followed(send_one, downstream, status):
    downstream.answer = lambda _: web.Response(status=status, headers={"Location": "/other"})
    assert (await send_one())[:2] == (
        FailureKind.FAILED,
        f"HTTP {status}: redirects are not followed",
    )
    assert [request.path for request in downstream.seen] == ["/hook"]


async def test_a_refused_connection_is_an_outage_and_a_broken_one_may_not_be(send_one, downstream):
    downstream.answer = lambda _: downstream.raw.transport.abort() or 500
    assert (await send_one()).kind is FailureKind.DROPPED
    await downstream.stop()
    assert (await send_one())[:2] == (FailureKind.OUTAGE, "cannot connect: Connection refused")


async def test_retry_after_makes_a_failure_an_outage(send_one, downstream):
    downstream.answer = lambda _: web.Response(status=503, headers={"Retry-After": "12"})
    assert await send_one() == (FailureKind.OUTAGE, "HTTP 503", 12, None)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": " 1.5 "}, 1.5),
        ({"Retry-After": "9" * 5000}, float("inf")),
        ({"Retry-After": "Thu, 01 Jan 1970 00:02:00 GMT"}, 20),
        ({"Retry-After": "Thu Jan  1 00:02:00 1970"}, 20),
        ({"Retry-After": "Thu, 01 Jan 1970 00:00:01 GMT"}, 0),
        ({"Retry-After": "1 Jan 2040 00:01:00 GMT", "Date": "1 Jan 2040 00:00:00 GMT"}, 60),
        *[({"Retry-After": junk}, None) for junk in ("", "-1", "nan", "soon", "²", "1.2.3")],
    ],
)
def test_retry_after_is_read_as_seconds_or_as_a_date(headers, seconds):
    assert retry_after_seconds(headers, now=100) == seconds


@pytest.mark.parametrize("status", [200, 500])
async def test_an_endless_reply_is_not_read_to_its_end(send_one, downstream, status):
    async def endless(_):
        response = web.StreamResponse(status=status)
        await response.prepare(downstream.raw)
        while True:
            await response.write(b"\x1b[2J\xff\n" * 10_000)
            await asyncio.sleep(0.001)

    downstream.answer = endless
    failure = await asyncio.wait_for(send_one(), 10)
    if status == 200:
        assert failure is None
    else:
        assert len(failure.error) < 500
        assert failure.error.isprintable()


async def test_no_secret_reaches_logs_metrics_or_stored_errors(buffer, downstream, caplog):
    caplog.set_level(logging.DEBUG, "reservoir")
    basic = base64.b64encode(b"someone:pass/word").decode()
    private = ["pass/word", "pass%2Fword", basic, "in-the-path", "in-the-query", "in-a-header"]
    url = f"http://someone:pass%2Fword@127.0.0.1:{downstream.port}/in-the-path?t=in-the-query"
    sink = HttpSink(url, headers={"X-Key": "Token in-a-header"}, secret=SECRET)

    def echo(request):
        quoted = f"no {request.path} {request.headers['Authorization']} {request.headers['X-Key']}"
        return web.Response(status=400 if request.body == b"bad" else 500, text=quoted)

    downstream.answer = echo
    await buffer.append_many([b"bad", *numbered(5)])
    async with forwarding(buffer, sink) as forwarder:
        await until(lambda: "is failing" in caplog.text)

    assert downstream.seen[0].headers["Authorization"] == f"Basic {basic}"
    assert downstream.seen[0].path == "/in-the-path?t=in-the-query"
    assert await dead_letters(buffer) == {b"bad": "HTTP 400: no *** *** Token ***"}
    told = f"{caplog.text} {sink!r} {generate_latest(registry_of(forwarder))}"
    told += repr([event.error for event in await buffer.events()])
    assert [text for text in [*private, SECRET[6:]] if text in told] == []


@pytest.mark.parametrize(
    "options",
    [
        {"url": "ftp://user:hunter2@127.0.0.1/"},
        {"url": "http://user:hunter2@127.0.0.1:port/"},
        {"url": "user:hunter2@127.0.0.1"},
        {"url": "http:///hunter2"},
        {"url": "http://user:hunter2@127.0.0.1/", "headers": {"authorization": "x"}},
        {"headers": {"X-Key": "hunter2\r\nHost: other"}},
        {"headers": {"X-Key: hunter2": ""}},
        {"headers": {"content-length": "1"}},
        {"secret": "hunter2!"},
        {"batch_events": 0},
        {"reject_statuses": [200]},
    ],
)
def test_bad_options_are_refused_without_quoting_them(options):
    with pytest.raises(InvalidRequest) as refusal:
        HttpSink(**{"url": "http://127.0.0.1/"} | options)
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__context__ is None


# JSON Lines


def as_json(bodies):
    return [NewEvent(body, content_type="application/json") for body in bodies]


async def test_a_batch_has_one_line_per_event_and_changes_no_value(buffer, downstream):
    bodies = [b'{\r\n "n": 1.10,\n "big": 18446744073709551617\n}\n', '"a\\nb\u2028"'.encode()]
    await buffer.append_many(as_json(bodies))
    await drain(buffer, HttpSink(downstream.url, batch_events=10, secret=SECRET))

    [(body, headers, _)] = downstream.taken
    assert body == b'{   "n": 1.10,  "big": 18446744073709551617 }\n' + bodies[1] + b"\n"
    assert headers["Content-Type"] == "application/x-ndjson"
    Webhook(SECRET).verify(body, dict(headers), json_parse=False)


async def test_what_is_no_json_goes_by_itself_untouched_and_in_order(buffer, downstream):
    broken = [b"1\n2", b"", b'"\xff"', b"\xef\xbb\xbf1", b"[" * 100_000]
    await buffer.append_many([*as_json([b"1", b"2", *broken]), b"3", *as_json([b"4", b"5"])])
    await drain(buffer, HttpSink(downstream.url, batch_events=10), ordered=True)
    assert downstream.bodies == [b"1\n2\n", *broken, b"3", b"4\n5\n"]


async def test_a_batch_is_bounded_in_events_and_in_bytes(buffer, downstream):
    await buffer.append_many(as_json([b"1", b"2", b"3", b"4", b"55555", b"6", b"7" * 20, b"8"]))
    await drain(buffer, HttpSink(downstream.url, batch_events=3, batch_bytes=8), ordered=True)
    assert downstream.bodies == [b"1\n2\n3\n", b"4\n55555\n", b"6\n", b"7" * 20 + b"\n", b"8\n"]


@pytest.mark.parametrize("status", [400, 500])
async def test_a_refused_batch_costs_only_its_bad_event(buffer, downstream, status):
    downstream.answer = lambda request: status if b"13" in request.body.split() else 200
    await buffer.append_many(as_json(numbered(40)))
    await drain(buffer, HttpSink(downstream.url, batch_events=40))

    assert list(await dead_letters(buffer)) == [b"13"]
    assert sorted(map(int, b"".join(downstream.bodies).split())) == [*range(13), *range(14, 40)]
    keys = {request.headers["Idempotency-Key"]: request.body for request in downstream.seen}
    assert len(keys) == len({request.body for request in downstream.seen})
