"""Bodies as people really send them: the same bytes come out, or the cause is named."""

import base64
import codecs
import gzip
import json
import random
import tracemalloc

import pytest

from reservoir import EventTooLarge
from reservoir.http import HttpSettings
from reservoir.model.json_records import split_array, split_lines
from tests.http.client import FORM, GZIP, JSON, LINES

pytestmark = pytest.mark.usefixtures("both_ways")

ODD_JSON = b' { "price" :1.10,\t"id": 18446744073709551617, "e":1E400, "s":"\\u00e9\xc3\xa9" }\r\n'
RECORDS = [b'{"a": 1}', '{"b":"\u2028\x85"}'.encode(), b"[3]"]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (ODD_JSON, "application/json"),
        (codecs.BOM_UTF8 + ODD_JSON, "application/json; charset=UTF-8"),
        (b"1" * 5000, "application/cloudevents+json"),
        (b"b=%7B+&a=1&a=2", FORM["Content-Type"]),
        (b"{not json\0", "text/plain"),
        (b"", "text/plain"),
        (b"--Ab\r\n", "multipart/form-data; boundary=Ab"),
    ],
    ids=range(7),
)
async def test_the_same_bytes_and_type_come_out(server, body, content_type):
    assert (await server.append(body, {"Content-Type": content_type})).status == 202
    (event,) = (await server.claim())["events"]
    assert (event["body"].encode(), event["content_type"]) == (body, content_type)
    assert "body_base64" not in event


async def test_bytes_that_are_not_utf_8_come_out_as_base64(server):
    await server.append(bytes(range(256)))
    (event,) = (await server.claim())["events"]
    assert base64.b64decode(event["body_base64"]) == bytes(range(256))
    assert event["content_type"] == "application/octet-stream"
    assert "body" not in event


@pytest.mark.parametrize("headers", [LINES, FORM, {}, {"Content-Type": "text/plain"}])
async def test_json_lines_as_windows_saves_them_leave_no_stray_byte(server, headers):
    body = codecs.BOM_UTF8 + RECORDS[0] + b"\r\n \t\r\n  " + RECORDS[1] + b" \r\n" + RECORDS[2]
    assert (await server.batch(body, headers)).json["count"] == 3
    assert await server.stored() == RECORDS
    assert {event.content_type for event in await server.buffer.events()} == {"application/json"}


@pytest.mark.parametrize("content_type", ["application/json", "Application/JSON ; Charset=utf-8"])
async def test_an_array_is_cut_without_being_respelled(server, content_type):
    elements = [ODD_JSON.strip(), b'"],["', b"null", b"[ [1.0] ]"]
    body = codecs.BOM_UTF8 + b"[\r\n  " + b" ,\r\n  ".join(elements) + b"\r\n]\r\n"
    assert (await server.batch(body, {"Content-Type": content_type})).status == 202
    assert await server.stored() == elements


async def test_a_lone_array_is_one_event_only_when_it_is_called_json_lines(server):
    reply = await server.batch(b"[1,2]", FORM)
    assert reply.refusal == (400, "invalid_event")
    assert "application/json" in reply.detail
    await server.batch(b"[1,2]", LINES)
    assert await server.stored() == [b"[1,2]"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b"{", "truncated"),
        (b"{}{}", "trailing"),
        (b"[NaN]", "NaN"),
        (b'["\xe9"]', "UTF-8"),
        (b'["\xed\xa0\x80"]', "UTF-8"),
        (b'["\\ud80"]', "JSON"),
        (b"[" * 1_000_000, "nested"),
        ("[1]".encode("utf-16"), "UTF-16"),
        ("[1]".encode("utf-16-be"), "UTF-16"),
        ("[1]".encode("utf-32"), "UTF-32"),
        (gzip.compress(b"[1]", mtime=0), "Content-Encoding"),
    ],
    ids=range(12),
)
async def test_malformed_json_is_a_400_that_names_the_cause(server, body, cause):
    replies = [
        await server.append(body, {"Content-Type": "Application/Problem+JSON; v=1"}),
        await server.batch(body, JSON),
    ]
    if body:
        replies.append(await server.batch(body, LINES))
    for reply in replies:
        assert reply.refusal == (400, "invalid_event")
        assert cause in reply.detail
    assert await server.stored() == []


