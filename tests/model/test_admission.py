"""Every limit, exactly at it and on either side."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reservoir import CapacityRefused, EventTooLarge, InvalidRequest, Limits, Retention
from tests.support.checks import bodies, maintained, refused

MIB = 2**20


def test_the_last_row_is_accepted_and_the_next_refused(opened):
    buffer = opened(max_pending_rows=2)
    buffer.append(b"a")
    assert buffer.snapshot().admitting
    buffer.append(b"b")
    with refused("pending_rows", CapacityRefused) as caught:
        buffer.append(b"")
    refusal, snapshot = caught.value, buffer.snapshot()
    assert (refusal.limit, refusal.used, refusal.retryable, refusal.status) == (2, 2, True, 503)
    assert (snapshot.admitting, snapshot.limiting) == (False, "pending_rows")
    assert (snapshot.action, snapshot.rows_utilization) == (refusal.action, 1)
    assert snapshot.refusals["pending_rows"] == 1


def test_the_last_byte_is_accepted_and_the_next_refused(opened):
    buffer = opened(max_pending_bytes=10)
    buffer.append(b"x" * 6)
    with refused("pending_bytes", CapacityRefused) as caught:
        buffer.append(b"x" * 5)
    assert (caught.value.limit, caught.value.used) == (10, 6)
    buffer.append("é")
    with refused("pending_bytes"):
        buffer.append(b"x")
    assert buffer.snapshot().pending_bytes == 10


def test_quota_pressure_evicts_nothing(opened):
    buffer = opened(max_pending_rows=3)
    buffer.append_many([b"a", b"b", b"c"])
    for _ in range(100):
        with refused("pending_rows"):
            buffer.append(b"new")
    lowered = opened(max_pending_rows=1, max_pending_bytes=1)
    assert maintained(lowered).pending_rows == 3
    assert bodies(lowered, "pending") == [b"a", b"b", b"c"]


def test_a_batch_is_told_later_or_never_and_stores_nothing(opened):
    buffer = opened(max_pending_rows=5)
    buffer.append_many([b"old"] * 3)
    with refused("pending_rows", CapacityRefused):
        buffer.append_many([b"three"] * 3)
    with refused("pending_rows", CapacityRefused):
        buffer.append_many([b"five"] * 5)
    with refused("batch_too_large", EventTooLarge):
        buffer.append_many([b"six"] * 6)
    buffer.append_many([b"two"] * 2)
    assert bodies(buffer) == [b"old"] * 3 + [b"two"] * 2


def test_what_could_never_fit_the_byte_quota_is_too_large(opened):
    buffer = opened(max_pending_bytes=10)
    with refused("event_too_large"):
        buffer.append(b"x" * 11)
    with refused("batch_too_large"):
        buffer.append_many([b"x" * 5, b"x" * 6])
    assert len(buffer.append_many([b"x" * 5, b"x" * 5])) == 2


@pytest.mark.parametrize("quota", ["pending_rows", "pending_bytes"])
def test_a_quota_of_zero_pauses_ingress(opened, quota):
    buffer = opened(**{f"max_{quota}": 0})
    for body in (b"", b"abc"):
        with refused(quota, CapacityRefused):
            buffer.append(body)


def test_none_disables_a_limit(opened):
    buffer = opened(max_event_bytes=None, max_pending_rows=None, max_pending_bytes=None)
    assert buffer.append(bytes(MIB + 1)).size == MIB + 1
    assert buffer.snapshot().rows_utilization is None


def test_claiming_does_not_release_quota(opened):
    buffer = opened(max_pending_rows=2)
    buffer.append_many([b"a", b"b"])
    held, waiting = buffer.claim(2)
    buffer.retry([waiting], delay_seconds=60)
    with refused("pending_rows"):
        buffer.append(b"c")
    buffer.ack([held])
    assert buffer.append(b"c").seq == 3


def test_concurrent_appends_are_accepted_exactly_as_stored(opened):
    buffer = opened(max_pending_rows=10, max_pending_bytes=1000)
    start = threading.Barrier(50)

    def send(number):
        body = b"%02d" % number * (1 + number * 37 % 120)
        start.wait()
        try:
            return buffer.append(body).seq, body
        except CapacityRefused:
            return None

    with ThreadPoolExecutor(50) as pool:
        accepted = sorted(filter(None, pool.map(send, range(50))))
    assert accepted == [(event.seq, event.body) for event in buffer.events()]
    assert 4 <= len(accepted) <= 10
    assert buffer.snapshot().pending_bytes == sum(len(body) for _, body in accepted) <= 1000


@pytest.mark.parametrize("quota", ["pending_rows", "pending_bytes"])
def test_a_refusing_quota_stays_shut_until_the_resume_ratio(opened, quota):
    buffer = opened(**{f"max_{quota}": 10}, resume_ratio=0.7)
    buffer.append_many([b"x"] * 10)
    with refused(quota):
        buffer.append(b"x")
    buffer.ack(buffer.claim(2))
    with refused(quota):
        opened().append(b"x")  # the latch is in the file
    buffer.ack(buffer.claim(1))
    assert buffer.snapshot().admitting
    assert len(buffer.append_many([b"x"] * 3)) == 3


@pytest.mark.parametrize("limit", ["max_dead_letter_rows", "max_dead_letter_bytes"])
def test_dead_letters_past_their_limit_refuse_new_events_and_are_kept(opened, limit):
    buffer = opened(**{limit: 2})
    buffer.append_many([b"a", b"b"])
    buffer.dead_letter(buffer.claim(2))
    buffer.append(b"c")
    buffer.dead_letter(buffer.claim())
    with refused("dead_letters", CapacityRefused) as caught:
        buffer.append(b"d")
    assert (caught.value.limit, caught.value.used) == (2, 3)
    assert maintained(buffer).dead_letter_rows == 3
    buffer.purge([1])
    assert buffer.append(b"d").seq == 4


def test_the_reserve_shuts_at_its_mark_and_reopens_at_the_resume_mark(opened, disk):
    buffer = opened(reserve_bytes=100 * MIB)
    disk.free = 100 * MIB + 1
    buffer.append(b"a")
    disk.free = 100 * MIB
    with refused("disk_reserve", CapacityRefused):
        buffer.append(b"b")
    disk.free = 125 * MIB - 1
    with refused("disk_reserve"):
        opened().append(b"b")  # the latch is in the file
    assert buffer.snapshot().disk_to_free_bytes == 1
    assert buffer.ack(buffer.claim()) == 1
    disk.free = 125 * MIB
    assert buffer.snapshot().admitting
    buffer.append(b"b")
    disk.free = 100 * MIB + 1
    assert buffer.append(b"c").seq == 3


def test_the_reserve_latches_without_any_traffic(opened, disk):
    buffer = opened(reserve_bytes=100 * MIB, resume_bytes=200 * MIB)
    for free, limiting in [(100, "disk_reserve"), (199, "disk_reserve"), (200, None), (101, None)]:
        disk.free = free * MIB
        assert maintained(buffer).limiting == limiting


def test_unknown_free_space_follows_the_chosen_posture(opened, disk):
    disk.free = None
    buffer = opened()
    buffer.append(b"a")
    snapshot = buffer.snapshot()
    assert (snapshot.disk_evidence, snapshot.disk_available_bytes) == ("unknown", None)
    with refused("disk_unknown", CapacityRefused):
        opened(unknown_disk="refuse").append(b"b")
    disk.free = 10**10
    assert buffer.append(b"b").seq == 2


def test_unknown_free_space_never_clears_the_latch(buffer, disk):
    disk.free = 100 * MIB
    buffer.maintain()
    disk.free = None
    buffer.maintain()
    with refused("disk_reserve"):
        buffer.append(b"a")


def test_a_refusal_writes_nothing(opened, path):
    buffer = opened(max_pending_rows=1)
    buffer.append(b"a")
    wal = path.with_name("events.db-wal")
    before = wal.read_bytes()
    with refused("pending_rows"):
        buffer.append(b"b")
    assert wal.read_bytes() == before
    buffer.claim()
    assert wal.read_bytes() != before


def test_changes_of_posture_are_logged_and_not_each_refusal(opened, caplog):
    caplog.set_level(logging.INFO)
    buffer = opened(max_pending_rows=1)
    buffer.append(b"a")
    for _ in range(5):
        with refused("pending_rows"):
            buffer.append(b"b")
    buffer.ack(buffer.claim())
    buffer.maintain()
    shut, reopened = caplog.messages
    assert "refusing" in shut and "pending_rows" in shut and "again" in reopened


def test_only_the_named_settings_change_and_every_handle_obeys_them(opened):
    first = opened(max_pending_rows=5, max_event_bytes=9, retention=Retention(keys=7))
    opened(max_pending_rows=0, retention=Retention(delivered=None))
    with refused("pending_rows"):
        first.append(b"a")
    snapshot = first.snapshot()
    assert snapshot.limits == Limits(max_pending_rows=0, max_event_bytes=9)
    assert snapshot.retention == Retention(keys=7, delivered=None)
    assert opened(max_event_bytes=MIB).snapshot().limits.max_event_bytes == MIB


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Limits, "max_pending_rows", -1),
        (Limits, "max_pending_rows", True),
        (Limits, "max_pending_bytes", 2**63),
        (Limits, "max_event_bytes", "1MiB"),
        (Limits, "resume_ratio", 1.01),
        (Limits, "resume_ratio", float("nan")),
        (Limits, "unknown_disk", "maybe"),
        (Retention, "keys", -1),
        (Retention, "delivered", float("inf")),
    ],
)
def test_a_wrong_setting_is_an_error_that_names_it(kind, name, value):
    with pytest.raises(InvalidRequest, match=name):
        kind(**{name: value})


def test_a_resume_mark_below_the_reserve_is_refused_before_any_file_exists(opened, path):
    with pytest.raises(InvalidRequest, match="resume_bytes"):
        opened(reserve_bytes=10, resume_bytes=9)
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("limits", "drain_to"),
    [
        ({"max_pending_rows": 10}, {"pending_rows": 8}),
        ({"max_pending_rows": 10, "resume_ratio": 0.55}, {"pending_rows": 5}),
        ({"max_pending_bytes": 10, "resume_ratio": 0.9}, {"pending_bytes": 8}),
    ],
)
def test_admission_reopens_exactly_where_the_snapshot_says(opened, limits, drain_to):
    buffer = opened(**limits)
    buffer.append_many([b"x"] * 10)
    with pytest.raises(CapacityRefused):
        buffer.append_many([b"x"] * 2)
    for _ in range(10 - min(drain_to.values())):
        now = buffer.snapshot().streams["default"]
        assert (now.admitting, now.drain_to) == (False, drain_to)
        buffer.ack(buffer.claim(1))
    now = buffer.snapshot().streams["default"]
    assert (now.admitting, now.drain_to) == (True, {})


def test_the_snapshot_says_how_far_dead_letters_must_fall(opened):
    buffer = opened(max_dead_letter_bytes=3)
    buffer.append(b"four")
    buffer.dead_letter(buffer.claim(1))
    assert buffer.snapshot().streams["default"].drain_to == {"dead_letter_bytes": 3}
