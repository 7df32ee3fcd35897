"""The DDL, as numbered steps that only go forward.

A released step never changes, and neither do the helpers that build it. A new step may add
tables, indexes and nullable columns, so that rows in older objects still load as they are.
"""


def _pointer(name: str) -> str:
    return f"{name}_ref TEXT, {name}_bytes INTEGER, {name}_sha256 TEXT"


def _body(name: str) -> str:
    return f"{name} TEXT, {_pointer(name)}"


_RECORD = f"provenance TEXT NOT NULL, {_pointer('provenance')}, {_body('extra')}"
_STAMPS = "created_at_ms INTEGER NOT NULL, updated_at_ms INTEGER NOT NULL"
_CARD = f"""id TEXT PRIMARY KEY, status TEXT, priority ANY, workstream TEXT, {_STAMPS},
    {_body("title")}, {_body("notes")}, {_RECORD}"""


def _row_bytes(columns: str, pointers: str = "") -> str:
    """A row's size: its text, and 64 bytes for its numbers and SQLite's own overhead."""
    texts = columns.split()
    texts += [f"{name}_{part}" for name in pointers.split() for part in ("ref", "sha256")]
    lengths = " + ".join(f"ifnull(length(CAST({name} AS BLOB)), 0)" for name in texts)
    return f"row_bytes INTEGER GENERATED ALWAYS AS (64 + {lengths}) VIRTUAL"


def _totalled(table: str, ended: str) -> tuple[str, ...]:
    """Keep the count and size of the rows that may leave, so that nothing has to sum a table."""

    def change(sign: str, row: str) -> str:
        return f"""UPDATE resident_totals
            SET rows = rows {sign} 1, bytes = bytes {sign} {row}.row_bytes
            WHERE table_name = '{table}' AND {row}.{ended} IS NOT NULL;"""

    add, subtract = change("+", "new"), change("-", "old")
    return (
        f"INSERT INTO resident_totals VALUES ('{table}', 0, 0)",
        f"CREATE TRIGGER {table}_inserted AFTER INSERT ON {table} BEGIN {add} END",
        f"CREATE TRIGGER {table}_updated AFTER UPDATE ON {table} BEGIN {subtract} {add} END",
        f"CREATE TRIGGER {table}_deleted AFTER DELETE ON {table} BEGIN {subtract} END",
    )


