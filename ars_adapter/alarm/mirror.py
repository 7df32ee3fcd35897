"""Emptying the outbox. Each body (a large field) is one object; changes go into tail objects.

klappy://canon/constraints/ars-bounded-storage#P4
"""

from collections.abc import Callable
from typing import Any

from ars_adapter.alarm import epochs
from ars_adapter.alarm.uploads import create_or_match, create_or_replace
from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.changes import CHUNK_LINE
from ars_adapter.model.errors import ObjectDamaged
from ars_adapter.model.progress import Progress
from ars_adapter.objects.formats import sha256
from ars_adapter.objects.layout import Tail
from ars_adapter.objects.parallel import in_parallel
from ars_adapter.objects.tails import Changes, Commit, read_tail, tail_object
from reservoir import Event, StorageFailed

_BATCH_EVENTS = 5_000
_BATCH_BYTES = 4 * 1024 * 1024
_UPLOADS_AT_ONCE = 32


class Mirror:
    def __init__(self, account: Account) -> None:
        self._account = account
        # A retry skips these bodies. Otherwise a flaky bucket might never let a big batch finish.
        self._uploaded: set[str] = set()

    def catch_up(self, through_seq: int, progress: Progress) -> None:
        """Mirror up to the end of a commit. A tail object ends there, as a snapshot needs."""
        if (start := self._account.meta()["watermark"]) >= through_seq:
            return
        epochs.prepare_upload(self._account)
        known = self._account.meta()

        def report() -> None:
            progress("mirror", min(known["watermark"], through_seq) - start, through_seq - start)

        while known["watermark"] < through_seq:
            self._mirror_batch(known, through_seq, report)
            known = self._account.meta()
            report()

    def _mirror_batch(
        self, known: dict[str, Any], through_seq: int, report: Callable[[], None]
    ) -> None:
        first = known["watermark"] + 1
        events = self._claim(first, min(_BATCH_EVENTS, through_seq - first + 1), _BATCH_BYTES)
        changes = Changes(first, [one.body for one in events], _commits(events), known.get("link"))
        bodies = self._take_bodies(changes)
        # Bodies go first, so that a restore never sees a change whose body is missing.
        for _ in in_parallel(self._upload_body, bodies, width=_UPLOADS_AT_ONCE):
            report()
        stored = self._upload_tail(known["epoch"], changes)
        if stored.last != changes.last:
            events = self._claim(first, len(stored.lines), None)[: len(stored.lines)]
        with self._account.reservoir.transaction(draining=True) as tx:
            tx.ack(events)
            tx.execute("DELETE FROM staged_bodies WHERE first_seq <= ?", (stored.last,))
            schema_meta.write(tx, watermark=stored.last, link=stored.link)
        self._uploaded.clear()

    def _claim(self, first: int, limit: int, max_bytes: int | None) -> list[Event]:
        # The alarm's lock keeps other consumers out. A lease would only add a wait after a crash.
        events = self._account.reservoir.claim(limit, lease_seconds=0, max_bytes=max_bytes)
        if not events or (events[0].seq, events[-1].seq) != (first, first + len(events) - 1):
            raise StorageFailed("storage_corrupt", f"the outbox has a gap after seq {first - 1}")
        return events

    def _take_bodies(self, changes: Changes) -> list[tuple[str, bytes]]:
        """Join each body's chunks, and leave placeholders among the lines."""
        with self._account.reservoir.read() as db:
            sql = "SELECT sha256, first_seq, chunks FROM staged_bodies WHERE first_seq <= ?"
            staged = db.execute(sql, (changes.last,)).fetchall()
        bodies = []
        for digest, first_seq, chunks in staged:
            place = slice(first_seq - changes.first, first_seq - changes.first + chunks)
            if digest not in self._uploaded:
                bodies.append((digest, b"".join(changes.lines[place])))
            changes.lines[place] = [CHUNK_LINE] * chunks
        return bodies

    def _upload_body(self, staged: tuple[str, bytes]) -> None:
        digest, body = staged
        if sha256(body) != digest:
            raise StorageFailed("storage_corrupt", f"the staged body {digest} fails its hash")
        create_or_replace(self._account.objects, self._account.objects.blob_key(digest), body)
        self._uploaded.add(digest)

    def _upload_tail(self, epoch: int, changes: Changes) -> Changes:
        """Returns what the object holds, which is fewer changes if an earlier attempt landed."""
        objects, tail = self._account.objects, Tail(epoch, changes.first)
        key, data = objects.tail_key(tail), tail_object(objects, epoch, changes)
        if create_or_match(objects, key, data):
            return changes
        try:
            found = read_tail(objects, tail)
        except ObjectDamaged:
            # A damaged object may have been another store's. Before replacing it, look for that
            # store in the objects that follow it.
            epochs.confirm(self._account, thorough=True)
            create_or_replace(objects, key, data)
            return changes
        epochs.require_own(self._account, found)
        return found


def _commits(events: list[Event]) -> list[Commit]:
    """An event's id begins with that of its commit."""
    ends = {event.id.partition("-")[0]: event for event in events}
    return [Commit(event.seq, round(event.accepted_at * 1000)) for event in ends.values()]
