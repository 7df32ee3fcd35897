"""The gates: checks that fail the build when the store drifts from a policy.

They watch what the store does and what its modules import, so a change of names cannot slip by.
"""

import ast
import importlib
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import apsw

from ars_adapter import ResidentWindow, restore
from ars_adapter.model.enforcers import MAX_ROW_BYTES
from ars_adapter.nouns import registry
from tests.ars.harness import (
    BY,
    check_in,
    connected,
    every,
    fill_log,
    finished_run,
    query,
    whole_log,
)

POLICY = "klappy://canon/constraints/ars-bounded-storage"

RECORD_VERBS = {"upsert", "get", "list", "remove"}
NOUNS = {
    "sessions": ("session", {"checkin", "heartbeat", "checkout", "list"}),
    "leases": ("lease", {"claim", "renew", "release", "list"}),
    "board_items": ("board_item", {*RECORD_VERBS, "claim", "export"}),
    "workstreams": ("workstream", {"upsert", "list"}),
    "log_entries": ("log_entry", {"append", "read"}),
    "runs": ("run", {"run", "complete", "get", "list"}),
    "seeds": ("seed", {"get"}),
    "members": ("member", RECORD_VERBS),
    "driver_flights": ("driver_flight", RECORD_VERBS),
    "driver_kv": ("driver_kv", RECORD_VERBS),
}
# Every other table, with the reason why it may stay in the database.
INDEXES = {
    "blob_refs": "its rows leave with their owners",
    "archived_log_segments": "one row for each segment",
    "mirror_snapshots": "its rows leave with collection",
    "schema_meta": "a fixed set of names",
    "idempotency_keys": "bounded in rows and bytes",
    "lease_clock": "one row",
    "staged_bodies": "bounded by the outbox's quota",
    "resident_totals": "one row for each bounded table",
}
# These describe one database file rather than the account, so a restore builds them anew.
LOCAL = ("schema_meta", "mirror_snapshots", "staged_bodies", "resident_totals")


class GateFailed(AssertionError):
    pass


def require(condition, anchor, problem):
    if not condition:
        raise GateFailed(f"{problem} ({POLICY}#{anchor})")


def tables_of(database):
    names = [
        name for (name,) in query(database, "SELECT name FROM sqlite_schema WHERE type='table'")
    ]
    return [name for name in names if not name.startswith(("reservoir_", "sqlite_"))]


def rows_of(database):
    """Every row of every table that is not the core's, whether the adapter declares it or not."""
    # Without the hook of `counting_steps`, which would call Python for each value read.
    with patch.object(apsw, "connection_hooks", []), connected(database) as db:
        return {
            (table, row)
            for table in tables_of(database)
            for row in db.execute(f"SELECT * FROM {table}")
        }


def use_every_tool(call, tag):
    """`call` is given each tool's name and arguments, and returns its reply."""
    used = set()

    def use(name, **arguments):
        used.add(name)
        return call(
            name, {**arguments, **({"provenance": BY} if registry.TOOLS[name].writes else {})}
        )

    session = use("ars_session_checkin", role="r", item_id=f"{tag}-1", **{"class": "seat"})
    mine = {"session_id": session["session_id"]}
    use("ars_session_heartbeat", **mine)
    lease_id = use("ars_lease_claim", **mine, item_id=f"{tag}-2")["lease_id"]
    use("ars_lease_renew", lease_id=lease_id)
    use("ars_lease_release", lease_id=lease_id)
    run_id = use("ars_task_run", **mine, prompt=tag, idempotency_key=tag)["run_id"]
    use("ars_task_complete", run_id=run_id, status="succeeded", result=tag)
    use("ars_task_result", run_id=run_id)
    use("ars_seed_get", run_id=run_id)
    use("board_upsert", id=f"{tag}-next", title="T", workstream=tag)
    use("board_claim_next", **mine, workstream=tag)
    use("board_remove", id=f"{tag}-next")
    use("ars_session_checkout", **mine)
    use("workstream_upsert", id=tag, title="T")
    use("board_upsert", id=tag, title="T")
    use("board_get", id=tag)
    use("ars_log_append", type="t", data=1)
    for noun, key, more in (
        ("member", "id", {}),
        ("driver_flight", "id", {}),
        ("driver_kv", "key", {"value": 1}),
    ):
        use(f"{noun}_upsert", **{key: f"{tag}-kept"}, **more)
        use(f"{noun}_upsert", **{key: tag}, **more)
        use(f"{noun}_get", **{key: tag})
        use(f"{noun}_remove", **{key: tag})
    for name, tool in registry.TOOLS.items():
        if not tool.schema.get("required"):
            use(name)
    assert used == set(registry.TOOLS), "a new tool has to be added here, for the gates to see it"


