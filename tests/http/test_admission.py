"""Limits, as a producer meets them."""

import asyncio
import random

import pytest

from reservoir import Limits, Reservoir
from reservoir.http import HttpSettings
from tests.http.client import FORM, JSON, LINES

pytestmark = pytest.mark.usefixtures("both_ways")

KEY = {"Idempotency-Key": "k"}


@pytest.mark.parametrize("largest", [40, 400])
async def test_the_202s_are_exactly_the_stored_events(serve, largest):
    server = await serve(max_pending_rows=10, max_pending_bytes=1000)
    rng = random.Random(largest)
    bodies = [rng.randbytes(rng.randint(8, largest)) for _ in range(50)]
    replies = await asyncio.gather(*map(server.append, bodies))

    accepted = {r.json["seq"]: b for r, b in zip(replies, bodies, strict=True) if r.status == 202}
    assert {event.seq: event.body for event in await server.buffer.events()} == accepted
    assert 0 < len(accepted) <= 10
    assert sum(map(len, accepted.values())) <= 1000
    reason = "pending_rows" if largest == 40 else "pending_bytes"
    assert {reply.refusal for reply in replies if reply.status != 202} == {(503, reason)}


async def test_a_batch_is_refused_for_now_refused_for_ever_or_stored_whole(serve):
    server = await serve(max_pending_rows=5)
    await server.batch(b"1\n2\n3")

    assert (await server.batch(b"4\n" * 3)).refusal == (503, "pending_rows")
    assert (await server.batch(b"4\n" * 5)).refusal == (503, "pending_rows")
    assert (await server.batch(b"4\n" * 6)).refusal == (413, "batch_too_large")
    assert await server.stored() == [b"1", b"2", b"3"]

    reply = await server.batch(b"4\n5")
    assert reply.status == 202
    assert reply.json == {"count": 2, "first_seq": 4, "last_seq": 5, "duplicate": False}


async def test_a_refusal_says_why_and_what_to_do(serve):
    server = await serve(max_pending_bytes=10)
    assert (await server.append(b"x" * 9)).json == {"seq": 1, "duplicate": False}

    reply = await server.append(b"xx")
    assert reply.refusal == (503, "pending_bytes")
    assert int(reply.headers["Retry-After"]) > 0
    problem = reply.json
    assert (problem["accepted"], problem["retryable"]) == (False, True)
    assert (problem["limit"], problem["used"]) == (10, 9)
    assert "consumer" in problem["action"]
    assert (await server.append(b"x")).status == 202


async def test_what_cannot_fit_an_empty_reservoir_is_not_told_to_retry(serve):
    server = await serve(max_pending_bytes=10)
    reply = await server.append(b"x" * 11)
    assert reply.refusal == (413, "event_too_large")
    assert reply.json["retryable"] is False
    assert "Retry-After" not in reply.headers


async def test_a_quota_of_zero_pauses_ingress(serve):
    server = await serve(max_pending_rows=0)
    assert (await server.append()).refusal == (503, "pending_rows")
    assert (await server.batch(b"1\n2")).refusal == (503, "pending_rows")


@pytest.mark.parametrize(
    ("headers", "room"),
    [
        ({}, 100),
        (JSON, 100),
        ({"Content-Type": "Application/JSON"}, 100),
        (FORM, 100 - len(FORM["Content-Type"])),
        ({"Idempotency-Key": "é"}, 98),
    ],
)
async def test_an_event_exactly_at_the_limit_fits_and_a_byte_more_does_not(serve, headers, room):
    server = await serve(max_event_bytes=100)
    exact = '"🌊"'.encode().ljust(room)
    reply = await server.append(exact + b" ", headers)
    assert reply.refusal == (413, "event_too_large")
    assert reply.json["limit"] == 100
    assert (await server.append(exact, headers)).status == 202
    assert await server.stored() == [exact]


