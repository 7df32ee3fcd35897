"""Migrating what release 0.1.0 wrote, and then today's file with a step that is yet to come."""

import json
import multiprocessing
from contextlib import closing
from random import Random

import apsw
import pytest
from click.testing import CliRunner

from reservoir import Reservoir, ReservoirError, StorageFailed
from reservoir.cli.group import commands
from reservoir.storage import opening
from reservoir.storage.space.headroom import Headroom
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import Database
from tests.compat.stored import Clock
from tests.faults.contents import drain, failure_of, found_at, prepared, summary, verified
from tests.faults.disk import fault_points
from tests.faults.format_1 import add_backlog, released_file

RELEASED = len(schema.MIGRATIONS)
WRITING = opening.Options(None, None, None, "full", False, False, None, 1, False, Clock())

STEP = """
ALTER TABLE reservoir_events ADD COLUMN length INTEGER;
UPDATE reservoir_events SET length = length(body);
CREATE INDEX reservoir_by_length ON reservoir_events (length);
"""
FAILING_STEP = "DELETE FROM reservoir_states; SELECT no_such_column FROM reservoir_events"


@pytest.fixture
def old(disk, clock):
    """The files as this release leaves them, the claimed events, and all that they hold."""
    start, claimed = prepared(disk, clock)
    held = found_at(start.after_kill(), clock)
    assert {state for _, state, *_ in held} == {"pending", "replaying", "delivered", "dead_letter"}
    return start, claimed, held


@pytest.fixture
def release(monkeypatch):
    """Become a release with these further steps."""
    released = list(schema.MIGRATIONS)
    return lambda *steps: monkeypatch.setattr(schema, "MIGRATIONS", [*released, *steps])


def layout(path):
    with closing(apsw.Connection(str(path))) as db:
        objects = db.execute("SELECT name, sql FROM sqlite_schema ORDER BY name").fetchall()
        pragmas = ("application_id", "page_size", "auto_vacuum", "journal_mode")
        return db.pragma("user_version"), objects, [db.pragma(name) for name in pragmas]


def migrate(path, clock):
    Reservoir.open(path, clock=clock, auto_maintain=False).close()


def test_format_1_migrates_to_the_schema_of_a_fresh_file(tmp_path):
    old, fresh = released_file(tmp_path), tmp_path / "fresh.db"
    for path in (old, fresh):
        with Reservoir.open(path, auto_maintain=False) as buffer:
            buffer.stream("audit", copy_of="default")
    with closing(apsw.Connection(str(old))) as db:
        db.execute("DROP TABLE orders")  # the caller's own
    assert layout(old) == layout(fresh)


def test_a_migration_is_logged_once(tmp_path, caplog):
    path = released_file(tmp_path)
    for _ in range(2):
        migrate(path, Clock())
    assert caplog.text.count(f"migrated {path} ") == 1


def test_migrating_format_1_reads_none_of_its_backlog(tmp_path):
    add_backlog(path := released_file(tmp_path), 20_000, 200)
    with closing(Database(path)) as db:
        db.prepare_to_write("process")
        schema.migrate(db, lambda: None)
        pages_read, _ = db.status(apsw.SQLITE_DBSTATUS_CACHE_MISS)
        assert schema.version(db) == RELEASED
        assert pages_read < 20 < 1_000 < db.pragma("page_count")


@pytest.mark.parametrize(
    "doing",
    ["", "BEGIN; SELECT * FROM orders", "BEGIN IMMEDIATE; DELETE FROM orders"],
    ids=["idle", "reading", "writing"],
)
def test_format_1_is_not_migrated_under_whoever_has_it_open(tmp_path, monkeypatch, doing):
    monkeypatch.setattr(opening, "BUSY_SECONDS", 0.1)
    path = released_file(tmp_path)
    before, held = layout(path), found_at(path, Clock())
    with closing(apsw.Connection(str(path))) as other:
        other.execute(f"SELECT * FROM reservoir_ledger; {doing}").fetchall()
        with pytest.raises(ReservoirError, match=r"conflict: .* Stop whatever has it open"):
            migrate(path, Clock())
        other.execute("INSERT INTO orders (note) VALUES ('unharmed')" + "; COMMIT" * bool(doing))
        assert (layout(path), found_at(path, Clock())) == (before, held)
    migrate(path, Clock())
    assert (layout(path)[0], found_at(path, Clock())) == (RELEASED, held)


