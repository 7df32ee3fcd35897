"""Where a request ends, and for how long its connection stays."""

import asyncio
import gzip

import pytest

from reservoir.http import HttpSettings
from tests.http.test_connections import hold_appends

pytestmark = pytest.mark.usefixtures("both_ways")

POST = b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    "coding",
    [b"gzip, chunked", b"Deflate,Chunked", b"x-made-up, chunked", b"identity, chunked"],
)
async def test_a_transfer_coding_is_never_stored_as_the_body(server, coding):
    packed = gzip.compress(b"x")
    head = POST + b"Transfer-Encoding: %s\r\n\r\n" % coding
    for sent in (b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed), b""):
        upload = await server.connect()
        await upload.send(head + sent)
        assert (await upload.reply()).refusal == (501, "unsupported_encoding")
    assert await server.stored() == []


@pytest.mark.parametrize(
    "rest", [b"zz\r\n", b"1\r\nb\r\n-1\r\n", b"1\r\nbcd\r\n", b"0\r\n\x01\r\n"]
)
async def test_a_malformed_later_chunk_is_one_400_at_once(server, rest):
    upload = await server.begin(length=None, sent=b"1\r\na\r\n")
    await server.catch_up()
    await upload.send(rest)
    assert (await upload.reply()).status == 400
    assert await upload.rest() == b""
    assert await server.stored() == []


async def test_a_malformed_chunk_after_a_refusal_ends_the_connection(server):
    upload = await server.begin(length=None, sent=b"1\r\na\r\n", path="/nowhere")
    assert (await upload.reply()).status == 404
    await upload.send(b"zz\r\n")
    assert await upload.rest() == b""


@pytest.mark.parametrize("sizes", [[1], [500_000], [1, 2, 3], [1] * 50])
async def test_a_client_that_has_finished_sending_gets_every_reply(server, monkeypatch, sizes):
    go_on = hold_appends(monkeypatch)
    client = await server.connect()
    await client.send(b"".join(POST + b"Content-Length: %d\r\n\r\n" % n + bytes(n) for n in sizes))
    client.half_close()
    await server.catch_up()
    go_on.set()
    assert [(await client.reply()).status for _ in sizes] == [202] * len(sizes)
    assert await client.rest() == b""
    assert list(map(len, await server.stored())) == sizes


@pytest.mark.parametrize(("length", "sent"), [(10, b"12345"), (None, b"5\r\n12345\r\n")])
async def test_a_body_cut_short_by_a_half_close_is_a_400(server, length, sent):
    upload = await server.begin(length=length, sent=sent)
    upload.half_close()
    assert (await upload.reply()).status == 400
    assert await server.stored() == []


async def test_a_claim_that_has_finished_sending_gets_what_is_due_and_does_not_wait(server):
    await server.append()
    asked = b'{"wait_seconds": 3600}'
    for count in (1, 0):
        claim = await server.begin(length=len(asked), sent=asked, path="/v1/claims")
        claim.half_close()
        assert len((await claim.reply()).json["events"]) == count


async def test_an_idle_connection_outlasts_the_read_timeout(serve):
    server = await serve(HttpSettings(read_timeout_seconds=0.3))
    assert HttpSettings().keep_alive_seconds == 75
    balancer = await server.begin(length=1, sent=b"x")
    assert (await balancer.reply()).status == 202
    await asyncio.sleep(0.7)
    await balancer.send(POST + b"Content-Length: 1\r\n\r\ny")
    assert (await balancer.reply()).status == 202


async def test_an_idle_connection_ends_at_its_own_time(serve):
    server = await serve(HttpSettings(keep_alive_seconds=0.3))
    idle = await server.begin(length=1, sent=b"x")
    assert (await idle.reply()).status == 202
    assert await idle.rest() == b""
