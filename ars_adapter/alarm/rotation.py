"""Archiving old rows: upload them as a segment, read it back, then index and delete in one commit.

klappy://canon/constraints/ars-bounded-storage#P3
"""

import json
import math
from functools import partial
from typing import NamedTuple

from ars_adapter.alarm.expiry import PROVENANCE
from ars_adapter.alarm.uploads import create_or_match, create_or_replace
from ars_adapter.db.account import Account
from ars_adapter.db.queries import Queryable, resident_totals, scalar
from ars_adapter.model.enforcers import (
    Digest,
    Excess,
    ResidentUsage,
    enforce_retention_bound,
    excess,
)
from ars_adapter.model.errors import ObjectDamaged
from ars_adapter.model.progress import Progress
from ars_adapter.model.settings import ResidentWindow
from ars_adapter.model.tables import (
    BLOB_REFS,
    IDEMPOTENCY_KEYS,
    LOG_ENTRIES,
    ROTATING,
    RUNS,
    SEEDS,
    SEGMENTS,
    Table,
)
from ars_adapter.objects import formats
from reservoir import Reader

# Readers hold a whole segment in memory. Other rows can be long: a run's includes its seed.
_SEGMENT_LOG_ROWS = 30_000
_SEGMENT_OTHER_ROWS = 10_000
_SEGMENT_BYTES = 16_000_000
# One commit lists the ids of all the removed rows, and a full outbox takes only small commits.
_SEGMENT_KEY_BYTES = 500_000

_CHOSEN = "IN (SELECT value FROM json_each(?1))"


class _Choice(NamedTuple):
    keys_json: str
    rows: int
    bytes: int


def rotate(account: Account, progress: Progress) -> int:
    return sum(
        enforce_retention_bound(
            table,
            account.window,
            partial(_measure, account, table),
            partial(_shed, account, table, progress),
        )
        for table in ROTATING
    )


def forget_old_keys(account: Account) -> bool:
    """Delete the oldest idempotency keys past their bound. They are not worth archiving."""
    window = ResidentWindow(max_rows=account.settings.max_idempotency_keys)
    with account.reservoir.read() as db:
        found = excess(
            window, ResidentUsage(*resident_totals(db, IDEMPOTENCY_KEYS), oldest_seconds=0)
        )
        if found is None:
            return False
        through = scalar(
            db,
            """SELECT max(id) FROM (SELECT id, row_number() OVER w AS n,
                sum(row_bytes) OVER w - row_bytes AS earlier_bytes
                FROM idempotency_keys WINDOW w AS (ORDER BY id))
            WHERE n <= ? OR earlier_bytes < ?""",
            found.rows,
            found.bytes,
        )
    with account.write(PROVENANCE, draining=True) as write:
        write.remove_through(IDEMPOTENCY_KEYS, through)
    return True


def _measure(account: Account, table: Table) -> ResidentUsage:
    now_ms = account.now_ms()
    with account.reservoir.read() as db:
        sql = f"SELECT min({table.ended}) FROM {table.name} WHERE {table.ended} IS NOT NULL"
        oldest_ms = scalar(db, sql)
        age_seconds = 0 if oldest_ms is None else (now_ms - oldest_ms) / 1000
        return ResidentUsage(*resident_totals(db, table), age_seconds)


def _shed(account: Account, table: Table, progress: Progress, found: Excess) -> int:
    rows, size, rotated = max(found.rows, _aged_rows(account, table, found)), found.bytes, 0
    while rows > 0 or size > 0:
        if (choice := _rotate_segment(account, table, rows, size)) is None:
            break
        rows, size, rotated = rows - choice.rows, size - choice.bytes, rotated + choice.rows
        progress(f"rotate {table.name}", rotated, None)
    return rotated


def _aged_rows(account: Account, table: Table, found: Excess) -> int:
    if found.older_than_seconds is None:
        return 0
    aged = f"{table.ended} < ?"
    if table is LOG_ENTRIES:
        # The log rotates in the order of seq, even where a clock that was set back disagrees.
        aged = f"seq <= (SELECT max(seq) FROM log_entries WHERE {aged})"
    cutoff_ms = account.now_ms() - found.older_than_seconds * 1000
    with account.reservoir.read() as db:
        return int(scalar(db, f"SELECT count(*) FROM {table.name} WHERE {aged}", cutoff_ms))


