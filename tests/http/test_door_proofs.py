"""Whom a door admits."""

import base64
import hmac
import json
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook
from twilio.request_validator import RequestValidator

from reservoir.http import Access, Door, HttpSettings
from tests.http.client import FORM, JSON
from tests.support.makers import (
    MAKERS,
    OTHER_SECRET,
    PUBLIC_URL,
    TIMED,
    Slack,
    Standard,
    Stripe,
    Svix,
    Twilio,
)

pytestmark = pytest.mark.usefixtures("both_ways")

TOKEN = "t0ken+of/the=door"


@pytest.mark.parametrize("maker", MAKERS, ids=repr)
async def test_any_secret_admits_and_a_retry_is_stored_once_whatever_its_body(door, maker):
    server = await door(maker.door(OTHER_SECRET, maker.secret))
    events = [maker.event(1), maker.event(1, attempt=1), type(maker)(OTHER_SECRET).event(2)]
    replies = [await server.post(*event.to("a")) for event in events]
    assert [reply.status for reply in replies] == [200] * 3
    assert replies[0].body == replies[1].body
    assert [event.body for event in await server.at_door()] == [events[0].body, events[2].body]


@pytest.mark.parametrize("maker", MAKERS, ids=repr)
async def test_a_wrong_or_missing_proof_is_401_before_admission(door, maker):
    server = await door(maker.door(), max_pending_rows=0)
    for good in (maker.event(1), maker.event(2)):
        signed = [name for name in good.headers if "sig" in name.lower() or "Hmac" in name]
        for bad in [
            type(maker)(OTHER_SECRET).event(1),
            good._replace(body=good.body + b"x"),
            good._replace(body=b""),
            good._replace(headers={n: v for n, v in good.headers.items() if n not in signed}),
            good._replace(headers=good.headers | dict.fromkeys(signed, "")),
            good._replace(headers=good.headers | dict.fromkeys(signed, "t=é,v1=é v1,é")),
            good._replace(headers={"Authorization": f"Bearer {maker.secret}"}),
        ]:
            assert (await server.post(*bad.to("a"))).refusal == (401, "unauthorized")
        raw = [name.encode() + b": t=\xff,v1=\xff" for name in signed]
        assert (await (await server.begin(*raw, length=0, path="/in/a")).reply()).status == 401
        assert (await server.post(*good.to("a"))).refusal == (503, "pending_rows")


@pytest.mark.parametrize("maker", TIMED, ids=repr)
async def test_a_timed_proof_may_be_five_minutes_off_and_no_more(door, maker, monkeypatch):
    server, now = await door(maker.door()), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    for seconds_ago, status in {300: 200, -300: 200, 301: 401, -301: 401}.items():
        reply = await server.post(*maker.event(seconds_ago, seconds_ago=seconds_ago).to("a"))
        assert reply.status == status
    assert "from this server's clock" in reply.detail
    assert len(await server.at_door()) == 2


async def test_an_id_that_was_not_signed_cannot_pass_beside_one_that_was(door):
    server, event = await door(Svix().door()), Svix().event(1)
    forged = event._replace(headers=event.headers | {"webhook-id": "key-2"})
    assert (await server.post(*forged.to("a"))).status == 401


async def test_twilio_signs_the_public_url_with_or_without_its_port_and_gets_twiml(door):
    twilio = Twilio()
    server = await door(twilio.door())
    with_port = PUBLIC_URL.replace(".com", ".com:443")
    reply = await server.post(*twilio.event(1, url=with_port).to("a"))
    assert (reply.status, reply.headers["Content-Type"]) == (200, "text/xml")
    assert reply.body.endswith(b"<Response/>")
    refusal = await server.post(*twilio.event(3, url=f"{server.url}/in/a").to("a"))
    assert f"does not call public_url, {PUBLIC_URL}" in refusal.detail

    sign = RequestValidator(twilio.secret).compute_signature
    newer = {
        "X-Twilio-Signature": sign(PUBLIC_URL, {"a": "b"}, "HMAC_SHA256"),
        "X-Twilio-Webhooks-Signature-Settings": "key=k,algorithm=HMAC_SHA256",
    }
    assert (await server.post("/in/a", b"a=b", FORM | newer)).status == 200
    # Without bodySHA256, the signature of a URL says nothing of a body that is no form.
    of_the_url = {"X-Twilio-Signature": sign(PUBLIC_URL, {})}
    assert (await server.post("/in/a", b"{}", JSON | of_the_url)).status == 401


async def test_slacks_challenge_is_answered_only_if_signed_and_is_not_stored(door):
    server = await door(Slack().door())
    body = json.dumps({"type": "url_verification", "challenge": "<b>3eZ"}).encode()
    reply = await server.post("/in/a", body, JSON | Slack().sign(body, "", int(time.time())))
    assert (reply.status, reply.body) == (200, b"<b>3eZ")
    assert reply.headers["Content-Type"] == "text/plain"
    forged = Slack(OTHER_SECRET).sign(body, "", int(time.time()))
    assert (await server.post("/in/a", body, JSON | forged)).status == 401
    assert await server.at_door() == []


async def test_a_standard_challenge_is_answered_as_the_sdk_expects_and_is_not_stored(door):
    server = await door(Standard().door())
    reply = await server.post("/in/a", b"", {"webhook-challenge": "c-1"})
    response = reply.headers["webhook-challenge-response"]
    Webhook(Standard().secret).verify_endpoint_verification_response("c-1", response)
    assert (reply.status, await server.at_door()) == (204, [])


