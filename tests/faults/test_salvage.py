"""Copying what can be read of a damaged file."""

import gzip
import shutil
import signal
from pathlib import Path

import pytest

from reservoir import Limits, NewEvent, Reservoir, ReservoirError
from reservoir.storage.salvage.rescue import salvage
from tests.faults.contents import drain, summary, verified
from tests.faults.damaging import (
    FORMAT_1,
    PAGE,
    SCALE,
    by_hand,
    content,
    contents,
    files_of,
    fill,
    fresh_copy,
    overwrite,
    pages_of,
    queues,
    replace_once,
    zero,
)
from tests.support import FakeClock, noise
from tests.support.checks import bodies, refused, seqs

THEIRS = """
CREATE TABLE "a ""name" (id INTEGER PRIMARY KEY AUTOINCREMENT, x REAL, twice AS (x * 2), b BLOB,
    kept AS (x + 1) STORED);
CREATE TABLE pairs (v TEXT, a INT, b INT, PRIMARY KEY (b, a)) WITHOUT ROWID;
CREATE TABLE log (what TEXT PRIMARY KEY);
CREATE UNIQUE INDEX by_v ON pairs (v);
CREATE VIEW few AS SELECT * FROM pairs WHERE a < 3;
CREATE TRIGGER logged AFTER INSERT ON pairs BEGIN INSERT INTO log VALUES (new.a); END;
CREATE VIRTUAL TABLE words USING fts5(line);
INSERT INTO "a ""name" (id, x, b) VALUES (-5, 1, randomblob(20000)), (2, -2.5, NULL), (90, 0, x'');
DELETE FROM "a ""name" WHERE id = 90;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300)
INSERT INTO pairs SELECT 'é' || hex(randomblob(i * 3)), i, -i * 1000000007 FROM n;
DELETE FROM log WHERE rowid % 2;
ALTER TABLE log ADD COLUMN later DEFAULT 'yes';
INSERT INTO words VALUES ('a quick fox');
"""
LOOK_AT_THEIRS = """
SELECT type, name, sql FROM sqlite_schema WHERE tbl_name NOT GLOB 'reservoir_*' ORDER BY name;
SELECT * FROM "a ""name"; SELECT * FROM pairs; SELECT rowid, * FROM log; SELECT * FROM few;
SELECT * FROM sqlite_sequence; SELECT * FROM words('fox')"""