def test_sixteen_processes_that_start_together_on_format_1_all_come_up(tmp_path):
    path, fork = released_file(tmp_path), multiprocessing.get_context("fork")
    held, together = found_at(path, Clock()), fork.Barrier(16, timeout=30)

    def start():
        together.wait()
        with Reservoir.open(path, clock=Clock(), auto_maintain=False) as buffer:
            buffer.append(b"up")
            together.wait()  # none may get its chance only because the others have left

    processes = [fork.Process(target=start) for _ in range(16)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 16
    found = found_at(path, Clock())
    assert (found[:-16], [body for *_, body in found[-16:]]) == (held, [b"up"] * 16)


@pytest.mark.parametrize("sample", ["closed", "killed"])
def test_a_crash_at_any_point_leaves_format_1_or_its_migration_whole(disk, sample):
    path, moments, formats, random = (
        released_file(disk.new_path().parent, sample),
        [],
        [],
        Random(1),
    )
    held = found_at(path, Clock())
    disk.watcher = lambda *_: moments.append(disk.moment(path))
    with closing(opening.connect(path, Headroom(path), WRITING)):
        disk.watcher = None
        moments.append(disk.moment(path))
    for moment in moments:
        for crashed in (moment.after_kill(), moment.after_power_cut(random)):
            assert found_at(crashed, Clock()) == held
            formats.append(layout(crashed))
            disk.discard(crashed)
    assert (formats[0][0], formats[-1][0]) == (1, RELEASED)
    assert all(found in (formats[0], formats[-1]) for found in formats)


@pytest.mark.parametrize("sample", ["closed", "killed"])
def test_commands_that_look_read_format_1_and_leave_it_as_it_is(tmp_path, sample):
    path, copy = released_file(tmp_path, sample), tmp_path / "copy.db"

    def stored():
        return [file.read_bytes() for file in (path, *tmp_path.glob("events.db-wal"))]

    def output(*arguments):
        result = CliRunner().invoke(commands, [*map(str, arguments), "--db", str(path)])
        assert result.exit_code == 0, result.output
        return result.stdout

    before = stored()
    status = json.loads(output("status", "--json"))
    dead = json.loads(output("dead-letters", "list", "--json"))
    assert output("dead-letters", "show", dead["seq"], "--raw") == dead["body"]
    assert output("check") == "No problems found.\n"
    output("backup", copy)
    assert (stored(), layout(copy)[0]) == (before, 1)

    with Reservoir.open(copy, clock=Clock(), auto_maintain=False) as migrated:
        assert summary(verified(migrated)) == found_at(path, Clock())
        figures = migrated.snapshot().as_dict()
        assert [event.seq for event in migrated.events(state="dead_letter")] == [dead["seq"]]
    totals = [name for name in figures if name.startswith(("pending_", "delivered_", "dead_"))]
    assert [status[name] for name in totals] == [figures[name] for name in totals] != []


def test_a_migration_keeps_every_state_lease_delay_and_key(old, release, clock):
    start, claimed, held = old
    path = start.after_kill()
    release(STEP)
    with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
        assert summary(verified(buffer)) == held
        with buffer.read() as reader:
            lengths = reader.execute("SELECT length FROM reservoir_events ORDER BY seq").fetchall()
        assert lengths == [(len(body),) for *_, body in held]

        *_, key, body = held[0]
        assert buffer.append(body, key=key).duplicate
        assert buffer.append(b"new").seq == 10
        assert [event.seq for event in drain(buffer)] == [8, 9, 10]
        assert buffer.ack(claimed) == 2
        clock.advance(60)
        assert buffer.redrive(all=True) == 2
        assert [event.seq for event in drain(buffer)] == [3, 4, 5]


def test_a_migrated_schema_equals_a_fresh_one(old, release, disk, clock):
    migrated, fresh = old[0].after_kill(), disk.new_path()
    release(STEP)
    migrate(migrated, clock)
    migrate(fresh, clock)
    assert layout(migrated) == layout(fresh)
    assert layout(migrated)[0] == RELEASED + 1


def test_a_failing_step_undoes_all_steps_and_the_older_release_carries_on(old, release, clock):
    start, claimed, held = old
    path = start.after_kill()
    before = path.read_bytes()
    release(STEP, FAILING_STEP)
    with pytest.raises(StorageFailed, match="no_such_column"):
        migrate(path, clock)
    assert path.read_bytes() == before

    release()
    with Reservoir.open(path, clock=clock, auto_maintain=False) as buffer:
        assert summary(verified(buffer)) == held
        assert buffer.ack(claimed) == 2


@pytest.mark.parametrize("kind", ["write", "sync"])
def test_a_migration_that_fails_at_any_write_is_whole_or_absent(old, release, disk, clock, kind):
    start, _, held = old
    release(STEP)
    migrate(migrated := start.after_kill(), clock)
    layouts = [layout(start.after_kill()), layout(migrated)]

    for fault in fault_points(disk, kind, lasting=True):
        path = start.after_kill()
        release(STEP)
        with fault:
            reason = failure_of(migrate, path, clock)
        crashed = disk.moment(path).after_power_cut()
        found = layout(crashed)
        assert found in (layouts if reason else layouts[1:])

        migrate(path, clock)
        assert (found_at(path, clock), layout(path)) == (held, layouts[1])
        release(*[STEP][: found[0] - RELEASED])
        assert found_at(crashed, clock) == held
        disk.discard(crashed)
        disk.discard(path)


def test_looking_never_migrates(old, release, clock):
    path = old[0].after_kill()
    release(STEP)
    with Reservoir.open(path, read_only=True) as looking:
        assert summary(verified(looking)) == old[2]
    assert layout(path)[0] == RELEASED


def test_a_file_from_a_newer_release_is_refused_untouched(old, release, clock):
    path = old[0].after_kill()
    release(STEP)
    migrate(path, clock)
    files = {file: file.read_bytes() for file in path.parent.iterdir()}

    release()
    with pytest.raises(ReservoirError, match="upgrade") as raised:
        Reservoir.open(path)
    assert raised.value.reason == "conflict"
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == files
