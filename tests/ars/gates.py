"""The gates: checks that fail the build when the store drifts from a policy.

These watch what the store does, so a change of names cannot slip by. `source_gates` reads its code.
"""

import asyncio
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import apsw

from ars_adapter import ResidentWindow, restore
from ars_adapter.model.enforcers import MAX_ROW_BYTES, P4
from ars_adapter.model.errors import PolicyViolation
from ars_adapter.nouns import registry
from tests.ars.harness import (
    BY,
    DAY,
    check_in,
    connected,
    every,
    fill_log,
    finished_run,
    multiply,
    query,
    whole_log,
)
from tests.ars.policies import (
    BOARD,
    CONFORMANCE,
    DROP,
    MONOLITH,
    OFF_PATH,
    POINTERS,
    RESTORE,
    require,
)
from tests.ars.serving import serving

LAST_PASS = "ars_last_alarm_success_timestamp_seconds"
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


def no_monolith_store(open_store, copies=200):
    """klappy://canon/constraints/ars-bounded-storage#P1: a write costs the rows it changes.

    So does a pass of the alarm, in what it leaves in the database.
    """

    def cost_of_a_pass(**options):
        rows, bodies = rows_of(ars), _body_bytes(ars)
        ars.alarm(**options)
        # A state too large for its row would be offloaded, and leave only a pointer there.
        offloaded = sum(size for _, size in _body_bytes(ars) - bodies)
        return {"rows written": offloaded + sum(len(repr(row)) for row in rows_of(ars) - rows)}

    def costs(tag):
        found = {}

        def call(name, arguments):
            if not registry.TOOLS[name].writes:
                return ars.call(name, arguments)
            rows, staged, start = rows_of(ars), ars.status().outbox.pending_bytes, steps[0]
            reply = ars.call(name, arguments)
            work = steps[0] - start
            changed = [len(repr(row)) for row in rows_of(ars) - rows]
            require(max(changed) <= MAX_ROW_BYTES, MONOLITH, f"{name} wrote a row over the cap")
            staged = ars.status().outbox.pending_bytes - staged
            found[name] = {"work": work, "rows written": sum(changed), "events": staged}
            return reply

        use_every_tool(call, tag)
        found["the alarm"] = cost_of_a_pass()
        found["the alarm with a snapshot"] = cost_of_a_pass(full=True)
        return found

    with counting_steps() as steps:
        ars = open_store()
        check_in(ars)
        ars.alarm()  # The first pass also founds the account, so it is no measure for the others.
        small = costs("small")
        for table in tables_of(ars):
            if table in (*NOUNS, "blob_refs"):
                multiply(ars, table, copies)
        large = costs("large")
    for name, cost in large.items():
        for kind, amount in cost.items():
            require(
                amount <= 1.3 * small[name][kind], MONOLITH, f"{name}: {kind} grew with the data"
            )


def _body_bytes(ars):
    return set(query(ars, "SELECT ref, bytes FROM blob_refs"))


def always_r2_fields(ars, bucket):
    """klappy://canon/constraints/ars-bounded-storage#P2: however small, these are pointers."""
    past_the_preview = "." * 300
    finished_run(ars, past_the_preview + "PROMPT-END", past_the_preview + "RESULT-END")
    ars.alarm()
    for table, row in rows_of(ars):
        require("-END" not in repr(row), POINTERS, f"{table} holds a prompt or a result inline")
    indexed = query(ars, "SELECT owner_table, ref FROM blob_refs")
    for table, field, end in (
        ("runs", "result", b"RESULT-END"),
        ("seeds", "prompt", b"PROMPT-END"),
        ("log_entries", "data", b"PROMPT-END"),
    ):
        [(ref,), *_] = query(ars, f"SELECT {field}_ref FROM {table} ORDER BY rowid")
        require(ref and end in bucket.get(ref), POINTERS, f"{table}.{field} is not in the objects")
        require((table, ref) in indexed, POINTERS, f"{table}.{field} has no row in blob_refs")


def no_silent_drop(open_store):
    """klappy://canon/constraints/ars-bounded-storage#P3: what leaves the database is archived."""
    ars = open_store(retention=ResidentWindow(max_rows=10))
    run_ids = [finished_run(ars) for _ in range(34)]
    fill_log(ars, 2000)
    for _ in ("resident", "rotated"):
        seqs = [entry["seq"] for entry in ars.log.read(limit=68)["entries"] + whole_log(ars, 68)]
        require(seqs == list(range(1, 2069)), DROP, "log entries were dropped")
        listed = [run["run_id"] for run in every(ars.runs.list)]
        require(listed == run_ids, DROP, "runs were dropped")
        ars.alarm()
    [(archived,)] = query(ars, "SELECT sum(row_count) FROM archived_log_segments")
    require(archived == 2068 + 34 - 2 * 8, DROP, "the rows archived are not the rows rotated")


