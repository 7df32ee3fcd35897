"""The file's format, as numbered, forward-only steps. A released step is never edited.

An event's row is written once and never updated. It gets a row of state when a consumer first
touches it; until then it is fresh: pending, with no attempts. So an append writes one table and no
index. Times named `since` and `due_at` are the reservoir's own (see `clock`).

The tables of events, states and keys are those of the stream `default`. Each other stream has the
same three, with its number after their names. So a step that changes them must change all of those.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from reservoir.model.errors import ReservoirError
from reservoir.model.usage import Usage
from reservoir.storage.sqlite.database import Database

APPLICATION_ID = int.from_bytes(b"RSVR")

_VERSION_1 = """
CREATE TABLE reservoir_events (
    seq          INTEGER PRIMARY KEY,
    commit_id    INTEGER NOT NULL,  -- random, and shared by the events of one commit
    accepted_at  REAL NOT NULL,     -- Unix time, for people
    since        REAL NOT NULL,
    size         INTEGER NOT NULL,
    key          TEXT,
    content_type TEXT NOT NULL,
    headers      TEXT,              -- a JSON object
    body         BLOB NOT NULL
) STRICT;

CREATE TABLE reservoir_states (
    seq      INTEGER PRIMARY KEY,
    state    INTEGER NOT NULL,  -- 0 pending, 1 replaying, 2 delivered, 3 dead letter
    size     INTEGER NOT NULL,
    since    REAL NOT NULL,     -- when it was accepted, redriven, delivered or dead-lettered
    due_at   REAL,              -- when its lease or delay ends; 0 once it has
    attempts INTEGER NOT NULL,
    lapses   INTEGER NOT NULL,
    token    INTEGER,           -- of the last claim
    held     INTEGER NOT NULL,  -- whether that claim has yet to settle it
    error    TEXT,
    CHECK (state BETWEEN 0 AND 3),
    CHECK ((due_at IS NOT NULL) = (state < 2)),
    CHECK (NOT held OR (state < 2 AND token IS NOT NULL)),
    CHECK (held OR state != 1)
) STRICT;
CREATE INDEX reservoir_by_due ON reservoir_states (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX reservoir_by_state ON reservoir_states (state);
CREATE INDEX reservoir_by_age ON reservoir_states (state, since);

CREATE TABLE reservoir_keys (
    first_seq INTEGER PRIMARY KEY,
    last_seq  INTEGER NOT NULL,
    name      BLOB NOT NULL UNIQUE,  -- a hash of the key
    digest    BLOB NOT NULL,         -- a hash of the bodies
    size      INTEGER NOT NULL,      -- of the first event
    since     REAL NOT NULL
) STRICT;

CREATE TABLE reservoir_ledger (
    id                INTEGER PRIMARY KEY CHECK (id = 1),
    settings          TEXT NOT NULL,     -- JSON: limits, retention and owner
    next_seq          INTEGER NOT NULL,
    fresh_seq         INTEGER NOT NULL,  -- no event below this is fresh
    pending_rows      INTEGER NOT NULL,  -- replaying included
    pending_bytes     INTEGER NOT NULL,
    replaying_rows    INTEGER NOT NULL,
    replaying_bytes   INTEGER NOT NULL,
    delivered_rows    INTEGER NOT NULL,
    delivered_bytes   INTEGER NOT NULL,
    dead_letter_rows  INTEGER NOT NULL,
    dead_letter_bytes INTEGER NOT NULL,
    key_rows          INTEGER NOT NULL,
    keys_cut_at       REAL,              -- `since` of the last key that the cap removed
    quota_latch       TEXT,
    disk_latch        INTEGER NOT NULL,
    headroom_spent    INTEGER NOT NULL,
    repairs           INTEGER NOT NULL,
    time              REAL NOT NULL,     -- the last commit, by three clocks
    wall_time         REAL NOT NULL,
    monotonic_time    REAL NOT NULL
) STRICT;

CREATE TABLE reservoir_spare (pages BLOB NOT NULL) STRICT;
"""

# It only adds, and reads no event, so it is instant and fits on a full disk.
_VERSION_2 = """
-- See `model/checksums.py`. The events of format 1 have none.
ALTER TABLE reservoir_events ADD COLUMN checksum INTEGER;
-- How the body is stored: NULL as it came, 1 as a zstd frame.
ALTER TABLE reservoir_events ADD COLUMN compression INTEGER;
-- NULL, or a JSON object: the method, path, query and encoding of the request that brought it, and
-- the sender whose proof it passed. If it was imported, an array of its id and then that.
ALTER TABLE reservoir_events ADD COLUMN origin TEXT;

-- An event from this seq on that has no checksum is damaged.
ALTER TABLE reservoir_ledger ADD COLUMN checksums_from_seq INTEGER NOT NULL DEFAULT 0;
UPDATE reservoir_ledger SET checksums_from_seq = next_seq;
-- How many events recounts have found missing.
ALTER TABLE reservoir_ledger ADD COLUMN lost_events INTEGER NOT NULL DEFAULT 0;
-- Commits are numbered, so that a connection can tell what has changed since it last looked.
ALTER TABLE reservoir_ledger ADD COLUMN commits INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reservoir_ledger ADD COLUMN settings_changed_in INTEGER NOT NULL DEFAULT 0;
-- For the stream `default`, whose other figures are in this row too.
ALTER TABLE reservoir_ledger ADD COLUMN own_settings TEXT NOT NULL DEFAULT '{}';
ALTER TABLE reservoir_ledger ADD COLUMN total_accepted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reservoir_ledger ADD COLUMN total_acknowledged INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reservoir_ledger ADD COLUMN dead_in_a_row INTEGER NOT NULL DEFAULT 0;
ALTER TABLE reservoir_ledger ADD COLUMN removed_until REAL NOT NULL DEFAULT 0;
UPDATE reservoir_ledger SET removed_until = wall_time
WHERE next_seq - 1 > pending_rows + delivered_rows + dead_letter_rows;

CREATE TABLE reservoir_streams (
    number             INTEGER PRIMARY KEY CHECK (number > 0),
    name               TEXT NOT NULL,
    own_settings       TEXT NOT NULL DEFAULT '{}',  -- JSON: only what it has named for itself
    changed_in         INTEGER NOT NULL DEFAULT 0,  -- the commit that last changed its figures
    fresh_seq          INTEGER NOT NULL,
    pending_rows       INTEGER NOT NULL DEFAULT 0,
    pending_bytes      INTEGER NOT NULL DEFAULT 0,
    replaying_rows     INTEGER NOT NULL DEFAULT 0,
    replaying_bytes    INTEGER NOT NULL DEFAULT 0,
    delivered_rows     INTEGER NOT NULL DEFAULT 0,
    delivered_bytes    INTEGER NOT NULL DEFAULT 0,
    dead_letter_rows   INTEGER NOT NULL DEFAULT 0,
    dead_letter_bytes  INTEGER NOT NULL DEFAULT 0,
    key_rows           INTEGER NOT NULL DEFAULT 0,
    keys_cut_at        REAL,
    quota_latch        TEXT,
    total_accepted     INTEGER NOT NULL DEFAULT 0,  -- since it was made, or the file migrated
    total_acknowledged INTEGER NOT NULL DEFAULT 0,
    dead_in_a_row      INTEGER NOT NULL DEFAULT 0,  -- by consumers, since the last ack
    removed_until      REAL NOT NULL DEFAULT 0      -- the last `accepted_at` that retention took
) STRICT;

-- Streams that have been dropped, and whose tables are still being emptied.
CREATE TABLE reservoir_dropped (number INTEGER PRIMARY KEY) STRICT;
"""

MIGRATIONS = [_VERSION_1, _VERSION_2]

STREAM_TABLES = ("reservoir_events", "reservoir_states", "reservoir_keys")
_PER_STREAM = re.compile(r"\breservoir_(?:events|states|keys|by_[a-z]+)\b")


def on(stream: Usage, sql: str) -> str:
    """A statement that is written for the tables of `default`, as it runs on this stream's."""
    return numbered(stream.number, sql) if stream.number else sql


@lru_cache(maxsize=4096)
def numbered(number: int, sql: str) -> str:
    return _PER_STREAM.sub(rf"\g<0>_{number}", sql) if number else sql


def create_stream(db: Database, number: int) -> None:
    """Its tables are modelled on those of `default` as they stand, so the two never differ."""
    definitions = db.execute(
        f"""SELECT sql FROM sqlite_schema WHERE tbl_name IN {STREAM_TABLES} AND sql IS NOT NULL
        ORDER BY type = 'index', name"""
    ).fetchall()
    for (sql,) in definitions:
        # Every new connection parses the whole schema, so leave out the comments.
        db.execute(
            numbered(number, " ".join(re.sub("--.*", "", str(sql)).split())), can_cache=False
        )


def drop_stream(db: Database, number: int) -> None:
    for table in STREAM_TABLES:
        db.execute(numbered(number, f"DROP TABLE {table}"), can_cache=False)


def version(db: Database) -> int:
    """The file's format: 0 if it is empty. A foreign or a newer file is an error."""
    application_id, found, objects = db.row(
        """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
        FROM pragma_application_id, pragma_user_version"""
    )
    if (application_id, found, objects) == (0, 0, 0):
        return 0
    if application_id != APPLICATION_ID or found < 1:
        raise ReservoirError("conflict", f"{db.filename} is another program's database")
    if found > len(MIGRATIONS):
        raise ReservoirError(
            "conflict",
            f"{db.filename} has format {found}, and this release reads up to {len(MIGRATIONS)}; "
            "upgrade ingress-reservoir",
        )
    return int(found)


def migrate(db: Database, fill_new: Callable[[], None]) -> bool:
    """Run every missing step in one commit, so that a failure leaves the file as it was.

    Returns whether any was missing.
    """
    with db.transaction():
        found = version(db)  # again: another process may have been first
        for step in MIGRATIONS[found:]:
            db.execute(step).fetchall()
        if found == 0:
            db.pragma("application_id", APPLICATION_ID)
            fill_new()
        db.pragma("user_version", len(MIGRATIONS))
    return found < len(MIGRATIONS)
