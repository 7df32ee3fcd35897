"""`schema_meta`: what one database file knows about itself. It is never mirrored."""

from typing import Any

from ars_adapter.model.tables import Database
from reservoir import Transaction


def read(db: Database) -> dict[str, Any]:
    return dict(db.execute("SELECT name, value FROM schema_meta").fetchall())


def write(tx: Transaction, **values: int | str | None) -> None:
    """Set each name; None removes it."""
    for name, value in values.items():
        if value is None:
            tx.execute("DELETE FROM schema_meta WHERE name = ?", (name,))
        else:
            tx.execute("INSERT OR REPLACE INTO schema_meta VALUES (?, ?)", (name, value))