def _rotate_segment(account: Account, table: Table, rows: int, size: int) -> _Choice | None:
    with account.reservoir.read() as db:
        choice = _choose(db, table, rows, size)
        if not choice.rows:
            return None
        lines = scalar(db, _lines_sql(table), choice.keys_json) + b"\n"
        lost = _count_lost(db, table, choice)
        archived = "SELECT max(to_seq) FROM archived_log_segments WHERE table_name = ?"
        before = scalar(db, archived, table.name) or 0
    keys = json.loads(choice.keys_json)
    first, last = (keys[0], keys[-1]) if table is LOG_ENTRIES else (before + 1, before + len(keys))
    pointer = _upload(account, table, first, last, lines, len(keys))
    with account.write(PROVENANCE, draining=True) as write:
        # A lost run or session may have got a late result or debrief, which the segment lacks.
        # No other ended row can change.
        if _count_lost(write.tx, table, choice) != lost:
            return None
        extent = {"from_seq": first, "to_seq": last, "first_key": keys[0], "last_key": keys[-1]}
        facts = {"row_count": len(keys), "version": formats.VERSION, "archived_at_ms": write.now_ms}
        write.put(SEGMENTS, {**pointer, "table_name": table.name, **extent, **facts})
        summary = f"{len(keys)} rows of {table.name}"
        write.index_object(
            SEGMENTS.name, f"{table.name}-{first}", "rows", {**pointer, "digest": summary}
        )
        if table is LOG_ENTRIES:
            write.remove_through(table, last)
        else:
            write.remove(table, keys)
        if table is RUNS:
            write.remove(SEEDS, keys)
    return choice


def _choose(db: Reader, table: Table, rows: int, size: int) -> _Choice:
    """The oldest rows that add up to `rows` and `size`, or as many as one segment takes."""
    is_log = table is LOG_ENTRIES
    place, most = (table.key, _SEGMENT_LOG_ROWS) if is_log else (table.ended, _SEGMENT_OTHER_ROWS)
    if size <= 0:
        most = math.ceil(rows / math.ceil(rows / most))  # Equal parts avoid a tiny last segment.
    sql = f"""SELECT json_group_array(id ORDER BY id), count(*), sum(row_bytes) FROM (
        SELECT id, row_bytes, row_number() OVER w AS n,
            sum(row_bytes) OVER w - row_bytes AS earlier_bytes,
            sum(length(CAST(id AS BLOB))) OVER w AS key_bytes
        FROM (SELECT {table.key} AS id, {place} AS place, row_bytes FROM {table.name}
              WHERE {place} IS NOT NULL ORDER BY {place} LIMIT ?)
        WINDOW w AS (ORDER BY place, id))
    WHERE (n <= ? OR earlier_bytes < ?)
        AND earlier_bytes < {_SEGMENT_BYTES} AND key_bytes <= {_SEGMENT_KEY_BYTES}"""
    return _Choice(*db.execute(sql, (most, rows, size)).fetchall()[0])


def _lines_sql(table: Table) -> str:
    """One line for each record, with its seed and its rows of `blob_refs` inside it."""

    def with_refs(owner: Table, seed: str = "NULL") -> str:
        refs = f"""SELECT json_group_array({BLOB_REFS.as_json} ORDER BY blob_refs.id) FROM blob_refs
            WHERE owner_table = '{owner.name}' AND owner_id = +{owner.name}.{owner.key}"""
        inner = f"json_object('blob_refs', json(nullif(({refs}), '[]')), 'seed', json({seed}))"
        return f"json_patch({owner.as_json}, {inner})"

    seed = f"(SELECT {with_refs(SEEDS)} FROM seeds WHERE seeds.run_id = runs.id)"
    line = with_refs(RUNS, seed) if table is RUNS else with_refs(table)
    return f"""SELECT CAST(group_concat({line}, char(10) ORDER BY {table.key}) AS BLOB)
        FROM {table.name} WHERE {table.key} {_CHOSEN}"""


def _count_lost(db: Queryable, table: Table, choice: _Choice) -> int:
    if table is LOG_ENTRIES:
        return 0
    sql = f"SELECT count(*) FROM {table.name} WHERE id {_CHOSEN} AND status = 'lost'"
    return int(scalar(db, sql, choice.keys_json))


def _upload(
    account: Account, table: Table, first: int, last: int, lines: bytes, rows: int
) -> dict[str, str | int]:
    objects, digest = account.objects, formats.sha256(lines)
    key = objects.segment_key(table, first, last)
    if not create_or_match(objects, key, lines):
        # A stale store, or an attempt that never committed, got to this name with other rows.
        key = objects.segment_key(table, first, last, f".{digest[:16]}")
        create_or_replace(objects, key, lines)
    if formats.digest(objects.store.read(key)) != Digest(rows, digest):
        raise ObjectDamaged(key, "did not read back as it was written, so its rows stay resident")
    return {"ref": key, "bytes": len(lines), "sha256": digest}
