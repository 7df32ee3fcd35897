"""The ledger in memory. It changes in the same commit as what it counts.

One row has the file's own figures and those of the stream `default`, so that a file with no other
stream writes one page for them. Each other stream has a row that is written only when it changes.
A connection keeps its `Books` between transactions, and rereads only the rows that have changed.
"""

from functools import cache
from types import GenericAlias
from typing import Any

from msgspec import MsgspecError, Struct, convert
from msgspec.structs import asdict, astuple

from reservoir.model.errors import ReservoirError, StorageFailed
from reservoir.model.limits import MAX_INTEGER
from reservoir.model.streams import DEFAULT
from reservoir.model.usage import FIGURES, Pool, Usage
from reservoir.storage.ledger import stored_settings
from reservoir.storage.sqlite.database import Database, as_json


class Ledger(Struct, gc=False):
    """The file's own columns of `reservoir_ledger`. `sqlite/schema.py` explains more of them."""

    next_seq: int
    checksums_from_seq: int
    disk_latch: int = 0  # 1 while the disk reserve keeps admission shut
    headroom_spent: int = 0  # 0 while the headroom is whole; otherwise an `admission.Shortage`
    repairs: int = 0  # times that a recount has corrected the totals
    lost_events: int = 0
    commits: int = 0
    settings_changed_in: int = 0
    time: float = 0.0
    wall_time: float = 0.0
    monotonic_time: float = 0.0


_Figures: Any = GenericAlias(tuple, tuple(Usage.__annotations__[name] for name in FIGURES))
_FILES = len(Ledger.__struct_fields__)
_COLUMNS = (*Ledger.__struct_fields__, *FIGURES)
_NAMES, _VALUES = ", ".join(_COLUMNS), ", ".join("?" * len(_COLUMNS))
_SAVE = f"UPDATE reservoir_ledger SET ({_NAMES}) = ({_VALUES})"
_SAVE_STREAMS = f"""UPDATE reservoir_streams SET changed_in = ?,
    {", ".join(f"{figure} = value->>{at}" for at, figure in enumerate(FIGURES, 1))}
FROM jsonb_each(?) WHERE number = value->>0"""
# What stands in for the columns that a file of format 1 lacks, when it is only being read.
_IN_FORMAT_1 = {
    "checksums_from_seq": str(MAX_INTEGER),
    "own_settings": "'{}'",
    "removed_until": "0.0",
    **dict.fromkeys(("lost_events", "commits", "settings_changed_in"), "0"),
    **dict.fromkeys(("total_accepted", "total_acknowledged", "dead_in_a_row"), "0"),
}


class Books:
    """The whole ledger, as one connection's transaction sees it."""

    def __init__(self, db: Database, format: int) -> None:
        self.format = format
        try:
            self.ledger = Ledger(*self._row(db, Ledger.__struct_fields__))
            self.load_streams(db)
            # A flipped bit can change a value's type, even in a STRICT table.
            convert(asdict(self.ledger), Ledger)
            convert([stream.figures() for stream in self.streams.values()], list[_Figures])
        except (TypeError, ValueError, MsgspecError) as error:
            raise StorageFailed("storage_corrupt", f"the ledger is damaged: {error}") from None

    def stream(self, name: str) -> Usage:
        if stream := self.streams.get(name):
            return stream
        raise no_such_stream(name)

    def family(self, stream: Usage) -> list[Usage]:
        """A stream that is not a copy, and then its copies."""
        copies = stream.terms.copies
        return [stream, *map(self.streams.__getitem__, copies)] if copies else [stream]

    def load_streams(self, db: Database) -> None:
        """Read the settings and every stream anew."""
        settings, *default = self._row(db, ("settings", "own_settings", *FIGURES))
        rows = [[0, DEFAULT, *default], *self._others(db, "number, name, own_settings", -1)]
        self.settings, self.terms = stored_settings.decode(
            settings, tuple((name, own) for _, name, own, *_ in rows)
        )
        self.pool = Pool()
        self.streams: dict[str, Usage] = {}
        for number, name, _, *figures in rows:
            self.streams[name] = Usage(name, number, self.terms[name], self.pool)
            self.streams[name].take_on(figures)

    def catch_up(self, db: Database) -> None:
        """Take in what has been committed since these books were last right."""
        row, seen = self._row(db, _COLUMNS), self.ledger.commits
        self.ledger = Ledger(*row[:_FILES])
        # A released process may be writing to a file of format 1, and it counts no commits.
        if self.ledger.settings_changed_in > seen or self.format == 1:
            self.load_streams(db)
        elif self.ledger.commits != seen:
            self.streams[DEFAULT].take_on(row[_FILES:])
            if len(self.streams) > 1:
                for name, *figures in self._others(db, "name", seen):
                    self.streams[name].take_on(figures)

    def save(self, db: Database) -> set[str]:
        """Returns the names of the streams that had changed."""
        changed, self.pool.changed = self.pool.changed, set()
        self.ledger.commits += 1
        db.execute(_SAVE, astuple(self.ledger) + self.streams[DEFAULT].figures())
        if others := [self.streams[name] for name in changed if name != DEFAULT]:
            rows = [(stream.number, *stream.figures()) for stream in others]
            db.execute(_SAVE_STREAMS, (self.ledger.commits, as_json(rows)))
        return changed

    def _row(self, db: Database, columns: tuple[str, ...]) -> tuple[Any, ...]:
        if not (rows := db.execute(_select(columns, self.format)).fetchall()):
            raise StorageFailed("storage_corrupt", "the ledger's row is missing")
        return rows[0]

    def _others(self, db: Database, columns: str, changed_after: int) -> list[list[Any]]:
        if self.format == 1:
            return []
        source = "SELECT * FROM reservoir_streams WHERE changed_in > ?"
        return db.table(f"{columns}, {', '.join(FIGURES)}", source, (changed_after,))


def create(db: Database, ledger: Ledger, settings: str) -> None:
    """The first row of a new file."""
    figures = dict.fromkeys(FIGURES, 0) | {"keys_cut_at": None, "quota_latch": None}
    figures["fresh_seq"] = ledger.next_seq
    db.execute(
        f"INSERT INTO reservoir_ledger (settings, {_NAMES}) VALUES (?, {_VALUES})",
        (settings, *astuple(ledger), *figures.values()),
    )


def no_such_stream(name: str) -> ReservoirError:
    return ReservoirError("not_found", f"there is no stream named {name}", stream=name)


@cache
def _select(columns: tuple[str, ...], format: int) -> str:
    stand_ins = _IN_FORMAT_1 if format == 1 else {}
    return f"SELECT {', '.join(stand_ins.get(c, c) for c in columns)} FROM reservoir_ledger"