def no_cap_inside_the_window(ars, copies=99_900):
    """klappy://canon/constraints/ars-bounded-storage#P3: below its bounds, a table loses no row.

    The tables are filled almost to the real bound, so that a cap of any size is passed.
    """
    window = ResidentWindow()
    bounds = (window.max_age_seconds, window.max_bytes, window.max_rows)
    require(bounds == (30 * DAY, 50_000_000, 100_000), DROP, "the bounds are not the policy's")
    ars.log.append(type="t", data=1, provenance=BY)
    finished_run(ars)
    ars.alarm()
    tables = ("log_entries", "runs")
    # A copy without its result is small enough that the bound on rows comes first.
    query(ars, "UPDATE runs SET result_ref = NULL, result_bytes = NULL, result_sha256 = NULL")
    for table in tables:
        multiply(ars, table, copies)
    before = {table: query(ars, f"SELECT max(rowid), count(*) FROM {table}")[0] for table in tables}
    use_every_tool(ars.call, "crowded")
    ars.alarm()
    for table, (last, rows) in before.items():
        [(left,)] = query(ars, f"SELECT count(*) FROM {table} WHERE rowid <= ?", last)
        require(left == rows, DROP, f"{rows - left} rows of {table} were dropped")


def mirror_alarm_only(ars, bucket):
    """klappy://canon/constraints/ars-bounded-storage#P4: no write waits for the objects."""

    def call(name, arguments):
        bucket.calls.clear()
        try:
            reply = ars.call(name, arguments)
        except PolicyViolation as error:
            require(error.policy != P4, OFF_PATH, f"{name} was stopped: {error.detail}")
            raise
        forbidden = bucket.calls if registry.TOOLS[name].writes else bucket.written()
        require(not forbidden, OFF_PATH, f"{name} called the object store")
        return reply

    use_every_tool(call, "first")
    ars.alarm()
    use_every_tool(call, "second")


async def mirror_alarm_only_in_the_server(data, bucket):
    """klappy://canon/constraints/ars-bounded-storage#P4: between alarms, no request uploads."""
    loop = asyncio.get_running_loop()

    def call(name, arguments):
        reply = asyncio.run_coroutine_threadsafe(client.ok(name, **arguments), loop).result()
        require(not bucket.written(), OFF_PATH, f"the handler of {name} wrote objects")
        return reply

    async with serving(data, bucket, alarm_interval_seconds=DAY) as client:
        await client.note()
        async with asyncio.timeout(30):  # A new account's first pass starts at once.
            while not await client.metric(LAST_PASS, account="acme"):
                await asyncio.sleep(0.01)
        bucket.calls.clear()
        await asyncio.to_thread(use_every_tool, call, "served")


def restore_from_r2(open_store, bucket, target):
    """klappy://canon/constraints/ars-bounded-storage#P5: the objects alone give every row back."""
    ars = open_store(retention=ResidentWindow(max_rows=10))
    for tag in ("in-the-snapshot", "in-the-tail"):
        use_every_tool(ars.call, tag)
        check_in(ars, tag)
        ars.alarm()
    restore(target, account="acme", objects=bucket)
    differing = {table for table, _ in rows_of(ars) ^ rows_of(target)} - set(LOCAL)
    require(not differing, RESTORE, f"a restore differs in {sorted(differing)}")


def no_board_md_authority(ars, bucket, folder):
    """klappy://canon/constraints/ars-bounded-storage#P6: Markdown goes out, and never in."""
    for name, tool in registry.TOOLS.items():
        rival = {"import", "parity"} & {*name.split("_"), tool.verb}
        require(
            not rival and "markdown" not in tool.schema["properties"], BOARD, f"{name} is a tool"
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
    require(state() == before, BOARD, "board_export wrote something")
    require(before[-1] == {rival: b"| from-the-file | Rival |\n"}, BOARD, "Markdown was written")
    require(
        "native" in markdown and "Rival" not in markdown, BOARD, "the export is not of the rows"
    )


def noun_conformance(ars):
    """klappy://canon/constraints/ars-bounded-storage#P1: tables are nouns, and tools verbs."""
    tables = set(tables_of(ars))
    unexplained = tables ^ {*NOUNS, *INDEXES}
    require(not unexplained, CONFORMANCE, f"{sorted(unexplained)} is neither a noun nor an index")
    for table in tables:
        [(strict,)] = query(ars, "SELECT strict FROM pragma_table_list(?)", table)
        require(strict, CONFORMANCE, f"{table} is not STRICT")
    for table in NOUNS:
        sql = """SELECT "notnull" FROM pragma_table_info(?) WHERE name = 'provenance'"""
        require(
            query(ars, sql, table) == [(1,)], CONFORMANCE, f"{table} does not require provenance"
        )
    verbs = dict(NOUNS.values())
    for name, tool in registry.TOOLS.items():
        require(tool.verb in verbs.get(tool.noun, ()), CONFORMANCE, f"{name} has no verb of a noun")
