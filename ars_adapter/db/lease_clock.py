"""The clock by which leases, sessions and runs expire. It stands still while writes are refused.

Otherwise a long outage of the bucket would refuse every heartbeat, and every lease would then
expire for lack of one. Deadlines are stored in this clock's time, which is the wall clock minus
`paused_ms`, so that making up for a pause changes one row instead of every lease.
"""

from ars_adapter.db import schema_meta
from ars_adapter.db.queries import Queryable
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.tables import LEASE_CLOCK


class LeaseClock:
    def __init__(self, db: Queryable, now_ms: int) -> None:
        since: int | None = schema_meta.read(db).get("refused_since_ms")
        # A refused write cannot record its own refusal, so a pause begins in memory.
        self.refused_since_ms = since if since and since >= _stored(db)[1] else None
        self.saved_since_ms = self.refused_since_ms  # what the file says of that
        self.admitting_at_ms = now_ms  # when writes were last known to be admitted

    def paused_ms(self, db: Queryable, now_ms: int) -> int:
        """All the time for which writes have been refused, up to now."""
        paused_ms, resumed_at_ms = _stored(db)
        if (since := self.refused_since_ms) is None:
            return paused_ms
        # Another thread or process may already have made up for a part of this pause.
        return paused_ms + max(0, now_ms - max(since, resumed_at_ms))

    def now_ms(self, write: RowWrite) -> int:
        return write.now_ms - self.paused_ms(write.tx, write.now_ms)

    def pause(self, since_ms: int) -> None:
        if self.refused_since_ms is None:
            self.refused_since_ms = since_ms

    def record_resumption(self, write: RowWrite) -> None:
        """Add the pause to the stored `paused_ms`. Call `resumed` once this has committed."""
        paused_ms = self.paused_ms(write.tx, write.now_ms)
        if paused_ms != _stored(write.tx)[0]:
            write.put(LEASE_CLOCK, {"id": 1, "paused_ms": paused_ms, "resumed_at_ms": write.now_ms})
        schema_meta.write(write.tx, refused_since_ms=None)

    def resumed(self, now_ms: int) -> None:
        self.refused_since_ms = self.saved_since_ms = None
        self.admitting_at_ms = now_ms


def _stored(db: Queryable) -> tuple[int, int]:
    rows = db.execute("SELECT paused_ms, resumed_at_ms FROM lease_clock").fetchall()
    return (rows[0][0], rows[0][1]) if rows else (0, 0)