@pytest.mark.parametrize(
    ("body", "headers", "causes"),
    [
        (b'{"a":1}{"a":2}', FORM, ["line 1", "--data-binary"]),
        (b"1\r\n\r\n2\r\n{} {}\r\n", LINES, ["line 4"]),
        (b'1\n"\xff"', LINES, ["line 2", "UTF-8"]),
        (b"[\n1,\n2\n]", FORM, ["line 1", "application/json"]),
        (b"{}\n{}\n", JSON, ["line 2", "x-ndjson"]),
        (b"[\n1,\n2,,\n3]", JSON, ["line 3"]),
        (b"1\r\r2\r{\r", LINES, ["line 4"]),
        (b"1\n2\r3\n", LINES, ["line 2", "line ends"]),
        (b"{}", JSON, ["must be an array"]),
        (b"[]", JSON, ["no events"]),
        (b"\n\r\n", LINES, ["no events"]),
    ],
)
async def test_a_bad_batch_names_its_line_and_stores_nothing(server, body, headers, causes):
    reply = await server.batch(body, headers)
    assert reply.refusal == (400, "invalid_event")
    assert all(cause in reply.detail for cause in causes), reply.detail
    assert await server.stored() == []


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"Idempotency-Key: \xff", "Idempotency-Key"),
        (b"Idempotency-Key: \xed\xa0\x80", "Idempotency-Key"),
        (b"Idempotency-Key: ", "empty"),
        (b"Content-Type: text/\xfe", "Content-Type"),
        (b"Content-Encoding: \xff", "Content-Encoding"),
        (b"Origin: \xff", "Origin"),
        (b"X-Note: a\x01b", "not valid HTTP"),
        (b"X-Note: " + b"a" * 9000, "not valid HTTP"),
        (b"Content-Length: 1", "not valid HTTP"),
    ],
    ids=range(9),
)
async def test_a_malformed_header_is_a_4xx_that_names_it(server, header, cause):
    for path in ("/v1/events", "/v1/events/batch"):
        reply = await (await server.begin(header, length=1, sent=b"1", path=path)).reply()
        assert 400 <= reply.status < 500
        assert cause in reply.detail
    assert await server.stored() == []


@pytest.mark.parametrize(
    ("split", "body"),
    [(split_array, b"[" + b"0," * 2**21 + b"0]"), (split_lines, b"10\n" * 2**21)],
    ids=["array", "lines"],
)
def test_millions_of_tiny_records_are_refused_without_being_built(split, body):
    tracemalloc.start()
    try:
        with pytest.raises(EventTooLarge):
            split(body, 100)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_commas_inside_elements_do_not_count_as_events():
    element = b"[" + b"0," * 200_000 + b"0]"
    assert split_array(b"[%s,%s]" % (element, element), 2) == [element, element]


async def test_gzip_is_stored_inflated(server):
    await server.append(gzip.compress(ODD_JSON), JSON | {"Content-Encoding": "GZip"})
    await server.batch(gzip.compress(b"1\n2"), LINES | GZIP)
    assert await server.stored() == [ODD_JSON, b"1", b"2"]


async def test_no_member_of_concatenated_gzip_is_dropped(server):
    await server.batch(gzip.compress(b"1\n") + gzip.compress(b"2\n"), LINES | GZIP)
    assert await server.stored() == [b"1", b"2"]


async def test_gzip_cut_or_damaged_anywhere_is_refused(server):
    whole = gzip.compress(b"1\n2\n3\n")
    damaged = [whole[:length] for length in range(len(whole))]
    damaged += [whole + whole[:-1], whole + b"junk", whole[:-8] + bytes(8), b"plain"]
    for body in damaged:
        reply = await server.batch(body, LINES | GZIP)
        assert reply.refusal == (400, "invalid_event")
        assert "gzip" in reply.detail
    assert await server.stored() == []


@pytest.mark.parametrize("make", [bytes, random.Random(1).randbytes], ids=["zeros", "noise"])
async def test_the_size_limit_applies_to_inflated_bytes(server, make):
    body = make(2**20 + 1)
    assert (await server.append(gzip.compress(body, 1), GZIP)).refusal == (413, "event_too_large")
    assert (await server.append(gzip.compress(body[1:], 1), GZIP)).status == 202
    assert await server.stored() == [body[1:]]


