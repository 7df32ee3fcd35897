"""A caller's own SQL: what it may not touch, and how its errors are reported."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import apsw

from reservoir.model.errors import InvalidRequest, ReservoirError

if TYPE_CHECKING:
    from reservoir.storage.sqlite.database import Database

Params = Sequence[Any] | Mapping[str, Any]

# A savepoint would undo events behind the ledger's back.
_NEVER = {apsw.SQLITE_TRANSACTION, apsw.SQLITE_SAVEPOINT, apsw.SQLITE_ATTACH}
_TABLE_FIRST = {
    apsw.SQLITE_INSERT,
    apsw.SQLITE_UPDATE,
    apsw.SQLITE_DELETE,
    apsw.SQLITE_CREATE_TABLE,
    apsw.SQLITE_CREATE_TEMP_TABLE,
    apsw.SQLITE_CREATE_VIEW,
    apsw.SQLITE_CREATE_TEMP_VIEW,
    apsw.SQLITE_CREATE_VTABLE,
    apsw.SQLITE_DROP_TABLE,
}
_TABLE_SECOND = {
    apsw.SQLITE_ALTER_TABLE,
    apsw.SQLITE_CREATE_INDEX,
    apsw.SQLITE_CREATE_TRIGGER,
    apsw.SQLITE_CREATE_TEMP_TRIGGER,
    apsw.SQLITE_DROP_INDEX,
}
_FIXED_PRAGMAS = {
    "application_id",
    "auto_vacuum",
    "busy_timeout",
    "checkpoint_fullfsync",
    "fullfsync",
    "journal_mode",
    "journal_size_limit",
    "locking_mode",
    "query_only",
    "schema_version",
    "synchronous",
    "user_version",
    "wal_autocheckpoint",
    "writable_schema",
}
_REFERENCES_TO_OURS = """SELECT 1 FROM sqlite_schema AS t, pragma_foreign_key_list(t.name) AS k
WHERE t.type = 'table' AND lower(k."table") GLOB 'reservoir_*'"""
_MISTAKES = (
    apsw.SQLError,
    apsw.BindingsError,
    apsw.MismatchError,
    apsw.RangeError,
    apsw.TooBigError,
    KeyError,
    OverflowError,
    TypeError,
    ValueError,
)


class Rows(Iterator[tuple[Any, ...]]):
    """What a statement returned. It is already fetched, so it outlasts its transaction."""

    def __init__(self, rows: list[tuple[Any, ...]]) -> None:
        self._rows = iter(rows)

    def __next__(self) -> tuple[Any, ...]:
        return next(self._rows)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


class CallersSql:
    """Runs callers' statements on one connection, and is SQLite's authorizer while they run."""

    def __init__(self) -> None:
        self._watching = False
        self._defined_tables = False

    def stand_down(self) -> None:
        """Stop checking statements, in case an interrupt kept `execute` from doing so."""
        self._watching = False

    def check_foreign_keys(self, db: apsw.Connection) -> None:
        """Call before a commit. The authorizer is not shown what a new table refers to."""
        defined_tables, self._defined_tables = self._defined_tables, False
        if defined_tables and db.execute(_REFERENCES_TO_OURS).fetchall():
            raise InvalidRequest(
                "a foreign key may not refer to a reservoir_* table, whose rows are pruned; "
                "store the seq as a plain number"
            )

    def execute(self, db: "Database", sql: str, params: Params) -> Rows:
        self._watching = True
        try:
            # A cached statement is not authorized again. The added "--" keeps the caller's SQL
            # from matching one of the core's own statements in the cache.
            return Rows(db.execute(sql + "\n--", params).fetchall())
        except apsw.AuthError:
            raise InvalidRequest(
                "SQL here may not end the transaction, attach a file, or change the "
                "reservoir_* tables or the connection's pragmas"
            ) from None
        except apsw.ConstraintError as error:
            raise ReservoirError("conflict", str(error)) from error
        except _MISTAKES as error:
            raise InvalidRequest(f"the SQL or its parameters are wrong: {error}") from error
        except apsw.Error as error:
            if isinstance(error, apsw.ReadOnlyError) and db.pragma("query_only"):
                raise InvalidRequest("read() cannot write; use transaction()") from None
            raise db.failure(error) from error
        finally:
            self._watching = False

    def authorize(self, action: int, first: str | None, second: str | None, *_: object) -> int:
        if not self._watching:
            return apsw.SQLITE_OK
        self._defined_tables |= action in (apsw.SQLITE_CREATE_TABLE, apsw.SQLITE_ALTER_TABLE)
        if action == apsw.SQLITE_PRAGMA:
            denied = second is not None and str(first).lower() in _FIXED_PRAGMAS
        else:
            table = first if action in _TABLE_FIRST else second if action in _TABLE_SECOND else ""
            denied = action in _NEVER or str(table).lower().startswith("reservoir_")
        return apsw.SQLITE_DENY if denied else apsw.SQLITE_OK