async def test_a_chunked_upload_of_twice_the_limit_gets_a_413_that_it_can_read(server):
    chunk = b"10000\r\n" + b"x" * 0x10000 + b"\r\n"
    over = await server.begin(length=None, sent=chunk * 32 + b"0\r\n\r\n")
    assert (await over.reply()).refusal == (413, "event_too_large")
    one_over = await server.begin(length=None, sent=chunk * 16 + b"1\r\nx\r\n0\r\n\r\n")
    assert (await one_over.reply()).refusal == (413, "event_too_large")
    exact = await server.begin(length=None, sent=chunk * 16 + b"0\r\n\r\n")
    assert (await exact.reply()).status == 202
    assert await server.stored() == [b"x" * 2**20]


async def test_a_size_that_is_declared_too_large_is_refused_before_the_body(server):
    upload = await server.begin(length=2**62)
    assert (await upload.reply()).refusal == (413, "event_too_large")


@pytest.mark.parametrize(
    ("headers", "exact", "over"),
    [(LINES, b"1\n\n2\n3\n", b"1\n2\n3\n4"), (JSON, b"[1,2,3]", b"[1,2,3,4]")],
)
async def test_a_batch_may_hold_exactly_its_limit_of_events(serve, headers, exact, over):
    server = await serve(HttpSettings(max_batch_events=3))
    assert (await server.batch(over, headers)).refusal == (413, "batch_too_large")
    assert (await server.batch(exact, headers)).json["count"] == 3


async def test_a_batch_may_be_exactly_its_limit_of_bytes(serve):
    server = await serve(HttpSettings(max_batch_bytes=8))
    assert (await server.batch(b"111\n22222")).refusal == (413, "batch_too_large")
    assert (await server.batch(b"111\n2222")).status == 202


async def test_an_event_too_large_in_a_batch_is_named(serve):
    server = await serve(max_event_bytes=3)
    in_lines = await server.batch(b"123\r\n\r\n1234\r\n")
    assert in_lines.refusal == (413, "event_too_large")
    assert "line 3" in in_lines.detail
    assert "element 2" in (await server.batch(b"[123, 1234]", JSON)).detail
    assert await server.stored() == []
    assert (await server.batch(b"123\r\n")).status == 202


async def test_a_repeated_key_gets_its_first_receipt_even_when_full(serve):
    server = await serve(max_pending_rows=1)
    await server.append(b"a", KEY)
    again = await server.append(b"a", KEY)
    assert (again.status, again.json) == (202, {"seq": 1, "duplicate": True})
    assert (await server.append(b"b", KEY)).refusal == (422, "idempotency_conflict")
    assert await server.stored() == [b"a"]


async def test_a_key_covers_a_whole_batch(server):
    first = await server.batch(b"1\n2", LINES | KEY)
    assert (await server.batch(b"1\n2", LINES | KEY)).json == first.json | {"duplicate": True}
    assert (await server.batch(b"1\n3", LINES | KEY)).refusal == (422, "idempotency_conflict")
    assert await server.stored() == [b"1", b"2"]


async def test_every_refusal_is_counted_once_wherever_it_was_made(serve):
    server = await serve(max_event_bytes=10, max_pending_rows=1)
    for body in (b"1", b"2", b"{", b"1" * 11):
        await server.append(body, JSON)
    await server.batch(b"{")
    await server.append(b"no gzip", {"Content-Encoding": "gzip"})
    refusals = (await server.get("/v1/capacity")).json["refusals"]
    counted = {reason: count for reason, count in refusals.items() if count}
    assert counted == {"pending_rows": 1, "invalid_event": 3, "event_too_large": 1}


async def test_a_limit_raised_through_another_handle_applies_without_a_restart(serve, tmp_path):
    server = await serve(max_event_bytes=10)
    Reservoir.open(tmp_path / "0.db", limits=Limits(max_event_bytes=20)).close()
    await server.buffer.maintain()
    assert (await server.append(b"x" * 20)).status == 202


async def test_a_closed_buffer_is_a_503(server):
    await server.buffer.close()
    assert (await server.append()).refusal == (503, "closed")
    assert (await server.get("/readyz")).refusal == (503, "closed")