@contextmanager
def counting_steps():
    """Count what SQLite does for this thread, on connections that are opened inside."""
    steps, thread = [0], threading.get_ident()

    def step():
        steps[0] += threading.get_ident() == thread
        return False

    with patch.object(apsw, "connection_hooks", [lambda db: db.set_progress_handler(step, 1)]):
        yield steps


def no_monolith_store(open_store):
    """klappy://canon/constraints/ars-bounded-storage#P1: a write costs the rows it changes."""

    def costs(tag):
        found = {}

        def call(name, arguments):
            if not registry.TOOLS[name].writes:
                return ars.call(name, arguments)
            rows, staged, start = rows_of(ars), ars.status().outbox.pending_bytes, steps[0]
            reply = ars.call(name, arguments)
            work = steps[0] - start
            changed = [len(repr(row)) for row in rows_of(ars) - rows]
            require(max(changed) <= MAX_ROW_BYTES, "P1", f"{name} wrote a row over the cap")
            staged = ars.status().outbox.pending_bytes - staged
            found[name] = {"work": work, "rows written": sum(changed), "events": staged}
            return reply

        use_every_tool(call, tag)
        return found

    with counting_steps() as steps:
        ars = open_store()
        small = costs("small")
        for table in tables_of(ars):
            if table in (*NOUNS, "blob_refs"):
                _multiply(ars, table)
        large = costs("large")
    for name, cost in large.items():
        for kind, amount in cost.items():
            require(amount <= 1.3 * small[name][kind], "P1", f"{name}: {kind} grew with the data")


def _multiply(ars, table):
    """Add 200 copies of one of the table's rows."""
    key, *rest = (name for (name,) in query(ars, "SELECT name FROM pragma_table_info(?)", table))
    new_key = f"{key} + 1000 + n" if table == "log_entries" else f"{key} || n"
    query(
        ars,
        f"""WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies LIMIT 200)
        INSERT INTO {table} ({key}, {", ".join(rest)})
        SELECT {new_key}, {", ".join(rest)} FROM (SELECT * FROM {table} LIMIT 1), copies""",
    )


def always_r2_fields(ars, bucket):
    """klappy://canon/constraints/ars-bounded-storage#P2: however small, these are pointers."""
    past_the_preview = "." * 300
    finished_run(ars, past_the_preview + "PROMPT-END", past_the_preview + "RESULT-END")
    ars.alarm()
    for table, row in rows_of(ars):
        require("-END" not in repr(row), "P2", f"{table} holds a prompt or a result inline")
    indexed = query(ars, "SELECT owner_table, ref FROM blob_refs")
    for table, field, end in (
        ("runs", "result", b"RESULT-END"),
        ("seeds", "prompt", b"PROMPT-END"),
        ("log_entries", "data", b"PROMPT-END"),
    ):
        [(ref,), *_] = query(ars, f"SELECT {field}_ref FROM {table} ORDER BY rowid")
        require(ref and end in bucket.get(ref), "P2", f"{table}.{field} is not in the objects")
        require((table, ref) in indexed, "P2", f"{table}.{field} has no row in blob_refs")


def no_silent_drop(open_store):
    """klappy://canon/constraints/ars-bounded-storage#P3: what leaves the database is archived."""
    ars = open_store(retention=ResidentWindow(max_rows=10))
    run_ids = [finished_run(ars) for _ in range(34)]
    fill_log(ars, 2000)
    for _ in ("resident", "rotated"):
        seqs = [entry["seq"] for entry in ars.log.read(limit=68)["entries"] + whole_log(ars, 68)]
        require(seqs == list(range(1, 2069)), "P3", "log entries were dropped")
        listed = [run["run_id"] for run in every(ars.runs.list)]
        require(listed == run_ids, "P3", "runs were dropped")
        ars.alarm()
    [(archived,)] = query(ars, "SELECT sum(row_count) FROM archived_log_segments")
    require(archived == 2068 + 34 - 2 * 8, "P3", "the rows archived are not the rows rotated")