@pytest.mark.parametrize(
    ("settings", "spell"),
    [
        ({}, lambda key: hmac.digest(key, b"x", "sha256").hex().upper()),
        (
            {"signature_algorithm": "sha1", "signature_prefix": "HMAC "},
            lambda key: "HMAC " + hmac.digest(key, b"x", "sha1").hex(),
        ),
        (
            {"signature_algorithm": "sha512", "signature_encoding": "base64"},
            lambda key: base64.b64encode(hmac.digest(key, b"x", "sha512")).decode(),
        ),
    ],
)
async def test_any_hmac_of_the_body_can_be_described(door, settings, spell):
    server = await door(Door(sender="hmac", secrets=["k"], signature_header="X-Mac", **settings))
    assert (await server.post("/in/a", b"x", {"X-Mac": spell(b"k")})).status == 200
    assert (await server.post("/in/a", b"x", {"X-Mac": spell(b"other")})).status == 401


async def test_a_token_is_taken_wherever_a_shipper_can_put_it(door):
    server = await door(Door(sender="token", secrets=[TOKEN], token_header="X-Pass"))
    for token, status in {TOKEN: 200, "wrong": 401, "": 401}.items():
        basic = base64.b64encode(f"andré:{token}".encode("latin-1")).decode()
        for query, headers in [
            ("", {"Authorization": f"bearer {token}"}),
            ("", {"Authorization": f"Basic {basic}"}),
            ("", {"X-Pass": token}),
            (f"?a=1&token={token}", {}),
            (f"?token={token.replace('+', '%2B')}", {"Authorization": "Basic !é"}),
        ]:
            assert (await server.post(f"/in/a{query}", b"x", headers)).status == status
    assert len(await server.at_door()) == 5


async def test_a_door_with_no_proof_still_refuses_web_pages(door):
    server = await door(Door(sender="none"))
    assert (await server.post("/in/a", b"x", {"X-Forwarded-For": "192.0.2.1"})).status == 200
    for headers in ({"Origin": "https://elsewhere.example"}, {"Host": "elsewhere.example"}):
        assert (await server.post("/in/a", b"x", headers)).refusal == (403, "forbidden")
    assert [event.origin.proof for event in await server.at_door()] == [None]


async def test_a_stream_with_a_door_takes_events_nowhere_else(serve):
    access = Access(ingest_token="in", operate_token="op")
    server = await serve(HttpSettings(access=access, doors={"a": Stripe().door()}))
    for token in ("in", "op"):
        headers = {"Authorization": f"Bearer {token}"}
        for route in ("events", "events/batch"):
            reply = await server.post(f"/v1/streams/a/{route}", b"1", headers)
            assert reply.refusal == (403, "forbidden") and "/in/a" in reply.detail
        assert (await server.post("/in/a", b"1", headers)).status == 401
        assert (await server.post("/in/default", b"1", headers)).refusal == (404, "not_found")
        assert (await server.append(b"1", headers)).status == 202


async def test_beside_a_door_no_route_without_a_token_serves_a_proxy(door):
    server = await door(Stripe().door())
    proxied = {"X-Forwarded-For": "192.0.2.1"}
    assert (await server.get("/v1/streams/a/events", proxied)).status == 403
    assert (await server.append(b"x", proxied)).status == 403
    assert (await server.append(b"x")).status == 202


async def test_each_door_is_listed_with_what_it_has_denied_and_no_secret(serve):
    server = await serve(HttpSettings(doors={"a": Stripe().door(), "b": Door(sender="none")}))
    await server.post(*Stripe(OTHER_SECRET).event(1).to("a"))
    reply = await server.get("/v1/doors")
    a, b = reply.json["doors"].values()
    assert (a["sender"], a["denied"]["wrong_signature"]) == ("stripe", 1)
    assert "does not match" in a["last_denial"] and a["last_denied_at"] > 1e9
    assert (set(b["denied"].values()), b["last_denied_at"], b["last_denial"]) == ({0}, None, None)
    assert Stripe().secret.encode() not in reply.body


async def test_a_refused_proof_or_url_is_logged_for_each_door_at_a_bounded_rate(serve, caplog):
    doors = {"a": Stripe().door(), "b": Stripe().door(), "c": Door(sender="token", secrets=[TOKEN])}
    server = await serve(HttpSettings(doors=doors))
    for name in "aaab":
        await server.post(*Stripe(OTHER_SECRET).event(1).to(name))
    await server.post("/in/c?token=nearly-right")
    await server.post(*Stripe().event(1, seconds_ago=999).to("b"))
    for path in ("unknown", "nearly-right", f"c/?token={TOKEN}"):
        await server.post(f"/in/{path}")

    families = text_string_to_metric_families((await server.get("/metrics")).body.decode())
    (family,) = (each for each in families if each.name == "reservoir_stream_denied")
    counts = {(s.labels["stream"], s.labels["cause"]): s.value for s in family.samples if s.value}
    assert counts == {
        ("a", "wrong_signature"): 3,
        ("b", "wrong_signature"): 2,
        ("c", "wrong_token"): 1,
    }
    logged = [line.split(" from ")[0] for line in caplog.messages if line.startswith("denied")]
    assert logged == [f"denied at the door of {name}" for name in "abcb"]
    unknown, slash = (line for line in caplog.messages if line.startswith("answered 404"))
    assert "no door" in unknown and "door of c" in slash and "remove the final /" in slash
    assert "nearly-right" not in caplog.text
