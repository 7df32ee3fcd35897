"""The one row of totals, latches and settings. It changes in the same commit as what it counts."""

import json
from dataclasses import asdict
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import astuple, replace

from reservoir.model.errors import StorageFailed
from reservoir.model.limits import Limits, Retention, StoredSettings
from reservoir.storage.sqlite.database import Database

PENDING, REPLAYING, DELIVERED, DEAD_LETTER = range(4)


class Ledger(Struct, gc=False):
    """The columns of `reservoir_ledger`. `sqlite/schema.py` explains more of them."""

    settings: str
    next_seq: int
    fresh_seq: int
    pending_rows: int = 0
    pending_bytes: int = 0
    replaying_rows: int = 0
    replaying_bytes: int = 0
    delivered_rows: int = 0
    delivered_bytes: int = 0
    dead_letter_rows: int = 0
    dead_letter_bytes: int = 0
    key_rows: int = 0
    keys_cut_at: float | None = None
    quota_latch: str | None = None  # the quota that keeps admission shut, by its reason code
    disk_latch: int = 0  # 1 while the disk reserve keeps admission shut
    headroom_spent: int = 0  # 0 while the headroom is whole; otherwise an `admission.Shortage`
    repairs: int = 0  # times that a recount has corrected this row
    time: float = 0.0
    wall_time: float = 0.0
    monotonic_time: float = 0.0

    def add(self, state: int, rows: int, size: int) -> None:
        if state in (PENDING, REPLAYING):
            self.pending_rows += rows
            self.pending_bytes += size
        if state == REPLAYING:
            self.replaying_rows += rows
            self.replaying_bytes += size
        elif state == DELIVERED:
            self.delivered_rows += rows
            self.delivered_bytes += size
        elif state == DEAD_LETTER:
            self.dead_letter_rows += rows
            self.dead_letter_bytes += size

    def move(self, old: int, new: int, rows: int, size: int) -> None:
        self.add(old, -rows, -size)
        self.add(new, rows, size)


_COLUMNS = ", ".join(Ledger.__struct_fields__)
_VALUES = ", ".join("?" * len(Ledger.__struct_fields__))
_LOAD = f"SELECT {_COLUMNS} FROM reservoir_ledger"
_SAVE = f"UPDATE reservoir_ledger SET ({_COLUMNS}) = ({_VALUES})"
_TOTALS = [name for name in Ledger.__struct_fields__ if name.endswith(("_rows", "_bytes"))]


def create(db: Database, ledger: Ledger) -> None:
    db.execute(f"INSERT INTO reservoir_ledger ({_COLUMNS}) VALUES ({_VALUES})", astuple(ledger))


def load(db: Database) -> Ledger:
    if not (rows := db.execute(_LOAD).fetchall()):
        raise StorageFailed("storage_corrupt", "the ledger's row is missing")
    return Ledger(*rows[0])  # type: ignore[arg-type]


def save(db: Database, ledger: Ledger) -> None:
    db.execute(_SAVE, astuple(ledger))


def recount(db: Database, stored: Ledger) -> Ledger:
    """What the ledger should say. This reads every event's row, so it is for opening and checks."""
    true = replace(stored, **dict.fromkeys(_TOTALS, 0))
    rows, size = db.row("SELECT count(*), total(size) FROM reservoir_events")
    true.add(PENDING, rows, int(size))
    by_state = "SELECT count(*), total(size) FROM reservoir_states WHERE state = ?"
    for state in (REPLAYING, DELIVERED, DEAD_LETTER):
        rows, size = db.row(by_state, (state,))
        true.move(PENDING, state, rows, int(size))
    true.key_rows = db.value("SELECT count(*) FROM reservoir_keys")
    last_seq = db.value(
        """SELECT max(coalesce((SELECT max(seq) FROM reservoir_events), 0),
            coalesce((SELECT last_seq FROM reservoir_keys ORDER BY first_seq DESC LIMIT 1), 0))"""
    )
    true.next_seq = max(stored.next_seq, last_seq + 1)
    true.fresh_seq = db.value(
        """SELECT coalesce(min(seq), ?1) FROM reservoir_events AS e
        WHERE seq < ?1 AND NOT EXISTS (SELECT 1 FROM reservoir_states WHERE seq = e.seq)""",
        (min(stored.fresh_seq, true.next_seq),),
    )
    return true


def drop_stray_states(db: Database) -> None:
    """Delete the rows of state whose events somebody deleted by hand."""
    db.execute("DELETE FROM reservoir_states WHERE seq NOT IN (SELECT seq FROM reservoir_events)")


def mismatch(stored: Ledger, true: Ledger) -> str:
    """Each figure that differs, in words; empty if none does."""
    figures = zip(Ledger.__struct_fields__, astuple(stored), astuple(true), strict=True)
    return ", ".join(f"{name} is {said}, not {was}" for name, said, was in figures if said != was)


def encode_settings(settings: StoredSettings) -> str:
    return json.dumps(asdict(settings), separators=(",", ":"))


@lru_cache(maxsize=64)
def decode_settings(text: str) -> StoredSettings:
    try:
        found = json.loads(text)
        return StoredSettings(
            Limits(**found["limits"]), Retention(**found["retention"]), found["owner"]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise StorageFailed(
            "storage_corrupt", f"the stored settings are damaged: {error}"
        ) from None
