"""Each gate passes on the real store, and fails on a violation that is planted in it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import ars_adapter
from ars_adapter import ArsStore
from ars_adapter.db import changes, schema_meta
from ars_adapter.db.queries import select
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.enforcers import alarm_path, current_path
from ars_adapter.model.tables import BLOB_REFS, BOARD_ITEMS, DRIVER_KV, SEGMENTS
from ars_adapter.nouns import board, registry
from ars_adapter.server.accounts import Accounts
from tests.ars import gates, source_gates
from tests.ars.harness import BY, query
from tests.ars.policies import POLICY, GateFailed

PACKAGE = Path(ars_adapter.__file__).parent


def fails(name, anchor, problem):
    return pytest.raises(GateFailed, match=rf"^{name}: .*{problem}.*\({POLICY}#{anchor}\)")


@pytest.fixture
def in_every_write(monkeypatch):
    """Plants code where each write adds its log entry."""

    def plant(violation):
        log = RowWrite.log

        def planted(write, *args, **columns):
            seq = log(write, *args, **columns)
            violation(write)
            return seq

        monkeypatch.setattr(RowWrite, "log", planted)

    return plant


@pytest.fixture
def in_every_pass(monkeypatch):
    """Plants a write at the start of the alarm."""

    def plant(violation):
        alarm = ArsStore.alarm

        def planted(ars, **options):
            with ars._account.write(BY) as write:
                violation(write)
            return alarm(ars, **options)

        monkeypatch.setattr(ArsStore, "alarm", planted)

    return plant


@pytest.fixture
def with_source(tmp_path):
    """A copy of the package, with a line added to one of its files."""

    def plant(file, line):
        ignore = shutil.ignore_patterns("__pycache__")
        copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=ignore)
        with (copy / file).open("a") as source:
            source.write(line + "\n")
        return copy

    return plant


@pytest.fixture
def with_tool(monkeypatch):
    def plant(name, **fields):
        tool = replace(registry.TOOLS["board_upsert"], name=name, **fields)
        monkeypatch.setattr(registry, "TOOLS", {**registry.TOOLS, name: tool})

    return plant


def whole_board(write):
    return select(write.tx, BOARD_ITEMS, "")


def test_no_monolith_store(open_store):
    gates.no_monolith_store(open_store)


def keep_the_state_under_one_key(write):
    state = {"key": "state", "created_at_ms": 0, "updated_at_ms": 0, "value": whole_board(write)}
    write.put(DRIVER_KV, state)


def keep_the_state_outside_the_mirror(write):
    schema_meta.write(write.tx, state=repr((write.next_log_seq, whole_board(write))))


@pytest.mark.parametrize(
    "violation", [keep_the_state_under_one_key, keep_the_state_outside_the_mirror, whole_board]
)
def test_no_monolith_store_fails_when_a_write_handles_the_whole_state(
    open_store, in_every_write, violation
):
    in_every_write(violation)
    with fails("ci/no-monolith-store", "P1", "grew with the data"):
        gates.no_monolith_store(open_store, copies=10)  # Fewer, which only makes it harder to see.


def keep_the_state_in_one_object(write):
    write.keep_body("driver_kv", "state", "value", repr(whole_board(write)).encode())


@pytest.mark.parametrize("violation", [keep_the_state_under_one_key, keep_the_state_in_one_object])
def test_no_monolith_store_fails_when_the_alarm_keeps_the_whole_state(
    open_store, in_every_pass, violation
):
    in_every_pass(violation)
    with fails("ci/no-monolith-store", "P1", "the alarm: rows written grew"):
        gates.no_monolith_store(open_store, copies=10)


def test_always_r2_fields(ars, bucket):
    gates.always_r2_fields(ars, bucket)


@pytest.mark.parametrize(
    ("target", "violation"),
    [
        ("ars_adapter.nouns.runs.summarize", str),
        ("ars_adapter.nouns.runs.PREVIEW_CHARACTERS", None),
        ("ars_adapter.model.enforcers.LARGE_LOG_TYPES", ()),
    ],
)
def test_always_r2_fields_fails_on_an_inline_body(ars, bucket, monkeypatch, target, violation):
    monkeypatch.setattr(target, violation)
    with fails("ci/always-r2-fields", "P2", "inline"):
        gates.always_r2_fields(ars, bucket)


def test_always_r2_fields_fails_on_an_offload_that_is_not_indexed(ars, bucket, in_every_write):
    in_every_write(lambda write: write.tx.execute(f"DELETE FROM {BLOB_REFS.name}"))
    with fails("ci/always-r2-fields", "P2", "no row in blob_refs"):
        gates.always_r2_fields(ars, bucket)


def test_no_silent_drop(open_store):
    gates.no_silent_drop(open_store)


def test_no_silent_drop_inside_the_window(ars):
    gates.no_cap_inside_the_window(ars)


@pytest.mark.parametrize(
    ("place", "table", "cap"),
    [("in_every_write", "runs", 500), ("in_every_pass", "log_entries", 5000)],
)
def test_no_silent_drop_fails_on_a_cap(ars, request, place, table, cap):
    sql = f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) - {cap} FROM {table})"
    request.getfixturevalue(place)(lambda write: write.tx.execute(sql))
    with fails("ci/no-silent-drop", "P3", f"rows of {table} were dropped"):
        gates.no_cap_inside_the_window(ars, copies=6000)  # Fewer, only to be quick.


def test_no_silent_drop_fails_when_rotation_records_no_segment(open_store, monkeypatch):
    put = RowWrite.put

    def put_no_segment(write, table, values, **over):
        return None if table is SEGMENTS else put(write, table, values, **over)

    monkeypatch.setattr(RowWrite, "put", put_no_segment)
    with fails("ci/no-silent-drop", "P3", "were dropped"):
        gates.no_silent_drop(open_store)


def test_mirror_alarm_only(ars, bucket):
    gates.mirror_alarm_only(ars, bucket)
    source_gates.mirror_alarm_only(PACKAGE)


def test_mirror_alarm_only_fails_on_a_tool_that_uploads(ars, bucket, in_every_write):
    def upload_past_the_enforcer(write):
        token = current_path.set(None)
        with alarm_path():
            bucket.prepare()
            bucket.create("blobs/acme/eager", b"")
        current_path.reset(token)

    in_every_write(upload_past_the_enforcer)
    with fails("ci/mirror-alarm-only", "P4", "called the object store"):
        gates.mirror_alarm_only(ars, bucket)


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("nouns/runs.py", "from ars_adapter.alarm.uploads import create_or_match"),
        ("db/writing.py", "def later():\n    from .. import alarm"),
        ("db/status.py", "from ars_adapter.model.enforcers import alarm_path"),
    ],
)
def test_mirror_alarm_only_fails_on_an_import(with_source, file, line):
    with fails(
        "ci/mirror-alarm-only",
        "P4",
        "imports the alarm" if "enforcers" not in line else "may write objects",
    ):
        source_gates.mirror_alarm_only(with_source(file, line))


def test_mirror_alarm_only_fails_on_a_tool_that_runs_the_alarm(ars, bucket, in_every_write):
    in_every_write(lambda write: ars.alarm())
    with fails("ci/mirror-alarm-only", "P4", "may not run the alarm"):
        gates.mirror_alarm_only(ars, bucket)


def test_mirror_alarm_only_fails_on_a_handler_that_names_the_alarm(with_source):
    planted = with_source("server/http.py", "def flush(store):\n    store.alarm()")
    with fails("ci/mirror-alarm-only", "P4", "server.http runs the alarm"):
        source_gates.mirror_alarm_only(planted)


async def test_mirror_alarm_only_in_the_server(tmp_path, bucket):
    await gates.mirror_alarm_only_in_the_server(tmp_path / "data", bucket)


async def test_mirror_alarm_only_fails_on_a_handler_that_runs_the_alarm(
    tmp_path, bucket, monkeypatch
):
    call = Accounts.call

    async def call_and_flush(accounts, account, tool, arguments):
        reply = await call(accounts, account, tool, arguments)
        if tool == "ars_task_complete":
            async with accounts.tenants[account].opened() as store:
                store.alarm()
        return reply

    monkeypatch.setattr(Accounts, "call", call_and_flush)
    with fails("ci/mirror-alarm-only", "P4", "handler of ars_task_complete wrote objects"):
        await gates.mirror_alarm_only_in_the_server(tmp_path / "data", bucket)


def test_restore_from_r2(open_store, bucket, tmp_path):
    gates.restore_from_r2(open_store, bucket, tmp_path / "restored.db")


def test_restore_from_r2_fails_when_removals_are_not_replayed(
    open_store, bucket, tmp_path, monkeypatch
):
    replay = changes.replay
    monkeypatch.setattr(
        changes, "replay", lambda tx, all: replay(tx, (one for one in all if one.op != "remove"))
    )
    with fails("ci/restore-from-r2", "P5", "members"):
        gates.restore_from_r2(open_store, bucket, tmp_path / "restored.db")


def test_restore_from_r2_fails_on_a_write_that_passes_the_mirror_by(
    open_store, bucket, tmp_path, in_every_write
):
    in_every_write(lambda write: write.tx.execute("UPDATE board_items SET status = 'touched'"))
    with fails("ci/restore-from-r2", "P5", "board_items"):
        gates.restore_from_r2(open_store, bucket, tmp_path / "restored.db")


@pytest.fixture
def check_the_board(ars, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda: gates.no_board_md_authority(ars, bucket, tmp_path)


def test_no_board_md_authority(check_the_board):
    check_the_board()


@pytest.mark.parametrize("name", ["board_import", "parity_check"])
def test_no_board_md_authority_fails_on_a_rival_tool(check_the_board, with_tool, name):
    with_tool(name)
    with fails("ci/no-board-md-authority", "P6", name):
        check_the_board()


@pytest.mark.parametrize(
    ("violation", "problem"),
    [
        (lambda ars, text: Path("board.md").write_text(text) and text, "Markdown was written"),
        (lambda ars, text: Path("board.md").read_text() + text, "not of the rows"),
        (lambda ars, text: ars._account.note(board=repr(ars.status())) or text, "wrote something"),
    ],
)
def test_no_board_md_authority_fails_on_an_export_with_a_side(
    ars, check_the_board, monkeypatch, violation, problem
):
    render = board._render
    monkeypatch.setattr(board, "_render", lambda *rows: violation(ars, render(*rows)))
    with fails("ci/no-board-md-authority", "P6", problem):
        check_the_board()


def test_noun_conformance(ars):
    gates.noun_conformance(ars)


@pytest.mark.parametrize(
    ("sql", "problem"),
    [
        ("CREATE TABLE state (value TEXT) STRICT", "neither a noun nor an index"),
        ("DROP TABLE members; CREATE TABLE members (id TEXT) STRICT", "provenance"),
        ("DROP TABLE members; CREATE TABLE members (provenance NOT NULL)", "not STRICT"),
    ],
)
def test_noun_conformance_fails_on_a_stray_table(ars, sql, problem):
    query(ars, sql)
    with fails("noun-conformance", "P1", problem):
        gates.noun_conformance(ars)


def test_noun_conformance_fails_on_a_tool_without_a_verb(ars, with_tool):
    with_tool("board_shuffle", verb="shuffle")
    with fails("noun-conformance", "P1", "board_shuffle has no verb"):
        gates.noun_conformance(ars)


def test_the_adapter_uses_only_the_cores_public_names():
    assert source_gates.private_imports(PACKAGE) == []


@pytest.mark.parametrize(
    "line", ["from reservoir.model.errors import REASONS", "from reservoir import storage"]
)
def test_a_private_import_from_the_core_is_found(with_source, line):
    [found] = source_gates.private_imports(with_source("store.py", line))
    assert found.startswith("ars_adapter.store: reservoir.")
