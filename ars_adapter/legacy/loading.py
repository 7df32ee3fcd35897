"""Writing a parsed legacy value: every row, and a copy of the source, in one commit.

klappy://canon/constraints/ars-bounded-storage#P1
"""

from collections import defaultdict
from dataclasses import dataclass
from operator import itemgetter

from ars_adapter.db.account import Account
from ars_adapter.db.queries import select
from ars_adapter.db.writing import RowWrite
from ars_adapter.legacy.fields import IMPORTER
from ars_adapter.legacy.parsing import LegacyState
from ars_adapter.model.progress import Progress, no_progress
from ars_adapter.model.tables import BLOB_REFS, LEASES, LOG_ENTRIES, RUNS, SESSIONS, Row, Table
from ars_adapter.nouns.noun import milliseconds
from ars_adapter.store import ArsStore
from reservoir import ReservoirError

# The `owner_table` in blob_refs of the file's copy. It marks an import, even after a restore.
_OWNER = "legacy"

_LIVE = {SESSIONS: "open", LEASES: "active", RUNS: "running"}
_REQUIRED_TIMES = ("started_at_ms", "claimed_at_ms", "created_at_ms", "updated_at_ms", "at_ms")


@dataclass(frozen=True, kw_only=True)
class ImportReport:
    repeated: bool  # the value had been imported before, so nothing was written
    rows: dict[str, int]
    expired_leases: list[str]
    source_key: str  # the object that holds the copy, once the alarm has run


def load(store: ArsStore, state: LegacyState, progress: Progress = no_progress) -> ImportReport:
    """Import into an account that has had no writes. A repeat changes nothing."""
    account = store._account
    counts = {table.name: len(rows) for table, rows in state.rows.items()}
    superseded = _superseded(state.rows[LEASES])
    with account.write({"actor": IMPORTER}) as write:
        copy = _earlier_copy(write, state)
        repeated = copy is not None
        if copy is None:
            copy = write.keep_body(_OWNER, state.fingerprint, "source", state.source)
            _write_rows(account, write, state, superseded, progress)
            facts = {"source_ref": copy["ref"], "rows": counts, "extra": state.unknown}
            write.log("legacy-imported", facts)
    return ImportReport(
        repeated=repeated, rows=counts, expired_leases=list(superseded), source_key=copy["ref"]
    )


def _earlier_copy(write: RowWrite, state: LegacyState) -> Row | None:
    for copy in select(write.tx, BLOB_REFS, "WHERE owner_table = ?", _OWNER):
        if copy["owner_id"] != state.fingerprint:
            raise _in_use("has already imported another value")
        return copy
    if write.next_log_seq > 1:
        raise _in_use("has been written to, so the old log could not keep its numbers")
    return None


def _in_use(why: str) -> ReservoirError:
    error = ReservoirError("conflict", f"the account {why}")
    error.action = "Import into a new account."
    return error


def _superseded(leases: list[Row]) -> dict[str, Row]:
    """Where an item has several active leases, map each older one's id to the newest lease."""
    by_item = defaultdict(list)
    for lease in leases:
        if lease["status"] == "active":
            by_item[lease["item_id"]].append(lease)
    superseded: dict[str, Row] = {}
    for rivals in by_item.values():
        # The sort is stable: of two claimed at the same time, the later in the file stays.
        *older, newest = sorted(rivals, key=lambda lease: lease["claimed_at_ms"] or 0)
        superseded |= {lease["id"]: newest for lease in older}
    return superseded


def _write_rows(
    account: Account,
    write: RowWrite,
    state: LegacyState,
    superseded: dict[str, Row],
    progress: Progress,
) -> None:
    done, total = 0, sum(map(len, state.rows.values()))
    for table, rows in state.rows.items():
        for row in sorted(rows, key=itemgetter(table.key)):
            if table is LEASES and row["id"] in superseded:
                row = row | {"status": "expired"}
            row = _completed(account, write, table, row)
            if table is LOG_ENTRIES:
                write.log(**row)
            else:
                write.put(table, row)
            done += 1
            progress("import", done, total)
    for lease in state.rows[LEASES]:
        if newest := superseded.get(lease["id"]):
            held = {name: lease[name] for name in ("item_id", "session_id")}
            write.log(
                "lease-expired", {"lease_id": lease["id"], **held, "superseded_by": newest["id"]}
            )


def _completed(account: Account, write: RowWrite, table: Table, given: Row) -> Row:
    """The row with the times that the file lacks."""
    row: Row = given | {
        name: write.now_ms for name in _REQUIRED_TIMES if name in given and given[name] is None
    }
    if table not in _LIVE:
        return row
    settings = account.settings
    if table is LEASES:
        lasts_ms = row["ttl_ms"] = row["ttl_ms"] or milliseconds(settings.lease_ttl_seconds)
    elif table is SESSIONS:
        lasts_ms = milliseconds(settings.session_timeout_seconds)
    else:
        lasts_ms = milliseconds(settings.run_timeout_seconds)
    ended_ms = row.pop("ended_at_ms")
    if row["status"] != _LIVE[table]:
        return row | {"ended_at_ms": write.now_ms if ended_ms is None else ended_ms}
    if ended_ms is not None:
        row["extra"] = {"ended_at_ms": ended_ms, **(row["extra"] or {})}
    # It gets a full timeout, because nobody could send a heartbeat while the old store was frozen.
    return row | {"deadline_ms": account.lease_clock.now_ms(write) + lasts_ms}
