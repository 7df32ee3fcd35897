"""Copies each stream's events, states and keys, and then counts them for the new ledger.

Where something is lost, the new file errs towards delivering twice: an event whose state is unknown
is pending, and the key of a lost event is forgotten, so that its sender can send it again.
"""

from collections.abc import Iterator

from reservoir.model.streams import MAX_STREAMS
from reservoir.model.usage import DELIVERED, PENDING, Usage
from reservoir.storage.check import view_alone
from reservoir.storage.ledger import recount
from reservoir.storage.ledger.books import Books
from reservoir.storage.queue import event_rows
from reservoir.storage.salvage import ledger
from reservoir.storage.salvage.catalog import Catalog, has_shape
from reservoir.storage.salvage.report import Report, gap_at, spans
from reservoir.storage.salvage.tables import Inserter
from reservoir.storage.salvage.trees import Gap, Row, Tree
from reservoir.storage.sqlite import schema
from reservoir.storage.sqlite.database import Database
from reservoir.storage.sqlite.schema import numbered, on

# The page at which the events of `default` begin, even if the schema is lost. Theirs is the first
# table that a file gets, and when a table is dropped, SQLite moves only the root of the newest.
_ROOT_OF_DEFAULT = 3
_EVENT_COLUMNS = 12

_SIZE = "SELECT (SELECT size FROM reservoir_events WHERE seq = ?)"
_INFER_STATE = f"""INSERT OR IGNORE INTO reservoir_states
    (seq, state, size, since, due_at, attempts, lapses, held)
SELECT seq, iif(?1 < {DELIVERED}, {PENDING}, CAST(?1 AS INTEGER)), size, CAST(?2 AS REAL),
    iif(?1 < {DELIVERED}, 0, NULL), 0, 0, 0
FROM reservoir_events WHERE seq = ?3"""
_FORGET_KEYS = """DELETE FROM reservoir_keys WHERE first_seq <= :last AND last_seq > :after
AND last_seq - first_seq >= (
    SELECT count(*) FROM reservoir_events WHERE seq BETWEEN first_seq AND last_seq)
AND first_seq >= ifnull((SELECT max(first_seq) FROM reservoir_keys WHERE first_seq <= :after), 0)"""
_LATEST = """SELECT max(ifnull((SELECT max(since) FROM reservoir_events), 0),
    ifnull((SELECT max(since) FROM reservoir_states), 0),
    ifnull((SELECT max(since) FROM reservoir_keys), 0))"""


