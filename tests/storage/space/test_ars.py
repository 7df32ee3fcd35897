"""The ARS store on a full disk, with its objects elsewhere."""

import pytest

from ars_adapter import ArsStore, restore
from ars_adapter.model.migrations import INDEXES
from reservoir import Limits
from reservoir.files import shrink_headroom
from tests.ars.harness import BY, check_in, contents, fill_log, populate, query, refused
from tests.support import noise


@pytest.mark.parametrize("rival", [False, True], ids=["alone", "rival"])
def test_writes_are_refused_but_checkouts_and_the_mirror_go_on(disk, tmp_path, rival):
    where = {"account": "acme", "objects": tmp_path / "objects"}
    with ArsStore.open(disk.db, limits=Limits(reserve_bytes=None), **where) as ars:
        session = check_in(ars, "held")
        ars.alarm()
        populate(ars)
        for _ in range(500):
            fill_log(ars, 10, noise(1_200).hex())
        with disk.full(rival):
            with refused("storage_full"):
                ars.log.append(type="note", data=None, provenance=BY)
            ars.sessions.checkout(session_id=session["session_id"], provenance=BY)
            ars.alarm()
            assert ars.status().mirror_lag_events == 0
        restore(tmp_path / "restored.db", **where)
        assert contents(tmp_path / "restored.db") == contents(ars)


@pytest.mark.parametrize("rival", [False, True], ids=["alone", "rival"])
def test_an_account_that_rested_still_opens_and_checks_out_on_a_full_disk(disk, tmp_path, rival):
    where = {"account": "acme", "objects": tmp_path / "objects"}
    with ArsStore.open(disk.db, limits=Limits(reserve_bytes=None), **where) as ars:
        sessions = [check_in(ars, f"item-{number}") for number in range(20)]
        ars.alarm()
    shrink_headroom(disk.db)
    # The rival comes second: SQLite refills the WAL's index as it starts, and could lose that race.
    with disk.full(False), ArsStore.open(disk.db, **where) as ars, disk.full(rival):
        for session in sessions:
            ars.sessions.checkout(session_id=session["session_id"], provenance=BY)
        ars.alarm()
        assert ars.status().mirror_lag_events == 0
    disk.unfill()
    with ArsStore.open(disk.db, **where) as ars:
        assert ars.status().outbox.headroom_intact
        ars.log.append(type="note", data=None, provenance=BY)


def test_a_file_without_the_newer_indexes_opens_on_a_full_disk_and_gets_them_later(disk, tmp_path):
    where = {"account": "acme", "objects": tmp_path / "objects"}
    with ArsStore.open(disk.db, limits=Limits(reserve_bytes=None), **where) as ars:
        for number in range(3):
            ars.board.upsert(id=f"item-{number}", title="T", provenance=BY)
    for name in INDEXES:
        query(disk.db, f"DROP INDEX {name}")
    query(
        disk.db,
        """WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
        INSERT INTO board_items (id, created_at_ms, updated_at_ms, provenance)
        SELECT hex(randomblob(50)), 0, 0, '{}' FROM n""",
    )
    indexes = "SELECT count(*) FROM sqlite_schema WHERE name LIKE 'ix_board_items_next%'"
    with disk.full(False), ArsStore.open(disk.db, **where) as ars:
        assert ars.board.get(id="item-1")["title"] == "T"
        assert query(ars, indexes) == [(0,)]
    disk.unfill()
    with ArsStore.open(disk.db, **where) as ars:
        assert query(ars, indexes) == [(len(INDEXES),)]
