"""The runtime enforcers stop a violation where it happens, and cite its policy."""

import pytest

from ars_adapter import ResidentWindow
from ars_adapter.alarm import rotation
from ars_adapter.db.writing import RowWrite
from ars_adapter.model import enforcers
from ars_adapter.model.enforcers import Digest, ResidentUsage
from ars_adapter.model.tables import LOG_ENTRIES, MEMBERS, MIRRORED, RUNS, SEEDS
from tests.ars.harness import BY, contents, fill_log, on_both_backends, query, refused
from tests.ars.policies import POLICY


def violating(anchor):
    return refused("forbidden", f"{POLICY}#{anchor}")


@pytest.mark.parametrize(
    ("enforcer", "anchor"),
    [
        (enforcers.assert_bounded_row, "P1"),
        (enforcers.offload_or_reject, "P2"),
        (enforcers.enforce_retention_bound, "P3"),
        (enforcers.assert_mirror_off_path, "P4"),
        (enforcers.assert_snapshot_manifest, "P5"),
    ],
)
def test_each_enforcer_cites_its_policy(enforcer, anchor):
    assert f"{POLICY}#{anchor}" in enforcer.__doc__


def test_the_row_cap_is_64_kib():
    enforcers.assert_bounded_row(MEMBERS, bytes(65_536))
    with violating("P1"):
        enforcers.assert_bounded_row(MEMBERS, bytes(65_537))


def test_a_row_that_no_offload_can_shrink_never_reaches_the_database(ars):
    before = contents(ars)
    member = {"id": "a", "name": "n" * 70_000, "created_at_ms": 0, "updated_at_ms": 0}
    with violating("P1"), ars._account.write(BY) as write:
        write.log("first", None)
        write.put(MEMBERS, member)
    assert (contents(ars), ars.status().mirror_lag_events) == (before, 0)


@pytest.mark.parametrize(
    ("table", "row"),
    [
        (RUNS, {"result": "1"}),
        (SEEDS, {"prompt": "p"}),
        (LOG_ENTRIES, {"type": "flight-seeded", "data": "1"}),
    ],
)
def test_a_field_that_is_large_by_type_cannot_stay_inline(table, row):
    with violating("P2"):
        enforcers.offload_or_reject(table, row, serialize=bytes, offload=lambda name: None)


def test_results_and_prompts_have_no_inline_column(ars):
    for table, field in (("runs", "result"), ("seeds", "prompt")):
        columns = {name for (name,) in query(ars, "SELECT name FROM pragma_table_info(?)", table)}
        assert field not in columns
        assert {f"{field}_ref", f"{field}_bytes", f"{field}_sha256"} <= columns


@pytest.mark.parametrize("rows_each_time", [0, 1])
def test_a_pass_that_leaves_a_table_outside_its_window_fails(
    open_store, monkeypatch, rows_each_time
):
    ars, shed = open_store(retention=ResidentWindow(max_rows=10)), rotation._shed
    fill_log(ars, 20)

    def too_few(account, table, progress, found):
        return shed(account, table, progress, found._replace(rows=rows_each_time))

    monkeypatch.setattr(rotation, "_shed", too_few)
    with violating("P3"):
        ars.alarm()


def test_a_pass_that_deletes_more_than_it_archived_fails(open_store, monkeypatch):
    ars, remove_through = open_store(retention=ResidentWindow(max_rows=10)), RowWrite.remove_through
    fill_log(ars, 20)
    monkeypatch.setattr(
        RowWrite, "remove_through", lambda *args: remove_through(*args[:2], args[2] + 1)
    )
    with violating("P3"):
        ars.alarm()


def test_writers_that_refill_a_table_during_rotation_are_no_violation():
    def always_over():
        return ResidentUsage(rows=20, bytes=0, oldest_seconds=0)

    window = ResidentWindow(max_rows=10)
    assert enforcers.enforce_retention_bound(
        LOG_ENTRIES, window, always_over, lambda over: over.rows
    )


@on_both_backends
def test_objects_cannot_be_changed_outside_the_alarm(ars, bucket):
    fill_log(ars, 1)
    ars.alarm()
    [key] = before = bucket.listed("changes/")
    with violating("P4"):
        bucket.create("changes/acme/stray", b"")
    with violating("P4"):
        bucket.delete(key)
    assert bucket.listed("changes/") == before


@pytest.mark.parametrize("misstep", ["upload", "alarm"])
def test_a_tool_can_neither_upload_nor_run_the_alarm(ars, bucket, monkeypatch, misstep):
    def planted(*_):
        return ars.alarm() if misstep == "alarm" else bucket.create("blobs/acme/eager", b"")

    monkeypatch.setattr(RowWrite, "log", planted)
    with violating("P4"):
        ars.log.append(type="t", data=1, provenance=BY)


def test_a_manifest_must_list_every_table_truly():
    sound = dict.fromkeys(MIRRORED, Digest(1, "aa"))
    enforcers.assert_snapshot_manifest(sound, sound)
    partial = {name: digest for name, digest in sound.items() if name != "runs"}
    for listed, stored in (
        (partial, partial),
        (sound, partial),
        (sound, {**sound, "runs": Digest(2, "aa")}),
        (sound, {**sound, "runs": Digest(1, "bb")}),
    ):
        with violating("P5"):
            enforcers.assert_snapshot_manifest(listed, stored)