class Queues:
    def __init__(self, catalog: Catalog, db: Database, report: Report, has_ledger: bool) -> None:
        self._catalog, self._db, self._report = catalog, db, report
        self._has_ledger = has_ledger
        self._books = Books(db, len(schema.MIGRATIONS))
        # The streams for which the damaged file's ledger says how much there should be.
        self._counted = {s.number for s in self._books.streams.values() if s.number or has_ledger}

    def copy_all(self) -> None:
        events = self._find_events()
        lost = {s.name: self._copy_events(s, events.get(s.number)) for s in self._streams()}
        for stream in self._streams():
            self._copy_states(stream)
            self._copy_keys(stream)
            for gap in lost[stream.name]:
                self._db.execute(on(stream, _FORGET_KEYS), gap._asdict())
        self._count_anew()

    def _streams(self) -> list[Usage]:
        return list(self._books.streams.values())

    def _find_events(self) -> dict[int, Tree]:
        """Each stream's table of events, by its number. Those of no known stream get a new one."""
        catalog, table = self._catalog, "reservoir_events"
        found = {n: tree for n in range(MAX_STREAMS) if (tree := catalog.named(numbered(n, table)))}
        nameless = [tree for tree in catalog.nameless(table) if tree.root != _ROOT_OF_DEFAULT]
        found.setdefault(0, Tree(catalog.pages, _ROOT_OF_DEFAULT))
        known = {stream.number for stream in self._streams()}
        # A guess could send events to the wrong consumer, so the totals must fit one stream only.
        totals = {s.number: _totals(s) for s in self._streams() if s.number not in found}
        for tree in nameless:
            sizes = [row.values[4] for row in tree if has_shape(row, table)]
            fitting = [n for n, total in totals.items() if total == (len(sizes), sum(sizes))]
            if len(fitting) != 1 or fitting[0] in found:
                fitting = sorted(set(range(MAX_STREAMS)) - known - found.keys())
            found[fitting[0]] = tree
        dropped = {row.rowid for row in catalog.named("reservoir_dropped") or ()}
        for number in sorted(found.keys() - known - dropped):
            name = ledger.add_stream(self._db, number)
            self._report.losses.append(
                f"a stream's name, settings and any pause of its own are lost; it is now {name}"
            )
        self._books.load_streams(self._db)
        return found

    def _copy_events(self, stream: Usage, tree: Tree | None) -> list[Gap]:
        """Returns the gaps, if any event is lost."""
        expected = _totals(stream)[0] if stream.number in self._counted else None
        inserter, copied = Inserter(self._db, on(stream, "reservoir_events")), 0
        if tree:
            for row in self._report.reading(tree, f"Copying events of {stream.name}", expected):
                if self._is_sound(row) and inserter.insert(row):
                    copied += 1
                else:
                    tree.gaps.append(gap_at(tree, row))
        self._report.events += copied
        gaps = tree.gaps if tree else []
        if not gaps if expected is None else copied >= expected:
            return []
        how_many = "some" if expected is None else f"{expected - copied} of {expected}"
        where = f" (seqs: {spans(gaps)})" if gaps else ""
        self._report.losses.append(f"{how_many} events of the stream {stream.name} are lost{where}")
        return gaps

    def _is_sound(self, row: Row) -> bool:
        if not has_shape(row, "reservoir_events"):
            return False
        stored = [value.encode() if isinstance(value, str) else value for value in row.values]
        stored += [None] * _EVENT_COLUMNS  # a row of format 1 lacks the last few
        _, commit_id, accepted_at, since, size, *content = stored[:_EVENT_COLUMNS]
        checksum = content[4]
        as_read = (row.rowid, size, PENDING, 0, 0, 0, None, commit_id, accepted_at, since, *content)
        # A checksum vouches for the seq. Without one, only the order does.
        return (row.in_order or checksum is not None) and not event_rows.is_damaged(
            as_read, self._books.ledger.checksums_from_seq
        )

    def _copy_states(self, stream: Usage) -> None:
        table, gaps = "reservoir_states", []
        inserter = Inserter(self._db, on(stream, table))
        for tree in self._trees(stream, table):
            for row in self._report.reading(tree, f"Copying states of {stream.name}"):
                if (size := self._db.value(on(stream, _SIZE), (row.rowid,))) is None:
                    continue  # its event is lost, and has been reported
                is_sound = row.in_order and has_shape(row, table)
                if not (is_sound and row.values[2] == size and inserter.insert(row)):
                    tree.gaps.append(gap_at(tree, row))
            gaps += tree.gaps
        if gaps or not self._catalog.named(on(stream, table)):
            self._infer_states(stream, gaps)

    def _infer_states(self, stream: Usage, gaps: list[Gap]) -> None:
        """An index has each state too, so that settled events need not be delivered again."""
        index, inferred = self._catalog.named(on(stream, "reservoir_by_age")), 0
        for row in index or ():
            if len(row.values) == 3:
                self._db.execute(on(stream, _INFER_STATE), row.values)
                inferred += self._db.changes()
        where = f" (seqs: {spans(gaps)})" if gaps else ""
        if inferred:
            self._report.losses.append(
                f"{inferred} events of the stream {stream.name} have lost their attempts, errors "
                f"and leases{where}"
            )
        if not index or index.gaps:
            self._report.losses.append(
                f"settled events of the stream {stream.name} may be pending again{where}"
            )

    def _copy_keys(self, stream: Usage) -> None:
        table, copied, has_gaps = "reservoir_keys", 0, False
        inserter = Inserter(self._db, on(stream, table))
        for tree in self._trees(stream, table):
            for row in self._report.reading(tree, f"Copying keys of {stream.name}"):
                # The number of events that a key covers is far below this. A wrong one would
                # move the next seq, perhaps to where there are no more.
                is_sound = has_shape(row, table) and 0 <= row.values[1] - row.rowid < 2**31
                if is_sound and row.in_order and inserter.insert(row):
                    copied += 1
                else:
                    has_gaps = True
            has_gaps |= bool(tree.gaps)
        if copied < stream.key_rows if stream.number in self._counted else has_gaps:
            how_many = stream.key_rows - copied if stream.number in self._counted else "some"
            self._report.losses.append(
                f"{how_many} keys of the stream {stream.name} are lost, so an event that is sent "
                "again may be stored twice"
            )

    def _trees(self, stream: Usage, table: str) -> Iterator[Tree]:
        """A stream's table of states or keys. Seqs are unique in the file, so they tell whose."""
        if tree := self._catalog.named(on(stream, table)):
            yield tree
            return
        for tree in self._catalog.nameless(table):
            sizes = (self._db.value(on(stream, _SIZE), (row.rowid,)) for row in tree)
            if len(self._books.streams) == 1 or any(size is not None for size in sizes):
                yield tree

    def _count_anew(self) -> None:
        db, view = self._db, view_alone(self._db)
        new = view.ledger
        if new.lost_events:
            self._report.losses.append(f"{new.lost_events} events had gone missing before")
        recount.correct(view)
        new.checksums_from_seq = min(new.checksums_from_seq, new.next_seq)
        if not self._has_ledger:  # ages and leases run on this clock, so it must not start over
            new.time = max(new.time, *(db.value(on(s, _LATEST)) for s in self._streams()))
        new.lost_events = new.repairs = new.disk_latch = 0
        new.headroom_spent = 1  # as in any new file, until it is first opened
        view.books.save(db)


def _totals(stream: Usage) -> tuple[int, int]:
    return (
        stream.pending_rows + stream.delivered_rows + stream.dead_letter_rows,
        stream.pending_bytes + stream.delivered_bytes + stream.dead_letter_bytes,
    )
