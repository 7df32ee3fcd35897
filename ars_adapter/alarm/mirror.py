"""Emptying the outbox. Each body (a large field) is one object; changes go into tail objects.

klappy://canon/constraints/ars-bounded-storage#P4
"""

from collections.abc import Callable

from ars_adapter.alarm import epochs
from ars_adapter.alarm.uploads import create_or_match, create_or_replace
from ars_adapter.db import schema_meta
from ars_adapter.db.account import Account
from ars_adapter.db.changes import CHUNK_LINE
from ars_adapter.model.errors import ObjectDamaged
from ars_adapter.model.progress import Progress
from ars_adapter.objects.formats import read_tail, sha256, tail_object
from ars_adapter.objects.layout import Tail
from ars_adapter.objects.parallel import in_parallel
from reservoir import StorageFailed

_BATCH_EVENTS = 5_000
_BATCH_BYTES = 4 * 1024 * 1024
_UPLOADS_AT_ONCE = 32


class Mirror:
    def __init__(self, account: Account) -> None:
        self._account = account
        # A retry skips these bodies. Otherwise a flaky bucket might never let a big batch finish.
        self._uploaded: set[str] = set()

    def catch_up(self, through_seq: int, progress: Progress) -> None:
        known = self._account.meta()
        start = watermark = known["watermark"]

        def report() -> None:
            progress("mirror", min(watermark, through_seq) - start, through_seq - start)

        while watermark < through_seq:
            watermark = self._mirror_batch(known["epoch"], watermark, report)
            report()

    def _mirror_batch(self, epoch: int, watermark: int, report: Callable[[], None]) -> int:
        reservoir = self._account.reservoir
        # The alarm's lock keeps other consumers out. A lease would only add a wait after a crash.
        events = reservoir.claim(_BATCH_EVENTS, lease_seconds=0, max_bytes=_BATCH_BYTES)
        tail = Tail(epoch, watermark + 1, watermark + len(events))
        if not events or (events[0].seq, events[-1].seq) != (tail.first, tail.last):
            raise StorageFailed("storage_corrupt", f"the outbox has a gap after seq {watermark}")
        lines = [event.body for event in events]
        bodies = self._take_bodies(tail, lines)
        # Bodies go first, so that a restore never sees a change whose body is missing.
        for _ in in_parallel(self._upload_body, bodies, width=_UPLOADS_AT_ONCE):
            report()
        self._upload_tail(tail, lines)
        with reservoir.transaction(draining=True) as tx:
            tx.ack(events)
            tx.execute("DELETE FROM staged_bodies WHERE first_seq <= ?", (tail.last,))
            schema_meta.write(tx, watermark=tail.last)
        self._uploaded.clear()
        return tail.last

    def _take_bodies(self, tail: Tail, lines: list[bytes]) -> list[tuple[str, bytes]]:
        """Join each body's chunks, and leave placeholders among the lines."""
        with self._account.reservoir.read() as db:
            sql = "SELECT sha256, first_seq, chunks FROM staged_bodies WHERE first_seq <= ?"
            staged = db.execute(sql, (tail.last,)).fetchall()
        bodies = []
        for digest, first_seq, chunks in staged:
            place = slice(first_seq - tail.first, first_seq - tail.first + chunks)
            if digest not in self._uploaded:
                bodies.append((digest, b"".join(lines[place])))
            lines[place] = [CHUNK_LINE] * chunks
        return bodies

    def _upload_body(self, staged: tuple[str, bytes]) -> None:
        digest, body = staged
        if sha256(body) != digest:
            raise StorageFailed("storage_corrupt", f"the staged body {digest} fails its hash")
        create_or_replace(self._account.objects, self._account.objects.blob_key(digest), body)
        self._uploaded.add(digest)

    def _upload_tail(self, tail: Tail, lines: list[bytes]) -> None:
        objects = self._account.objects
        key, data = objects.tail_key(tail), tail_object(objects, tail, lines)
        if create_or_match(objects, key, data):
            return
        try:
            # An earlier release may have written the same changes under another header.
            if read_tail(objects, tail) != lines:
                epochs.fence(self._account, epochs.DIVERGED)
        except ObjectDamaged:
            create_or_replace(objects, key, data)