async def test_a_gzip_bomb_is_stopped_at_the_limit(server):
    bomb = gzip.compress(bytes(2**22)) * 256
    tracemalloc.start()
    try:
        reply = await server.append(bomb, GZIP)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert reply.refusal == (413, "event_too_large")


async def test_gzip_that_inflates_to_nothing_cannot_go_on_for_ever(serve):
    server = await serve(max_event_bytes=100)
    endless = gzip.compress(b"")[:10] + b"\x00\x00\x00\xff\xff" * 1000
    sent = b"%x\r\n%s\r\n" % (len(endless), endless)
    upload = await server.begin(b"Content-Encoding: gzip", length=None, sent=sent)
    assert (await upload.reply()).refusal == (413, "event_too_large")


@pytest.mark.parametrize("encoding", ["br", "deflate", "zstd", "gzip, gzip"])
async def test_other_encodings_are_refused(server, encoding):
    reply = await server.append(b"x", {"Content-Encoding": encoding})
    assert reply.refusal == (415, "unsupported_encoding")
    assert await server.stored() == []


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
async def test_an_offer_to_upgrade_does_not_cost_the_body(server, protocol):
    offer = (b"Connection: Upgrade", b"Upgrade: " + protocol)
    together = await server.begin(*offer, length=3, sent=b"one")
    assert (await together.reply()).status == 202
    apart = await server.begin(*offer, length=3)
    await server.catch_up()
    await apart.send(b"two")
    assert (await apart.reply()).status == 202
    assert await server.stored() == [b"one", b"two"]


async def test_broken_chunking_stores_nothing_wherever_it_begins(serve):
    server = await serve(HttpSettings(read_timeout_seconds=0.3))
    at_once = await server.begin(length=None, sent=b"1\r\nx\r\nzz\r\n")
    later = await server.begin(length=None, sent=b"1\r\nx\r\n")
    await server.catch_up()
    await later.send(b"zz\r\n0\r\n\r\n")
    assert (await at_once.reply()).refusal == (400, "invalid_request")
    # aiohttp does not tell a running handler of broken chunking, so the body may just time out.
    assert (await later.reply()).status in (400, 408)
    assert await server.stored() == []


async def test_lines_may_end_in_a_lone_carriage_return(server):
    assert (await server.batch(b"\r".join(RECORDS) + b"\r", LINES)).json["count"] == 3
    assert await server.stored() == RECORDS


GRAMMATICAL = [
    rb'{"a":"\ud83d"}',
    rb'{"\uDE00":"\ude00\ud83d\ud83d\ude00\uD83Dx\ud83d\n\ud83d\u0041"}',
    rb'"\\ud83d\\\ud83d"',
    rb'"\u083d"',
    rb'"\ud83d"',
    b'["\\u0000\\uffff\\/\x7f\xef\xbf\xbf",\r-0, 1e999, -0.0E-999, {"":1, "":2}]',
    b"[" * 500 + b"]" * 500,
]


async def test_whatever_the_grammar_allows_comes_in_by_every_route_and_out_again(server):
    for body in GRAMMATICAL:
        assert (await server.append(body, JSON)).status == 202
    assert (await server.batch(b"\n".join(GRAMMATICAL), LINES)).status == 202
    assert (await server.batch(b"[ %s ]" % b" , ".join(GRAMMATICAL), JSON)).status == 202

    listed = (await server.get("/v1/events")).json
    claimed = (await server.post("/v1/claims", {"limit": 100})).json
    for reply in (listed, claimed):
        assert [event["body"].encode() for event in reply["events"]] == GRAMMATICAL * 3
    values = [event.json() for event in await server.buffer.events()]
    assert values == list(map(json.loads, GRAMMATICAL * 3))


async def test_a_consumer_may_give_an_error_that_is_cut_inside_an_emoji(server):
    await server.append()
    path = f"/v1/claims/{(await server.claim())['token']}/dead-letter"
    assert (await server.post(path, rb'{"error": "\\ud83d \ud83d\ude00\ud83d"}')).status == 200
    assert (await server.buffer.events())[0].error == "\\ud83d \U0001f600\ufffd"
