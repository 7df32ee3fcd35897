"""Reading records from wherever they are: the database, the outbox or the object store.

Each read ends its database transaction before it fetches an object, so that a slow bucket never
holds back a checkpoint of the write-ahead log.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

from ars_adapter.db.queries import Queryable, find, select
from ars_adapter.model.errors import ObjectsFailed, ObjectsUnreachable
from ars_adapter.model.replies import Omitted
from ars_adapter.model.tables import RUNS, SEEDS, SEGMENTS, Row, Table
from ars_adapter.objects.formats import read_segment, sha256, stream_verified
from ars_adapter.objects.layout import Layout
from reservoir import Reservoir

MAX_PAGE_BYTES = 16 * 1024 * 1024
_MAX_SCANNED_ROWS = 100_000

T = TypeVar("T")


class Page(NamedTuple):
    rows: list[Row]
    next_after: str | int | None  # None when nothing follows


class Records:
    def __init__(self, reservoir: Reservoir, objects: Layout) -> None:
        self._reservoir = reservoir
        self._objects = objects
        # Paging through a segment would otherwise fetch it once for each page.
        self._cached = lru_cache(maxsize=2)(partial(read_segment, objects))

    def forget(self) -> None:
        self._cached.cache_clear()

    def body(self, row: Row, name: str) -> bytes:
        staged = self.staged_body(row, name)
        return self.uploaded_body(row, name) if staged is None else staged

    def staged_body(self, row: Row, name: str) -> bytes | None:
        digest = row[f"{name}_sha256"]
        with self._reservoir.read() as db:
            sql = "SELECT first_seq, chunks FROM staged_bodies WHERE sha256 = ?"
            staged = db.execute(sql, (digest,)).fetchall()
        for first_seq, chunks in staged:
            events = self._reservoir.events(after=first_seq - 1, limit=chunks)
            body = b"".join(event.body for event in events)
            if sha256(body) == digest:
                return body
            # The chunks were removed since the query, which means that the body is now uploaded.
        return None

    def uploaded_body(self, row: Row, name: str) -> bytes:
        return b"".join(stream_verified(self._objects, row[f"{name}_ref"], row[f"{name}_sha256"]))

    def find(self, table: Table, key: str) -> Row | None:
        archive = RUNS if table is SEEDS else table
        with self._reservoir.read() as db:
            if (row := find(db, table, key)) or not archive.ended:
                return row
            segments = segments_around(db, archive, key)
        for segment in segments:
            rows = self._segment(segment)
            at = bisect_left(rows, key, key=itemgetter(archive.key))
            if at < len(rows) and rows[at][archive.key] == key:
                return rows[at].get("seed") if table is SEEDS else rows[at]
        return None

    def page(
        self, table: Table, after: str | int, limit: int, filters: Row, listing: "Listing | None"
    ) -> Page:
        """The rows past a key, from the database and from rotated segments, in key order.

        A segment that cannot be read is noted in the `listing`. Without one, it is an error.
        """
        key = itemgetter(table.key)
        matching = "".join(f" AND {column} = ?" for column in filters)
        clauses = f"WHERE {table.key} > ?{matching} ORDER BY {table.key} LIMIT ?"
        segments = []
        with self._reservoir.read() as db:
            rows = select(db, table, clauses, after, *filters.values(), limit + 1)
            if table.ended and filters.get("status") not in ("open", "active", "running"):
                later = "WHERE table_name = ? AND last_key > ? ORDER BY first_key"
                segments = select(db, SEGMENTS, later, table.name, after)
        scanned, scanned_through = 0, after
        for segment in segments:
            first_key = segment["first_key"]
            if len(rows) >= limit and key(rows[limit - 1]) < first_key:
                return _cut(table, rows, limit, key(rows[limit - 1]))
            if scanned >= _MAX_SCANNED_ROWS:
                # A filter that matches little gives a short page rather than read every segment.
                rows = [row for row in rows if key(row) <= scanned_through]
                return _cut(table, rows, limit, scanned_through)
            read = partial(self._segment, segment)
            archived = listing.rotated(read) if listing else read()
            past = archived[bisect_right(archived, after, key=key) :]
            if filters:
                past = [row for row in past if filters.items() <= row.items()]
            rows = sorted(rows + past[: limit + 1], key=key)[: limit + 1]
            if first_key > after:
                scanned, scanned_through = scanned + len(archived), first_key
        return _cut(table, rows, limit, None)

    def _segment(self, segment: Row) -> list[Row]:
        try:
            return self._cached(segment["ref"], segment["sha256"], segment["version"])
        except ObjectsFailed as error:
            keys = f"{segment['first_key']!r} to {segment['last_key']!r}"
            error.concerning(f"rotated {segment['table_name']} from {keys} cannot be read now")
            raise


class Listing:
    """The reads behind one list. What cannot be read is left out, and the list goes on."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._outage: str | None = None
        self.skipped: str | None = None  # why rotated rows are missing, if any are

    def body(self, row: Row, name: str) -> bytes:
        if (staged := self._records.staged_body(row, name)) is not None:
            return staged
        return self._fetch(partial(self._records.uploaded_body, row, name))

    def rotated(self, read: Callable[[], list[Row]]) -> list[Row]:
        try:
            return self._fetch(read)
        except Omitted as reason:
            self.skipped = self.skipped or str(reason)
            return []

    def _fetch(self, read: Callable[[], T]) -> T:
        # Each try may last a whole timeout, so one list waits for a dead bucket only once.
        if self._outage:
            raise Omitted(self._outage)
        try:
            return read()
        except ObjectsFailed as error:
            if isinstance(error, ObjectsUnreachable):
                self._outage = error.detail
            raise Omitted(error.detail) from error


def segments_around(db: Queryable, table: Table, key: str) -> list[Row]:
    """The rotated segments that may hold a key."""
    covering = "WHERE table_name = ?1 AND last_key >= ?2 AND first_key <= ?2"
    return select(db, SEGMENTS, covering, table.name, key)


def _cut(table: Table, rows: list[Row], limit: int, next_after: str | int | None) -> Page:
    """Keep to the limit and to the page's bytes, but give at least one row."""
    fields = [name for name, body in table.bodies.items() if not body.always_offloaded]
    total_bytes = 0
    for count, row in enumerate(rows):
        total_bytes += sum(row.get(f"{name}_bytes") or len(row.get(name, "")) for name in fields)
        if count == limit or (count and total_bytes > MAX_PAGE_BYTES):
            return Page(rows[:count], rows[count - 1][table.key])
    return Page(rows, next_after)
