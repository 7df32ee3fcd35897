"""Exporting events, and importing them into another file."""

import codecs
import json

import pytest
from msgspec.structs import replace

from reservoir import (
    Imported,
    InvalidEvent,
    Limits,
    NewEvent,
    Reservoir,
    Retention,
    Unfinished,
)
from tests.faults.contents import drain, fill_three_streams, verified
from tests.support import noise
from tests.support.checks import bodies, maintained, refused, seqs

PROVEN = {"method": "POST", "path": "/a", "query": "b=1", "encoding": "gzip", "proof": "stripe"}


@pytest.fixture
def other(tmp_path, clock):
    with Reservoir.open(tmp_path / "other.db", clock=clock, auto_maintain=False) as buffer:
        yield buffer


@pytest.fixture
def line(buffer):
    """An exported line, with some of its fields changed."""
    buffer.append(b"x")
    fields = json.loads(next(buffer.export_events()))
    return lambda **changed: json.dumps(fields | changed).encode() + b"\n"


def lasting(event):
    """A lease does not move, and a seq is the file's own."""
    state = "pending" if event.state == "replaying" else event.state
    return replace(event, seq=0, state=state)


def test_nothing_is_lost_on_the_way_and_it_is_safe_to_repeat(buffer, other, clock):
    fill_three_streams(buffer)
    odd = [b"", noise(5_000), b"\xef\xbb\xbf{ }\r\n", "\u2028\x00\x1b é".encode()]
    headers = {"X-Name": "é", "x-empty": ""}
    buffer.append_many(NewEvent(b, key="é\t" + b.hex()[:9], headers=headers) for b in odd)
    lines, events = list(buffer.export_events()), verified(buffer)
    assert all(text.decode("ascii").removesuffix("\n").isprintable() for text in lines)
    clock.advance(100)
    other.append(b"its own")

    assert other.import_events(lines) == Imported(count=len(events))
    assert other.import_events(lines) == Imported(known=len(events))
    assert list(map(lasting, verified(other)[1:])) == list(map(lasting, events))
    for event in events:
        assert lasting(event) in map(lasting, other.find(id=event.id))
    assert buffer.import_events(other.export_events()) == Imported(count=1, known=len(events))


def test_an_id_is_known_after_its_event_has_gone_and_for_as_long_as_keys_are(other, line, clock):
    other.set_limits(retention=Retention(delivered=0, keys=100))
    other.import_events([line()])
    clock.advance(1_000)
    maintained(other)
    assert other.import_events([line()]).known == 1
    other.import_events([line(id="second")])
    drain(other)
    maintained(other)
    assert other.import_events([line(), line(id="second")]) == Imported(count=1, known=1)


def test_an_imported_key_catches_its_senders_retry_and_a_shared_key_loses_nothing(other, line):
    assert other.import_events([line(key="k", id=f"id{n}") for n in range(2)]).count == 2
    assert other.append(b"x", key="k").duplicate
    assert [event.id for event in other.find(key="k")] == ["id0", "id1"]
    assert len(verified(other)) == 2


def test_an_import_feeds_no_copies_and_may_go_into_one(other, line):
    copy = other.stream("copy", copy_of="default")
    other.import_events([line(body="1"), line(body="2", stream="copy")])
    assert (bodies(other), bodies(copy)) == ([b"1"], [b"2"])


def test_the_mark_of_a_proof_needs_trust(other, line):
    assert other.import_events([line(id="a", origin=PROVEN)]) == Imported(count=1, unmarked=1)
    assert other.import_events([line(id="b", origin=PROVEN)], trust=True) == Imported(count=1)
    doubted, trusted = (event.origin for event in other.claim(2))
    assert (doubted, trusted.proof) == (replace(trusted, proof=None), "stripe")


@pytest.mark.parametrize(
    ("state", "limits", "reason"),
    [
        ("pending", Limits(max_pending_rows=2), "pending_rows"),
        ("dead_letter", Limits(max_dead_letter_rows=2), "dead_letters"),
    ],
)
def test_an_import_stops_at_a_quota_and_goes_on_when_repeated(other, line, state, limits, reason):
    other.set_limits(limits)
    lines = [line(id=f"id{n}", state=state) for n in range(3)]
    with refused(reason, Unfinished) as caught:
        other.import_events(lines)
    assert caught.value.done == Imported(count=2)
    other.set_limits(Limits(max_pending_rows=None, max_dead_letter_rows=None))
    assert other.import_events(lines) == Imported(count=1, known=2)


def test_a_file_as_an_editor_saves_it_is_the_same(other, line):
    text = codecs.BOM_UTF8 + b"\n".join([line(id="a"), line(id="b")]).replace(b"\n", b"\r\n")
    other.import_events(text[at : at + 7] for at in range(0, len(text), 7))
    assert [event.id for event in other.find()] == ["a", "b"]


@pytest.mark.parametrize(
    "changed",
    [
        {"id": "a\r\nX-Injected: 1"},
        {"id": "damaged-1"},
        {"stream": "../a"},
        {"state": "lost"},
        {"attempts": -1},
        {"accepted_at": 1e300},
        {"body_base64": "eA=="},
        {"headers": {"a": "b\nc"}},
        {"content_type": "a\nb"},
        {"key": ""},
        {"origin": PROVEN | {"path": "/../admin"}},
        {"origin": PROVEN | {"method": "DELETE"}},
        {"unknown": 1},
    ],
    ids=repr,
)
def test_a_bad_line_is_named_and_those_before_it_are_stored(other, line, changed):
    with refused("invalid_event", Unfinished) as caught:
        other.import_events([line(id="good"), b"\n", line(**changed), line(id="later")])
    assert "line 3 " in caught.value.detail
    assert [event.id for event in verified(other)] == ["good"]


def test_a_file_that_was_cut_short_is_not_taken_for_whole(other, line):
    with refused("invalid_event", InvalidEvent):
        other.import_events([line()[:-9]])
    assert seqs(other.find()) == []
