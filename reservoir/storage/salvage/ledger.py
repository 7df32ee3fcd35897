"""Copies the ledger: the settings and the streams. What cannot be read of it is made anew."""

import time
from typing import Any

from reservoir.model.errors import StorageFailed
from reservoir.model.limits import MAX_INTEGER, Limits, Retention, StoredSettings
from reservoir.model.streams import DEFAULT, MAX_STREAMS, NAME
from reservoir.storage import clock
from reservoir.storage.ledger import books, stored_settings, streams
from reservoir.storage.ledger.books import Books, Ledger
from reservoir.storage.salvage.catalog import Catalog, has_shape
from reservoir.storage.salvage.report import Report
from reservoir.storage.salvage.tables import Inserter
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import Database

# A stream's settings that fit beside any others, however much of the file their floors take.
_NO_FLOOR = '{"limits":{"min_share":0}}'
_OWN_SETTINGS = f"""SELECT '{DEFAULT}', own_settings FROM reservoir_ledger
UNION ALL SELECT name, own_settings FROM reservoir_streams"""


def copy_ledger(catalog: Catalog, db: Database, owner: str | None, report: Report) -> bool:
    """Returns whether it could be read. Its figures are then still those of the damaged file."""
    defaults = stored_settings.encode(StoredSettings(Limits(), Retention(), owner))
    rows = [r for r in catalog.only("reservoir_ledger") or () if has_shape(r, "reservoir_ledger")]
    inserter = Inserter(db, "reservoir_ledger")
    if rows and inserter.insert(rows[0]._replace(rowid=1)):
        if "checksums_from_seq" not in inserter.columns[: len(rows[0].values)]:
            db.execute("UPDATE reservoir_ledger SET checksums_from_seq = ?", (MAX_INTEGER,))
        try:
            # Without those of `default`, which may depend on streams that are yet to be copied.
            settings = db.value("SELECT settings FROM reservoir_ledger")
            stored_settings.decode(settings, ((DEFAULT, "{}"),))
        except StorageFailed:
            db.execute("UPDATE reservoir_ledger SET settings = ?", (defaults,))
            report.losses.append(_settings_lost(owner))
        return True
    # Events that were delivered and removed leave no trace of their seqs. But no file has given out
    # more seqs than there have been microseconds, not even one that was salvaged like this before.
    next_seq = time.time_ns() // 1_000
    ledger = Ledger(next_seq, next_seq)
    clock.start(time, ledger)
    books.create(db, ledger, defaults)
    report.losses += (
        f"the ledger is lost, so nothing tells whether events are missing. New seqs start at "
        f"{next_seq}, to be sure that none is used twice",
        _settings_lost(owner),
    )
    return False


def copy_streams(catalog: Catalog, db: Database, report: Report) -> None:
    """Those that are missing here are noticed by their tables of events."""
    inserter, names = Inserter(db, "reservoir_streams"), {DEFAULT}
    for row in catalog.only("reservoir_streams") or ():
        is_sound = has_shape(row, "reservoir_streams") and row.in_order and row.rowid < MAX_STREAMS
        if is_sound and _is_new_name(row.values[1], names) and inserter.insert(row):
            names.add(row.values[1])
            schema.create_stream(db, row.rowid)
    if not _settings_hold(db):
        _keep_settings_that_hold(db, report)


def add_stream(db: Database, number: int) -> str:
    """One for events whose own stream is not known."""
    taken = Books(db, len(schema.MIGRATIONS)).streams
    name = next(n for at in range(1, MAX_STREAMS + 1) if (n := f"salvaged-{at}") not in taken)
    schema.create_stream(db, number)
    db.execute(
        """INSERT INTO reservoir_streams (number, name, fresh_seq, own_settings)
        SELECT ?, ?, next_seq, ? FROM reservoir_ledger""",
        (number, name, _NO_FLOOR),
    )
    return name


def _keep_settings_that_hold(db: Database, report: Report) -> None:
    def try_out(name: str, settings: str) -> bool:
        streams.store_settings(db, name, settings)
        if not (they_hold := _settings_hold(db)):
            streams.store_settings(db, name, _NO_FLOOR)
        return they_hold

    found: list[Any] = db.execute(_OWN_SETTINGS).fetchall()
    for name, _ in found:
        streams.store_settings(db, name, _NO_FLOOR)
    lost = [name for name, settings in found if not try_out(name, settings)]
    for name in lost:
        try_out(name, "{}")
        report.losses.append(
            f"the settings of the stream {name} are lost, with any pause of its own; set them again"
        )


def _settings_hold(db: Database) -> bool:
    try:
        Books(db, len(schema.MIGRATIONS))
    except StorageFailed:
        return False
    return True


def _is_new_name(name: object, taken: set[str]) -> bool:
    return isinstance(name, str) and bool(NAME.fullmatch(name)) and name not in taken


def _settings_lost(owner: str | None) -> str:
    advice = "" if owner else ". If this was an outbox, salvage it again with --owner"
    return (
        "the file's limits and retention are lost, and are now the defaults. "
        f"With them any pause of the whole file is lost{advice}"
    )