@pytest.fixture
def new(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "new.db"


def crashed(path, folder):
    """The files of an open reservoir, as a kill would leave them."""
    return Path(shutil.copytree(path.parent, folder, ignore=lambda *_: ["out"]), path.name)


def test_a_sound_file_is_copied_whole_with_states_keys_streams_and_settings(path, clock, new):
    accepted = fill(path, clock, 200, large_every=25)
    with Reservoir.open(path, read_only=True, clock=clock) as buffer:
        streams = buffer.snapshot().streams
    report = salvage(path, new)
    assert (report.events, report.losses) == (200, [])
    with Reservoir.open(new, clock=clock, auto_maintain=False) as buffer:
        assert (contents(buffer), buffer.snapshot().streams) == (accepted, streams)
        assert buffer.append(b'{"n": 1}', key="key-1").duplicate
        assert buffer.append(b"new").seq == 201
        assert (buffer.check(), buffer.snapshot().ledger_repairs) == ([], 0)


def test_importing_again_after_a_salvage_restores_the_lost_and_doubles_none(path, tmp_path, new):
    with Reservoir.open(tmp_path / "old.db") as old, Reservoir.open(path) as buffer:
        old.append_many(NewEvent(noise(300, n), key=f"key-{n}") for n in range(60))
        lines = list(old.export_events())
        buffer.import_events(lines)
    zero(path, pages_of(path, "reservoir_events", "leaf")[2])
    lost = 60 - salvage(path, new).events
    with Reservoir.open(new) as buffer:
        assert buffer.import_events(lines).count == lost > 0
        assert len({event.id for event in buffer.find()}) == buffer.snapshot().pending_rows == 60


def test_callers_tables_are_copied_with_all_that_belongs_to_them(path, new):
    with Reservoir.open(path) as buffer, buffer.transaction() as tx:
        tx.execute(THEIRS)
    assert salvage(path, new).losses == []
    assert by_hand(new, LOOK_AT_THEIRS) == by_hand(path, LOOK_AT_THEIRS)


def test_a_callers_table_that_lost_a_page_is_named(path, new):
    with Reservoir.open(path) as buffer, buffer.transaction() as tx:
        tx.execute(THEIRS)
    zero(path, pages_of(path, "pairs", "leaf")[3])
    assert salvage(path, new).losses == ["the table pairs may lack rows"]
    assert 270 < by_hand(new, "SELECT count(*) FROM pairs")[0][0] < 300


def test_rows_whose_definition_is_lost_are_kept(path, new):
    with Reservoir.open(path) as buffer, buffer.transaction() as tx:
        tx.execute("CREATE TABLE mine (a, b); INSERT INTO mine VALUES (1, 'one'), (2, 'two')")
    replace_once(path, b"CREATE TABLE mine", b"CREATE TABLF mine")
    assert "2 of its rows are now in salvaged_1" in salvage(path, new).losses[-1]
    assert by_hand(new, "SELECT * FROM salvaged_1") == [(1, "one"), (2, "two")]


def test_what_is_only_in_the_wal_is_copied_and_the_original_is_untouched(
    path, tmp_path_factory, new
):
    with Reservoir.open(path, auto_maintain=False) as buffer:
        buffer.append_many([b"only in the WAL", noise(9_000)])
        left = crashed(path, tmp_path_factory.mktemp("killed") / "files")
    assert b"only in the WAL" not in left.read_bytes()
    left.chmod(0o440)
    before = files_of(left)
    assert salvage(left, new).losses == []
    assert files_of(left) == before
    assert (list(new.parent.iterdir()), new.stat().st_mode & 0o777) == ([new], 0o440)
    new.chmod(0o640)
    with Reservoir.open(new) as buffer:
        assert bodies(buffer) == [b"only in the WAL", noise(9_000)]


@pytest.mark.parametrize(
    ("damaged", "kept", "is_reported"),
    [("header", 4, False), ("middle", 4, True), ("last", 3, False)],
)
def test_damage_in_the_wal_loses_no_later_commit(
    path, tmp_path_factory, new, damaged, kept, is_reported
):
    sent = [b"event %d;" % n for n in range(4)]
    with Reservoir.open(path, auto_maintain=False) as buffer:
        for body in sent:
            buffer.append(body)
        left = crashed(path, tmp_path_factory.mktemp("killed") / "files")
    wal = Path(f"{left}-wal")
    # A bad last commit is what a power cut leaves, before anyone has heard yes.
    at = {
        "header": 17,
        "middle": wal.read_bytes().index(sent[1]),
        "last": wal.read_bytes().index(sent[3]),
    }
    overwrite(wal, at[damaged], bytes([wal.read_bytes()[at[damaged]] ^ 1]))
    assert bool(salvage(left, new).losses) == is_reported
    with Reservoir.open(new) as buffer:
        assert bodies(buffer) == sent[:kept]


def test_a_file_of_format_1_is_salvaged_without_being_migrated(path, clock, new):
    path.write_bytes(gzip.decompress(FORMAT_1.read_bytes()))
    with Reservoir.open(path, read_only=True, clock=clock) as buffer:
        held = summary(verified(buffer))
    replace_once(path, b"old-8", b"old\xff8")
    before = path.read_bytes()
    assert salvage(path, new).losses == ["1 of 9 events of the stream default are lost (seqs: 9)"]
    assert path.read_bytes() == before
    with Reservoir.open(new, clock=clock) as buffer:
        assert summary(verified(buffer)) == held[:8]
        assert buffer.snapshot().limits.max_pending_rows == 9
        *_, key, body = held[8]
        again = buffer.append(body, key=key)
        assert (again.seq, again.duplicate) == (10, False)


@pytest.mark.parametrize("ledger_is_lost", [False, True])
def test_an_outbox_stays_its_owners_and_never_reuses_a_seq(path, new, ledger_is_lost):
    with Reservoir.open(path, owner="me", first_seq=500) as outbox:
        outbox.append_many([b"one", b"two", b"three"])
    by_hand(path, "DELETE FROM reservoir_events WHERE seq = 502")
    if ledger_is_lost:
        zero(path, *pages_of(path, "reservoir_ledger"))
    assert salvage(path, new, owner="me" if ledger_is_lost else None).losses
    with Reservoir.open(new, owner="me") as outbox:
        assert [event.body for event in drain(outbox)] == [b"one", b"two"]
        assert outbox.append(b"four").seq > 502


def test_events_of_a_stream_whose_name_is_lost_go_to_no_other_stream(path, clock, new):
    accepted = fill(path, clock, 200)
    zero(path, *pages_of(path, "reservoir_streams"))
    assert "it is now salvaged-1" in "".join(salvage(path, new).losses)
    names = {"default": "default", "salvaged-1": "orders", "salvaged-2": "audit"}
    with Reservoir.open(new, clock=clock) as buffer:
        found = {seq: (names[e.stream], e.state) for seq, e in contents(buffer).items()}
    assert found == {seq: (event.stream, event.state) for seq, event in accepted.items()}


def test_settings_that_hold_only_together_are_kept(path, opened, new):
    with opened(max_pending_rows=77) as buffer:
        buffer.stream("orders")
        buffer.stream("default", copy_of="orders")
    assert salvage(path, new).losses == []
    with Reservoir.open(new) as buffer:
        now = buffer.snapshot()
    assert (now.limits.max_pending_rows, now.streams["default"].copy_of) == (77, "orders")


@pytest.mark.parametrize(("files_share", "floor"), [(0.2, 20), (0.6, 0)])
def test_one_streams_damaged_settings_cost_no_other_its_own(path, opened, new, files_share, floor):
    with opened(max_pending_rows=100) as buffer:
        for name in "abc":
            buffer.stream(name, limits=Limits(min_share=0.1)).append(name)
    opened(min_share=files_share).close()
    by_hand(path, "UPDATE reservoir_streams SET own_settings = '{x' WHERE name = 'b'")
    [loss] = salvage(path, new).losses
    assert loss.startswith("the settings of the stream b are lost")
    with Reservoir.open(new) as buffer:
        assert [buffer.stream(name).snapshot().floor_rows for name in "abc"] == [10, floor, 10]


@pytest.mark.parametrize(
    "stream, damage",
    [
        (None, "UPDATE reservoir_ledger SET settings = '{x'"),
        (None, "DELETE FROM reservoir_ledger"),
        ("b", "UPDATE reservoir_streams SET own_settings = '{x'"),
        ("b", "DELETE FROM reservoir_streams"),
    ],
)
def test_a_pause_that_is_lost_with_the_settings_is_mentioned(path, opened, new, stream, damage):
    with opened() as buffer:
        buffer.stream("b").append(b"held back")
        buffer.pause("delivery", stream=stream)
    by_hand(path, damage)
    losses = salvage(path, new).losses
    with Reservoir.open(new) as buffer:
        assert not any(each.delivery_paused_at for each in buffer.snapshot().streams.values())
    assert "any pause" in "".join(losses)


def test_settled_events_stay_settled_when_their_states_are_lost(path, clock, new):
    accepted = fill(path, clock, 200)
    zero(path, *pages_of(path, "reservoir_states"))
    (loss,) = salvage(path, new).losses
    assert loss.startswith("40 events of the stream default have lost their attempts")
    with Reservoir.open(new, clock=clock) as buffer:
        for state in ("delivered", "dead_letter"):
            before = [e for e in accepted.values() if (e.stream, e.state) == ("default", state)]
            assert seqs(buffer.events(state=state)) == seqs(before)


def test_a_dropped_stream_that_is_still_being_deleted_does_not_come_back(path, opened, new):
    with opened() as buffer:
        buffer.stream("old").append_many([b"x"] * 5)
    by_hand(path, "DELETE FROM reservoir_streams; INSERT INTO reservoir_dropped VALUES (1)")
    report = salvage(path, new)
    assert (report.events, report.losses) == (0, [])


def test_a_zeroed_page_costs_only_the_events_in_it(path, clock):
    """One page of each kind in each table; with `SIMULATION_SCALE`, every page."""
    accepted, sound = fill(path, clock, 2_000 if SCALE > 1 else 200, 256), path.read_bytes()
    grouped = "pageno" if SCALE > 1 else "name, pagetype"
    survey = f"""SELECT pageno, name, ncell * (name GLOB 'reservoir_events*' AND pagetype = 'leaf')
    FROM dbstat WHERE pagetype != 'overflow' AND (name NOT GLOB '*_[12]' OR {SCALE} > 1)
    GROUP BY iif(name = 'sqlite_schema', pageno, 0), {grouped}"""
    worst = 0
    for page, name, events_in_it in [(2, "the pointer map", 0), *by_hand(path, survey)]:
        zero(damaged := fresh_copy(sound, path.parent / "zeroed"), page)
        report = salvage(damaged, new := damaged.with_name("new.db"))
        later = FakeClock()
        later.advance(100)
        with Reservoir.open(new, clock=later, auto_maintain=False, durability="process") as buffer:
            kept = contents(buffer)
            assert len(kept) == report.events == len(accepted) - events_in_it, (page, name)
            assert all(content(event) == content(accepted[seq]) for seq, event in kept.items())
            assert report.losses or kept == accepted, (page, name)
            assert all(
                e.stream == accepted[seq].stream or e.stream.startswith("salvaged-")
                for seq, e in kept.items()
            )
            later.advance(10**6)
            drained = {event.seq for queue in queues(buffer) for event in drain(queue)}
            assert drained >= {s for s in kept if accepted[s].state in ("pending", "replaying")}
            assert buffer.append(b"new").seq > max(accepted)
            assert (buffer.check(), buffer.snapshot().ledger_repairs) == ([], 0)
        worst = max(worst, events_in_it)
    print(f"at worst {worst} of {len(accepted)} were lost")
    assert worst < 2_000 / 100


def test_a_file_that_is_cut_short_keeps_what_is_left(path, clock, new):
    fill(path, clock, 2_000)
    path.write_bytes(path.read_bytes()[: max(pages_of(path, "reservoir_events")) * PAGE - 100])
    report = salvage(path, new)
    assert report.losses
    assert 1_900 < report.events < 2_000


@pytest.mark.parametrize("name", ["taken", "events.db", "events.db-wal", "has-wal"])
def test_nothing_is_overwritten(path, clock, name):
    fill(path, clock, 100)
    path.with_name("taken").write_text("mine")
    path.with_name("has-wal-wal").write_text("mine")
    before = files_of(path)
    with refused("conflict"):
        salvage(path, path.with_name(name))
    assert files_of(path) == before


@pytest.mark.parametrize("data", [None, b"", b"not a database" * 999])
def test_what_is_no_reservoir_gives_no_file(path, new, data):
    if data is not None:
        path.write_bytes(data)
    with refused("not_found"):
        salvage(path, new)
    assert list(new.parent.iterdir()) == []


def test_an_interrupt_leaves_nothing_behind(path, clock, new):
    fill(path, clock, 100)
    with pytest.raises(KeyboardInterrupt):
        salvage(path, new, progress=lambda *_: signal.raise_signal(signal.SIGINT))
    assert list(new.parent.iterdir()) == []


def test_a_file_that_is_written_to_meanwhile_gives_no_copy(path, buffer, new):
    buffer.append(b"first")
    with pytest.raises(ReservoirError, match="Stop whatever has it open"):
        salvage(path, new, progress=lambda *_: buffer.append(b"more"))
    assert list(new.parent.iterdir()) == []
