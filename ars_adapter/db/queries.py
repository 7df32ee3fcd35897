"""Reading rows of any table, inside a read or a write."""

from collections.abc import Iterator
from typing import Any

from ars_adapter.model.tables import Row, Table
from reservoir import Reader, Transaction

Queryable = Reader | Transaction

_ROWS_PER_PAGE = 250  # 16 MB, if every row is as large as it may be


def select(db: Queryable, table: Table, clauses: str, *params: Any) -> list[Row]:
    found = db.execute(f"SELECT {', '.join(table.columns)} FROM {table.name} {clauses}", params)
    rows = (zip(table.columns, values, strict=True) for values in found)
    return [{column: value for column, value in row if value is not None} for row in rows]


def find(db: Queryable, table: Table, key: str | int) -> Row | None:
    rows = select(db, table, f"WHERE {table.key} = ?", key)
    return rows[0] if rows else None


def scalar(db: Queryable, sql: str, *params: Any) -> Any:
    """The first column of the first row, or None."""
    rows = db.execute(sql, params).fetchall()
    return rows[0][0] if rows else None


def resident_totals(db: Queryable, table: Table) -> tuple[int, int]:
    """The number and size of the table's rows that count against its resident window."""
    sql = "SELECT rows, bytes FROM resident_totals WHERE table_name = ?"
    [(rows, size)] = db.execute(sql, (table.name,)).fetchall()
    return rows, size


def dump(db: Queryable, table: Table) -> Iterator[bytes]:
    """The table as JSON Lines in the order of its keys, a page at a time."""
    where = ""
    after: tuple[Any, ...] = ()
    while True:
        [(lines, last_key)] = db.execute(
            f"""SELECT CAST(group_concat(line, char(10) ORDER BY id) AS BLOB), max(id)
            FROM (SELECT {table.as_json} AS line, {table.key} AS id FROM {table.name} {where}
                  ORDER BY {table.key} LIMIT {_ROWS_PER_PAGE})""",
            after,
        ).fetchall()
        if lines is None:
            return
        yield lines + b"\n"
        where, after = f"WHERE {table.key} > ?", (last_key,)