_VERSION_1 = (
    "CREATE TABLE schema_meta (name TEXT PRIMARY KEY, value ANY NOT NULL) STRICT, WITHOUT ROWID",
    f"""CREATE TABLE sessions (
        id TEXT PRIMARY KEY, role TEXT, class TEXT,
        status TEXT NOT NULL CHECK (status IN ('open', 'closed', 'lost')),
        started_at_ms INTEGER NOT NULL, heartbeat_at_ms INTEGER,
        deadline_ms INTEGER, ended_at_ms INTEGER,
        {_body("note")}, {_body("debrief")}, {_RECORD},
        {_row_bytes("id role class note debrief provenance extra", "note debrief")},
        CHECK ((status = 'open') = (ended_at_ms IS NULL)),
        CHECK (status != 'open' OR deadline_ms IS NOT NULL)
    ) STRICT""",
    "CREATE INDEX ix_sessions_open ON sessions (id) WHERE status = 'open'",
    "CREATE INDEX ix_sessions_ended ON sessions (ended_at_ms) WHERE ended_at_ms IS NOT NULL",
    f"""CREATE TABLE leases (
        id TEXT PRIMARY KEY, item_id TEXT NOT NULL, session_id TEXT,
        status TEXT NOT NULL CHECK (status IN ('active', 'released', 'expired')),
        ttl_ms INTEGER NOT NULL, claimed_at_ms INTEGER NOT NULL,
        deadline_ms INTEGER, ended_at_ms INTEGER, {_RECORD},
        {_row_bytes("id item_id session_id provenance extra")},
        CHECK ((status = 'active') = (ended_at_ms IS NULL)),
        CHECK (status != 'active' OR deadline_ms IS NOT NULL)
    ) STRICT""",
    "CREATE UNIQUE INDEX ux_leases_active_item ON leases (item_id) WHERE status = 'active'",
    "CREATE INDEX ix_leases_active_session ON leases (session_id) WHERE status = 'active'",
    "CREATE INDEX ix_leases_ended ON leases (ended_at_ms) WHERE ended_at_ms IS NOT NULL",
    f"CREATE TABLE board_items ({_CARD}) STRICT",
    f"CREATE TABLE workstreams ({_CARD}) STRICT",
    f"""CREATE TABLE log_entries (
        seq INTEGER PRIMARY KEY CHECK (seq > 0), at_ms INTEGER NOT NULL, type TEXT NOT NULL,
        data_rest TEXT, {_body("data")}, {_RECORD},
        {_row_bytes("type data_rest data provenance extra", "data")}
    ) STRICT""",
    "CREATE INDEX ix_log_entries_at ON log_entries (at_ms)",
    f"""CREATE TABLE runs (
        id TEXT PRIMARY KEY, session_id TEXT, item_id TEXT,
        status TEXT NOT NULL CHECK (status IN ('running', 'succeeded', 'failed', 'lost')),
        started_at_ms INTEGER NOT NULL, deadline_ms INTEGER, ended_at_ms INTEGER,
        result_summary TEXT, {_pointer("result")}, {_RECORD},
        {_row_bytes("id session_id item_id result_summary provenance extra", "result")},
        CHECK ((status = 'running') = (ended_at_ms IS NULL)),
        CHECK (status != 'running' OR deadline_ms IS NOT NULL)
    ) STRICT""",
    "CREATE INDEX ix_runs_running ON runs (id) WHERE status = 'running'",
    "CREATE INDEX ix_runs_ended ON runs (ended_at_ms) WHERE ended_at_ms IS NOT NULL",
    f"""CREATE TABLE seeds (
        run_id TEXT PRIMARY KEY, created_at_ms INTEGER NOT NULL,
        prompt_preview TEXT, {_pointer("prompt")}, {_RECORD}
    ) STRICT""",
    f"""CREATE TABLE members (
        id TEXT PRIMARY KEY, name TEXT, role TEXT, {_STAMPS}, {_body("data")}, {_RECORD}
    ) STRICT""",
    f"""CREATE TABLE driver_flights (
        id TEXT PRIMARY KEY, status TEXT, {_STAMPS}, {_body("data")}, {_RECORD}
    ) STRICT""",
    f"""CREATE TABLE driver_kv (
        key TEXT PRIMARY KEY, {_STAMPS}, {_body("value")}, {_RECORD}
    ) STRICT""",
    """CREATE TABLE blob_refs (
        id TEXT PRIMARY KEY, owner_table TEXT NOT NULL, owner_id ANY NOT NULL,
        ref TEXT NOT NULL, bytes INTEGER NOT NULL, sha256 TEXT NOT NULL, digest TEXT NOT NULL
    ) STRICT""",
    "CREATE INDEX ix_blob_refs_owner ON blob_refs (owner_table, owner_id)",
    """CREATE TABLE archived_log_segments (
        ref TEXT PRIMARY KEY, table_name TEXT NOT NULL,
        from_seq INTEGER NOT NULL, to_seq INTEGER NOT NULL,
        first_key ANY NOT NULL, last_key ANY NOT NULL, row_count INTEGER NOT NULL,
        bytes INTEGER NOT NULL, sha256 TEXT NOT NULL, version INTEGER NOT NULL,
        archived_at_ms INTEGER NOT NULL
    ) STRICT""",
    "CREATE INDEX ix_segments_last_key ON archived_log_segments (table_name, last_key)",
    f"""CREATE TABLE idempotency_keys (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, request_sha256 TEXT NOT NULL,
        at_ms INTEGER NOT NULL, {_body("reply")}, {_row_bytes("key request_sha256 reply")}
    ) STRICT""",
    """CREATE TABLE lease_clock (
        id INTEGER PRIMARY KEY CHECK (id = 1),
        paused_ms INTEGER NOT NULL, resumed_at_ms INTEGER NOT NULL
    ) STRICT""",
    """CREATE TABLE mirror_snapshots (
        id TEXT PRIMARY KEY, kind TEXT NOT NULL, epoch INTEGER NOT NULL, seq_high INTEGER NOT NULL,
        manifest_sha256 TEXT NOT NULL, taken_at_ms INTEGER NOT NULL
    ) STRICT""",
    """CREATE TABLE staged_bodies (
        sha256 TEXT PRIMARY KEY, first_seq INTEGER NOT NULL UNIQUE, chunks INTEGER NOT NULL
    ) STRICT, WITHOUT ROWID""",
    """CREATE TABLE resident_totals (
        table_name TEXT PRIMARY KEY, rows INTEGER NOT NULL, bytes INTEGER NOT NULL
    ) STRICT, WITHOUT ROWID""",
    *_totalled("sessions", "ended_at_ms"),
    *_totalled("leases", "ended_at_ms"),
    *_totalled("runs", "ended_at_ms"),
    *_totalled("log_entries", "at_ms"),
    *_totalled("idempotency_keys", "at_ms"),
)


def folded(text: str) -> str:
    """SQL that spells "In progress" and "in-progress" as "in_progress", and NULL as ""."""
    return f"replace(replace(lower(trim(ifnull({text}, ''))), ' ', '_'), '-', '_')"


# SQLite uses an index on an expression only for a query that has the very same expression.
ITEM_STATUS = folded("status")
ITEM_RANK = """CASE
    WHEN typeof(priority) = 'integer' THEN priority
    WHEN priority GLOB '[0-9]*' THEN CAST(priority AS INTEGER)
    WHEN priority GLOB '[Pp][0-9]*' THEN CAST(substr(priority, 2) AS INTEGER)
    WHEN lower(priority) IN ('critical', 'urgent', 'highest') THEN 0
    WHEN lower(priority) = 'high' THEN 1
    WHEN lower(priority) IN ('medium', 'normal') THEN 2
    WHEN lower(priority) = 'low' THEN 3
    WHEN lower(priority) = 'lowest' THEN 4
    ELSE 9223372036854775807 END"""
_BEST_FIRST = f"{ITEM_STATUS}, {ITEM_RANK}, created_at_ms, id"

# These serve only speed, so they belong to no version: a file on a full disk does without them.
INDEXES = {
    "ix_board_items_next": f"board_items ({_BEST_FIRST})",
    "ix_board_items_next_in_workstream": f"board_items (workstream, {_BEST_FIRST})",
}

STEPS: list[tuple[str, ...]] = [_VERSION_1]


def schema_version() -> int:
    return len(STEPS)