def imports_of(package):
    """For each module in the folder, the pairs of a module and a name that it imports."""
    found = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        pairs = found[".".join(parts).removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                pairs |= {(alias.name, None) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = parts[: -node.level] if node.level else ()
                module = ".".join(filter(None, (*base, node.module)))
                pairs |= {(module, alias.name) for alias in node.names}
    return found


def mirror_alarm_only_in_the_imports(package):
    """klappy://canon/constraints/ars-bounded-storage#P4: no tool can reach the code that uploads.

    An object store takes writes only inside `alarm_path`, so who imports that is who may write.
    """
    imports = imports_of(package)
    for module, pairs in imports.items():
        if ("ars_adapter.model.enforcers", "alarm_path") in pairs:
            require(module.startswith("ars_adapter.alarm"), "P4", f"{module} may write objects")
    waiting, reached = ["ars_adapter.nouns.registry"], set()
    while waiting:
        reached.add(module := waiting.pop())
        for source, name in imports[module]:
            target = f"{source}.{name}" if f"{source}.{name}" in imports else source
            require(not target.startswith("ars_adapter.alarm"), "P4", f"{module} imports the alarm")
            if target in imports and target not in reached:
                waiting.append(target)


def mirror_alarm_only(ars, bucket):
    """klappy://canon/constraints/ars-bounded-storage#P4: no write waits for the objects."""

    def call(name, arguments):
        bucket.calls.clear()
        reply = ars.call(name, arguments)
        forbidden = bucket.calls if registry.TOOLS[name].writes else bucket.written()
        require(not forbidden, "P4", f"{name} called the object store")
        return reply

    use_every_tool(call, "first")
    ars.alarm()
    use_every_tool(call, "second")


def restore_from_r2(open_store, bucket, target):
    """klappy://canon/constraints/ars-bounded-storage#P5: the objects alone give every row back."""
    ars = open_store(retention=ResidentWindow(max_rows=10))
    for tag in ("in-the-snapshot", "in-the-tail"):
        use_every_tool(ars.call, tag)
        check_in(ars, tag)
        ars.alarm()
    restore(target, account="acme", objects=bucket)
    differing = {table for table, _ in rows_of(ars) ^ rows_of(target)} - set(LOCAL)
    require(not differing, "P5", f"a restore differs in {sorted(differing)}")


def no_board_md_authority(ars, bucket, folder):
    """klappy://canon/constraints/ars-bounded-storage#P6: Markdown goes out, and never in."""
    for name, tool in registry.TOOLS.items():
        rival = {"import", "parity"} & {*name.split("_"), tool.verb}
        require(
            not rival and "markdown" not in tool.schema["properties"], "P6", f"{name} is a tool"
        )
    rival = Path(folder, "board.md")
    rival.write_text("| from-the-file | Rival |\n")
    use_every_tool(ars.call, "native")
    ars.alarm()

    def state():
        files = {path: path.read_bytes() for path in folder.rglob("*.md")}
        return rows_of(ars), ars.status().mirror_lag_events, bucket.written(), files

    before = state()
    markdown = ars.board.export()["markdown"]
    require(state() == before, "P6", "board_export wrote something")
    require(before[-1] == {rival: b"| from-the-file | Rival |\n"}, "P6", "Markdown was written")
    require("native" in markdown and "Rival" not in markdown, "P6", "the export is not of the rows")


def noun_conformance(ars):
    """klappy://canon/constraints/ars-bounded-storage#P1: tables are nouns, and tools verbs."""
    tables = set(tables_of(ars))
    unexplained = tables ^ {*NOUNS, *INDEXES}
    require(not unexplained, "P1", f"{sorted(unexplained)} is neither a noun nor an index")
    for table in tables:
        [(strict,)] = query(ars, "SELECT strict FROM pragma_table_list(?)", table)
        require(strict, "P1", f"{table} is not STRICT")
    for table in NOUNS:
        sql = """SELECT "notnull" FROM pragma_table_info(?) WHERE name = 'provenance'"""
        require(query(ars, sql, table) == [(1,)], "P1", f"{table} does not require provenance")
    verbs = dict(NOUNS.values())
    for name, tool in registry.TOOLS.items():
        require(tool.verb in verbs.get(tool.noun, ()), "P1", f"{name} has no verb of a noun")


def private_imports(package):
    """What the adapter takes from the core beyond its public names and the shared plumbing."""
    public = {
        name: set(importlib.import_module(name).__all__)
        for name in ("reservoir", "reservoir.http", "reservoir.metrics")
    }
    shared = ("cli.kit", "files", "http.listening", "model.json_text")
    plumbing = tuple(f"reservoir.{name}" for name in shared)
    return sorted(
        f"{module}: {source}.{name}"
        for module, pairs in imports_of(package).items()
        for source, name in pairs
        if source.split(".")[0] == "reservoir"
        and name not in public.get(source, ())
        and not f"{source}.{name}".startswith(plumbing)
    )
