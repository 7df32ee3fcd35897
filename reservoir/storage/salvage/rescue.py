"""A whole salvage, from the damaged file to a new one that has passed the check."""

import struct
from collections.abc import Callable
from pathlib import Path

from reservoir.model.errors import ReservoirError, StorageFailed
from reservoir.storage.check import check, view_alone
from reservoir.storage.drafts import drafted
from reservoir.storage.salvage import ledger, pages, tables
from reservoir.storage.salvage.catalog import Catalog
from reservoir.storage.salvage.queues import Queues
from reservoir.storage.salvage.report import Report
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import PAGE_BYTES, Database
from reservoir.storage.sqlite.faults import as_storage_failures

_HEADER = struct.Struct(">60xI4xI")  # the format, and the application's id


def salvage(
    path: Path,
    destination: Path,
    *,
    owner: str | None = None,
    progress: Callable[[str, int, int | None], None] = lambda *_: None,
) -> Report:
    """`owner` is for an outbox whose settings are lost. The new file has the newest format."""
    report, path = Report(progress), path.resolve()
    with as_storage_failures(), drafted(path, destination, "salvage") as db:
        with pages.opened(path) as source:
            catalog = Catalog(source)
            _require_a_reservoir(catalog, path)
            db.execute(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL")
            schema.migrate(db, lambda: None)
            with db.transaction():
                _copy(catalog, db, owner, report)
        progress("Checking the new file", 0, None)
        if problems := check(view_alone(db)).problems():
            raise StorageFailed("storage_io", f"the new file failed its check: {problems[0]}")
        db.pragma("journal_mode", "WAL")
    return report


def _copy(catalog: Catalog, db: Database, owner: str | None, report: Report) -> None:
    if frames := catalog.pages.damaged_frames:
        report.losses.append(f"{frames} pages of the WAL are damaged, so changes may be missing")
    if not catalog.is_whole:
        report.losses.append(
            "the schema is damaged: your own tables, indexes, views and triggers may be missing"
        )
    has_ledger = ledger.copy_ledger(catalog, db, owner, report)
    ledger.copy_streams(catalog, db, report)
    Queues(catalog, db, report, has_ledger).copy_all()
    tables.copy_all(catalog, db, report)


def _require_a_reservoir(catalog: Catalog, path: Path) -> None:
    found, application_id = _HEADER.unpack_from(catalog.pages.read(1))
    if application_id == schema.APPLICATION_ID and found > len(schema.MIGRATIONS):
        raise ReservoirError("conflict", f"{path} has format {found}; upgrade ingress-reservoir")
    if not (catalog.only("reservoir_events") or catalog.only("reservoir_ledger")):
        detail = f"nothing of a reservoir can be read in {path}. If it was one, restore a backup"
        raise ReservoirError("not_found", detail)
