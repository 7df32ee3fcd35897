import math
import subprocess
import sys
from dataclasses import fields

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from reservoir import (
    AsyncReservoir,
    CapacityRefused,
    EventTooLarge,
    Limits,
    Reservoir,
    Retention,
    Snapshot,
)
from reservoir.metrics import ReservoirCollector
from reservoir.model.errors import REFUSAL_REASONS, STORAGE_REASONS
from tests.faults.format_1 import released_file
from tests.support import FakeClock


def scrape(buffer):
    """{"name" or "name:label value": value}, by way of the text that Prometheus would get."""
    registry = CollectorRegistry()
    registry.register(ReservoirCollector(buffer))
    return {
        ":".join([sample.name.removeprefix("reservoir_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def test_gauges_and_counters_follow_what_happened(path):
    clock = FakeClock()
    limits = Limits(max_pending_rows=4, max_pending_bytes=100)
    with Reservoir.open(path, limits=limits, clock=clock) as buffer:
        buffer.append_many([b"1", b"22", b"333", b"4444"])
        first, second, _ = buffer.claim(3, lease_seconds=600)
        buffer.ack([first])
        buffer.dead_letter([second])
        buffer.append(b"12345")
        for _ in range(2):
            buffer.append(b"1234567", key="k")
        with pytest.raises(CapacityRefused):
            buffer.append(b"x")
        clock.advance(90)
        found = scrape(buffer)

    expected = {
        "up": 1,
        "admission_open": 0,
        "limiting:pending_rows": 1,
        "limiting:pending_bytes": 0,
        "pending_rows": 4,
        "pending_bytes": 20,
        "replaying_bytes": 3,
        "delivered_bytes": 1,
        "dead_letter_bytes": 2,
        "rows_utilization": 1,
        "bytes_utilization": 0.2,
        "oldest_pending_seconds": 90,
        "oldest_pending_timestamp_seconds": clock.time() - 90,
        "events_accepted_total": 6,
        "events_duplicate_total": 1,
        "events_acknowledged_total": 1,
        "refusals_total:pending_rows": 1,
        "max_pending_rows": 4,
        "resume_bytes": 160 * 2**20,
        "delivered_retention_seconds": 3600,
    }
    assert {name: found[name] for name in expected} == expected
    assert found["commit_duration_seconds_count"] >= 3
    assert found["commit_duration_seconds_sum"] >= 0


def test_each_stream_has_its_own_series_and_the_file_has_their_totals(path):
    with Reservoir.open(path, limits=Limits(max_pending_rows=10, max_pending_bytes=None)) as buffer:
        orders = buffer.stream("orders")
        orders.append_many([b"1"] * 9)
        with pytest.raises(CapacityRefused):
            orders.append(b"1")
        found = scrape(buffer)
    expected = {
        "admission_open": 1,
        "pending_rows": 9,
        "refusals_total:pending_rows": 1,
        "stream_admission_open:default": 1,
        "stream_admission_open:orders": 0,
        "stream_limiting:pending_rows:orders": 1,
        "stream_refusals_total:pending_rows:default": 0,
        "stream_refusals_total:pending_rows:orders": 1,
        "stream_events_accepted_total:orders": 9,
        "stream_floor_rows:default": 1,
        "stream_quota_rows:default": 1,
        "stream_quota_rows:orders": 9,
        "stream_quota_bytes:orders": math.inf,
        "stream_rows_utilization:orders": 1,
    }
    assert {name: found[name] for name in expected} == expected


def lifetime(buffer, stream="default"):
    found = scrape(buffer)
    names = ("accepted", "acknowledged")
    return tuple(found.get(f"stream_lifetime_{name}_total:{stream}") for name in names)


def test_lifetime_counters_show_another_processs_work_at_once(buffer, path):
    buffer.append(b"ours")
    assert lifetime(buffer) == (1, 0)
    code = """import sys, reservoir
with reservoir.Reservoir.open(sys.argv[1]) as other:
    other.append_many([1, 2])
    other.ack(other.claim(2))"""
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert (lifetime(buffer), scrape(buffer)["events_accepted_total"]) == ((3, 2), 1)


def test_lifetime_counters_count_only_what_was_stored_or_acknowledged(opened):
    buffer = opened(max_event_bytes=9)
    buffer.stream("audit", copy_of="default")
    for _ in range(2):
        buffer.append(b"1", key="k")
    with pytest.raises(EventTooLarge):
        buffer.append(b"1" * 10)
    with pytest.raises(ZeroDivisionError), buffer.transaction() as tx:
        tx.append(b"undone")
        raise ZeroDivisionError
    buffer.dead_letter(buffer.claim())
    buffer.redrive(all=True)
    buffer.ack(buffer.claim())
    assert (lifetime(buffer), lifetime(buffer, "audit")) == ((1, 1), (1, 0))
    assert buffer.replay().count == 1
    assert (lifetime(buffer), lifetime(buffer, "audit")) == ((2, 1), (1, 0))


def test_an_import_counts_its_undelivered_events_once(buffer, tmp_path):
    buffer.append_many([1, 2, 3, 4])
    buffer.ack(buffer.claim())
    buffer.dead_letter(buffer.claim())
    with Reservoir.open(tmp_path / "other.db") as other:
        assert [other.import_events(buffer.export_events()).count for _ in range(2)] == [4, 0]
        assert lifetime(other) == (3, 0)


def test_lifetime_counters_start_at_a_migration_and_outlast_a_restart(tmp_path):
    path = released_file(tmp_path)
    with Reservoir.open(path, auto_maintain=False) as buffer:
        assert lifetime(buffer) == (0, 0)
        buffer.ack(backlog := buffer.claim(2))
        buffer.append(b"new")
    with Reservoir.open(path, auto_maintain=False) as buffer:
        assert (len(backlog), lifetime(buffer)) == (2, (1, 2))


def test_a_dropped_streams_lifetime_counters_end_with_it(buffer):
    buffer.stream("orders").append(b"1")
    assert lifetime(buffer, "orders") == (1, 0)
    buffer.drop_stream("orders", discard=True)
    assert lifetime(buffer, "orders") == (None, None)
    buffer.stream("orders")
    assert lifetime(buffer, "orders") == (0, 0)


def test_every_series_is_there_from_the_start(path):
    with Reservoir.open(path, limits=Limits(max_pending_rows=1)) as buffer:
        new = scrape(buffer)
        buffer.append(1)
        with pytest.raises(CapacityRefused):
            buffer.append(2)
        assert scrape(buffer).keys() == new.keys()
    assert all(new[f"refusals_total:{reason}"] == 0 for reason in REFUSAL_REASONS)
    assert all(new[f"storage_failures_total:{reason}"] == 0 for reason in STORAGE_REASONS)
    assert {name for name, value in new.items() if math.isnan(value)} == {
        "oldest_pending_timestamp_seconds",
        "keys_shortened_to_seconds",
    }


def test_every_figure_and_limit_in_the_snapshot_has_a_metric(path):
    renamed = {
        "admitting": "admission_open",
        "oldest_pending_at": "oldest_pending_timestamp_seconds",
        "compression": "compression_on",
        "ingress_paused_at": "stream_ingress_paused",
        "delivery_paused_at": "stream_delivery_paused",
        "min_share": "stream_floor_rows",
        "streams": "stream_admission_open",
        "disk_evidence": "disk_known",
        "unknown_disk": "unknown_disk_refuses",
        "commit_seconds_sum": "commit_duration_seconds_sum",
        "commit_seconds_buckets": "commit_duration_seconds_bucket",
    }
    with Reservoir.open(path) as buffer:
        names = {name.split(":")[0] for name in scrape(buffer)}
    names = {name.removesuffix("_total").removesuffix("_retention_seconds") for name in names}
    figures = {field.name for each in (Snapshot, Limits, Retention) for field in fields(each)}
    missing = {name for name in figures if renamed.get(name, name) not in names}
    words, times = {"action", "detail", "owner"}, {"taken_at", "limiting_since"}
    assert missing == {"version", "limits", "retention"} | words | times


def test_a_limit_that_is_off_can_still_be_compared_with(path):
    with Reservoir.open(path, limits=Limits(max_pending_rows=None, reserve_bytes=None)) as buffer:
        found = scrape(buffer)
    assert found["max_pending_rows"] == found["pending_retention_seconds"] == math.inf
    assert found["rows_utilization"] == found["reserve_bytes"] == 0


def test_unknown_free_space_does_not_read_as_an_empty_or_a_full_disk(path, disk):
    disk.free = None
    with Reservoir.open(path) as buffer:
        found = scrape(buffer)
    assert found["disk_known"] == 0
    assert math.isnan(found["disk_available_bytes"])


async def test_an_async_reservoir_is_collected_too(path):
    buffer = await AsyncReservoir.open(path)
    await buffer.append(b"123")
    assert scrape(buffer)["pending_bytes"] == 3
    await buffer.close()


def test_a_closed_reservoir_does_not_break_its_hosts_other_metrics(path):
    registry = CollectorRegistry()
    Counter("orders", "Orders.", registry=registry).inc()
    with Reservoir.open(path) as buffer:
        registry.register(ReservoirCollector(buffer))
    assert registry.get_sample_value("orders_total") == 1
    assert registry.get_sample_value("reservoir_up") == 0
    assert registry.get_sample_value("reservoir_pending_rows") is None


def test_two_reservoirs_in_one_registry_are_refused_rather_than_mixed_up(path):
    registry = CollectorRegistry()
    with Reservoir.open(path) as buffer:
        registry.register(ReservoirCollector(buffer))
        with pytest.raises(ValueError, match="Duplicated"):
            registry.register(ReservoirCollector(buffer))
