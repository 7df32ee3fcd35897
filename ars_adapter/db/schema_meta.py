"""The `schema_meta` table: the file's version, epoch and other facts. It is never mirrored.

`fenced` says why a store takes no writes. With it, `role` marks a store that is fenced on purpose:
"copy" for a read-only restore, "leaving" during a hand-over, and "left" once that is complete.
"""

import logging
import secrets
from typing import Any

from ars_adapter.db.queries import Queryable, scalar
from ars_adapter.model import migrations
from ars_adapter.model.errors import FormatTooNew
from reservoir import CapacityRefused, Reservoir, ReservoirError, StorageFailed, Transaction

log = logging.getLogger(__name__)


def read(db: Queryable) -> dict[str, Any]:
    return dict(db.execute("SELECT name, value FROM schema_meta").fetchall())


def write(tx: Transaction, **values: int | str | None) -> None:
    """Set each name; None removes it."""
    for name, value in values.items():
        if value is None:
            tx.execute("DELETE FROM schema_meta WHERE name = ?", (name,))
        else:
            tx.execute("INSERT OR REPLACE INTO schema_meta VALUES (?, ?)", (name, value))


def prepare_database(reservoir: Reservoir, account: str) -> None:
    """Create or migrate the tables. A current file is only read, so it opens on a full disk."""
    with reservoir.read() as db:
        version = _stored_version(db)
        stored_account = read(db)["account"] if version else account
        present = {name for (name,) in db.execute("SELECT name FROM sqlite_schema")}
    if stored_account != account:
        raise ReservoirError(
            "conflict", f"this database belongs to account {stored_account}, not {account}"
        )
    if version < migrations.schema_version():
        with reservoir.transaction(draining=True) as tx:
            # The version is read again, because another process may have migrated meanwhile.
            for step in migrations.STEPS[_stored_version(tx) :]:
                for statement in step:
                    tx.execute(statement)
            write(tx, schema_version=migrations.schema_version())
            if "account" not in read(tx):
                identity = {"account": account, "store_id": secrets.token_hex(16)}
                write(tx, **identity, epoch=0, base_seq=0, watermark=0, collected_seq=0)
            if not version:
                _add_indexes(tx)
    if version and migrations.INDEXES.keys() - present:
        try:
            with reservoir.transaction() as tx:
                _add_indexes(tx)
        except (CapacityRefused, StorageFailed) as error:
            log.warning("account %s: claims are slower until it is next opened: %s", account, error)


def _add_indexes(tx: Transaction) -> None:
    for name, columns in migrations.INDEXES.items():
        tx.execute(f"CREATE INDEX IF NOT EXISTS {name} ON {columns}")


def _stored_version(db: Queryable) -> int:
    """The file's schema version: 0 if it has no tables yet, an error if it is too new."""
    if not scalar(db, "SELECT count(*) FROM sqlite_schema WHERE name = 'schema_meta'"):
        return 0
    version: int = read(db)["schema_version"]
    if version > migrations.schema_version():
        raise FormatTooNew("the database's schema", version, migrations.schema_version())
    return version
