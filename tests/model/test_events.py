"""What goes in, how it is measured, and what comes out."""

import pickle
import subprocess
import sys

import pytest
from multidict import CIMultiDict

from reservoir import (
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    InvalidRequest,
    LeaseLost,
    NewEvent,
    Receipt,
    Reservoir,
)
from tests.support.checks import bodies, refused, seqs

CYCLE = []
CYCLE.append(CYCLE)

SIZED = [
    pytest.param(b"\x00\xff", {}, 2, id="bytes"),
    pytest.param(bytearray(b"abc"), {}, 3, id="bytearray"),
    pytest.param({"a": 1}, {}, 7, id="object"),
    pytest.param("é€😀", {}, 2 + 2 + 3 + 4, id="unicode"),
    pytest.param(2**64 + 1, {}, 20, id="past 64 bits"),
    pytest.param([-(10**5000)], {}, 5004, id="past what Python prints"),
    pytest.param(b"x", {"key": "é"}, 3, id="key"),
    pytest.param(b"x", {"headers": {"X-A": "é"}}, 6, id="headers"),
    pytest.param(b"x", {"headers": {"a": "é\t", "b": ""}}, 6, id="headers with a tab"),
    pytest.param(b"x", {"content_type": "text/plain"}, 11, id="content type"),
    pytest.param(b"{}", {"content_type": "application/json"}, 2, id="usual content type"),
]


@pytest.mark.parametrize(("value", "extras", "size"), SIZED)
def test_an_event_at_the_size_limit_is_accepted_and_one_byte_over_is_not(
    opened, value, extras, size
):
    with refused("event_too_large", EventTooLarge) as caught:
        opened(max_event_bytes=size - 1).append(value, **extras)
    assert (caught.value.limit, caught.value.used) == (size - 1, size)
    assert not caught.value.retryable and not isinstance(caught.value, CapacityRefused)

    buffer = opened(max_event_bytes=size)
    assert buffer.append(value, **extras) == Receipt(1, size, False)
    assert buffer.snapshot().pending_bytes == size


@pytest.mark.parametrize(("value", "extras", "size"), SIZED)
def test_a_batch_measures_its_events_as_append_does(buffer, value, extras, size):
    assert buffer.append_many([NewEvent(value, **extras)])[0].size == size


@pytest.mark.parametrize(
    "value",
    [None, "\u2028\x00😀", {"n": 2**64 + 1}, {"n": [10**5000, True, 1.5]}],
    ids=["null", "text", "big", "huge"],
)
def test_json_values_come_back_exactly(buffer, value):
    buffer.append(value)
    (event,) = buffer.claim()
    assert event.json() == value
    assert event.content_type == "application/json"


def test_bytes_come_back_with_all_that_was_stored(buffer, clock):
    body, headers = bytes(range(256)) * 100, {"X-Name": "'); DROP TABLE é"}
    buffer.append(body, key="k\x00é", content_type="image/png", headers=headers)
    buffer.append(b"")
    full, empty = buffer.claim(2)
    assert (full.body, full.key, full.headers) == (body, "k\x00é", headers)
    assert (full.content_type, full.accepted_at) == ("image/png", clock.time())
    assert (empty.body, empty.key, empty.headers) == (b"", None, {})
    assert empty.content_type == "application/octet-stream"
    with refused("invalid_event"):
        full.json()


@pytest.mark.parametrize(
    ("value", "extras"),
    [
        (float("nan"), {}),
        ({"a": [float("inf")]}, {}),
        ([10**5000, float("nan")], {}),
        ({1, 2}, {}),
        (object(), {}),
        ({"a": b"bytes"}, {}),
        (CYCLE, {}),
        (b"", {"key": ""}),
        (b"", {"key": 7}),
        (b"", {"key": "\ud800"}),
        (b"", {"content_type": "a\r\nb: c"}),
        (b"", {"headers": {"a b": "c"}}),
        (b"", {"headers": {"a": "b\nc"}}),
        (b"", {"headers": {"a": 1}}),
        (b"", {"headers": {1: "a"}}),
        (b"", {"headers": {"a": "b", "": "c"}}),
        (b"", {"headers": {"a": "b", "c": "\ud800"}}),
    ],
    ids=lambda _: "",
)
def test_an_invalid_event_is_refused_and_so_is_its_batch(buffer, value, extras):
    with refused("invalid_event", InvalidEvent):
        buffer.append(value, **extras)
    with refused("invalid_event", InvalidEvent):
        buffer.append_many([b"fine", NewEvent(value, **extras)])
    assert bodies(buffer) == []
    assert buffer.snapshot().refusals["invalid_event"] == 2


@pytest.mark.parametrize("count", [0, 1, 127, 128, 129, 1000])
def test_a_batch_of_any_length_is_stored_in_order(buffer, count):
    sent = [b"%d" % number for number in range(count)]
    assert seqs(buffer.append_many(iter(sent))) == list(range(1, count + 1))
    assert bodies(buffer) == sent
    assert buffer.check() == []


def test_a_batch_may_mix_every_kind_of_event(buffer):
    buffer.append_many([b"raw", b"", {"a": 1}, NewEvent(b"b", "k", "text/csv", {"h": "v"})])
    assert [(e.body, e.content_type, e.key, e.headers) for e in buffer.claim(9)] == [
        (b"raw", "application/octet-stream", None, {}),
        (b"", "application/octet-stream", None, {}),
        (b'{"a":1}', "application/json", None, {}),
        (b"b", "text/csv", "k", {"h": "v"}),
    ]


@pytest.mark.parametrize("mistake", [b"abc", "abc", {"a": 1}, 7])
def test_append_many_does_not_take_one_value_apart(buffer, mistake):
    with pytest.raises(InvalidRequest, match="list of events"):
        buffer.append_many(mistake)


def test_ids_differ_where_seqs_repeat(buffer, tmp_path):
    buffer.append(b"before")
    buffer.backup(tmp_path / "copy.db")
    buffer.append(b"after")
    with Reservoir.open(tmp_path / "copy.db") as restored:
        restored.append(b"after")
        ours, theirs = buffer.events(), restored.events()
    assert seqs(ours) == seqs(theirs)
    assert ours[0].id == theirs[0].id
    assert ours[1].id != theirs[1].id


@pytest.mark.parametrize(
    "error", [CapacityRefused("pending_rows", "full", limit=1, used=1), LeaseLost([2, 1])]
)
def test_errors_can_cross_to_another_process(error):
    arrived = pickle.loads(pickle.dumps(error))
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))


def test_importing_the_library_loads_no_server_or_command_line():
    code = "import sys, reservoir; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "apsw" in loaded
    assert not loaded & {"aiohttp", "click", "rich", "pydantic", "ars_adapter"}


def test_a_value_cut_inside_an_emoji_comes_back_as_it_was(buffer):
    value = {"\udc00": ["é\\\ud83d", 10**5000]}
    buffer.append_many([value, "\ud83d"])
    assert [event.json() for event in buffer.events()] == [value, "\ud83d"]
    assert bodies(buffer)[1] == rb'"\ud83d"'


def test_headers_are_measured_as_they_are_stored(buffer):
    receipt = buffer.append(b"x", headers=CIMultiDict([("X-Long", "1"), ("X-Long", "2")]))
    assert (receipt.size, buffer.events()[0].headers) == (8, {"X-Long": "1"})
