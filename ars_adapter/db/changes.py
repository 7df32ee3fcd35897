"""A change to a mirrored table. It is an event in the outbox, and later a line of a tail object.

A live write and a restore both go through `apply`, so they cannot disagree about its meaning.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby, islice
from typing import Literal

import msgspec

from ars_adapter.model.tables import BLOB_REFS, LOG_ENTRIES, MIRRORED, Row, Table
from reservoir import Transaction

_ROWS_PER_STATEMENT = 100


class Change(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    op: Literal["put", "remove", "remove_through", "chunk"]
    table: str = ""
    row: Row = {}
    keys: list[str | int] = []
    through: int = 0


CHUNK_LINE = msgspec.json.encode(Change("chunk"))
"""A tail object's placeholder for an event that held a piece of a body: every seq has a line."""

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Change).decode


def apply(tx: Transaction, change: Change) -> None:
    if change.op == "chunk":
        return
    table = MIRRORED[change.table]
    if change.op == "put":
        tx.execute(_upsert(table, tuple(change.row), 1), tuple(change.row.values()))
        return
    params: tuple[str | int]
    if change.op == "remove":
        chosen, params = "IN (SELECT value FROM json_each(?))", (encode(change.keys).decode(),)
    else:
        chosen, params = "<= ?", (change.through,)
    tx.execute(f"DELETE FROM {table.name} WHERE {table.key} {chosen}", params)
    if table.bodies:
        owned = f"owner_table = '{table.name}' AND owner_id {chosen}"
        tx.execute(f"DELETE FROM {BLOB_REFS.name} WHERE {owned}", params)


def replay(tx: Transaction, changes: Iterable[Change]) -> None:
    """Apply the changes in order. Consecutive puts to one table share statements, for speed."""
    for (op, name), run in groupby(changes, lambda change: (change.op, change.table)):
        if op == "put":
            put_many(tx, MIRRORED[name], [change.row for change in run])
        else:
            for change in run:
                apply(tx, change)


def put_many(tx: Transaction, table: Table, rows: Sequence[Row]) -> None:
    for columns, alike in groupby(rows, tuple):
        while batch := list(islice(alike, _ROWS_PER_STATEMENT)):
            values = [value for row in batch for value in row.values()]
            tx.execute(_upsert(table, columns, len(batch)), values)


@lru_cache(maxsize=256)
def _upsert(table: Table, columns: tuple[str, ...], count: int) -> str:
    # The names may come from an object, so only known ones may reach the SQL.
    if unknown := set(columns) - set(table.columns):
        raise KeyError(f"{table.name} has no column {min(unknown)!r}")
    values = ", ".join([f"({', '.join('?' * len(columns))})"] * count)
    insert = f"INSERT INTO {table.name} ({', '.join(columns)}) VALUES {values}"
    if table is LOG_ENTRIES:
        return insert  # An entry is never rewritten.
    # OR REPLACE would quietly delete an item's active lease to make room for a second one.
    updates = ", ".join(f"{name} = excluded.{name}" for name in table.columns[1:])
    return f"{insert} ON CONFLICT ({table.key}) DO UPDATE SET {updates}"
