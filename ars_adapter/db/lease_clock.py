"""The clock by which leases, sessions and runs expire. Deadlines are stored in its time.

It runs with the monotonic clock, so setting the wall clock ends nothing. A stamp in `schema_meta`
carries it from process to process. It stands still while writes are refused: otherwise a long
outage of the bucket would refuse every heartbeat, and every lease would expire for lack of one.

A restore has no stamp, and takes the wall clock minus the mirrored `paused_ms`. So each pause and
each jump of the wall clock is added to that, which changes one row instead of every lease.
"""

from collections.abc import Callable
from typing import NamedTuple

from ars_adapter.db import schema_meta
from ars_adapter.db.queries import Queryable
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.tables import LEASE_CLOCK
from reservoir import Clock, Transaction

_JUMP_MS = 1_000  # the two clocks are not read at one instant, so less than this is no jump
_STAMP_EVERY_MS = 1_000

_STORED = """SELECT (SELECT value FROM schema_meta WHERE name = 'lease_clock_stamp'),
    ifnull(max(paused_ms), 0), ifnull(max(resumed_at_ms), 0) FROM lease_clock"""


class _Stamp(NamedTuple):
    """One moment, by each of the three clocks."""

    lease_ms: int
    wall_ms: int
    monotonic_ms: int | None  # None for a file that has not been stamped yet


class _Reading(NamedTuple):
    now: _Stamp
    ahead_ms: int  # the lease clock less the monotonic one, which is constant between pauses
    paused_ms: int  # as stored
    is_stamped: bool  # whether the file's stamp is recent enough to need no renewal

    @property
    def behind_wall_ms(self) -> int:
        return self.now.wall_ms - self.now.lease_ms

    @property
    def has_jumped(self) -> bool:
        return abs(self.behind_wall_ms - self.paused_ms) > _JUMP_MS


class LeaseClock:
    """Safe to share between threads without a lock: a race can only make it late."""

    def __init__(self, db: Queryable, clock: Clock) -> None:
        self._clock = clock
        self._known: tuple[_Stamp, int] | None = None  # the file's stamp, and `ahead_ms` by it
        # These three are monotonic times. A refused write cannot record its own refusal, so a
        # pause begins in memory.
        self._admitting_at_ms = self._monotonic_ms()
        self._refused_at_ms: int | None = None
        since_ms = schema_meta.read(db).get("refused_since_ms")
        [(_, paused_ms, resumed_at_ms)] = db.execute(_STORED).fetchall()
        if since_ms and since_ms >= resumed_at_ms:
            refused_at_ms = since_ms - paused_ms - self._read(db).ahead_ms
            self._refused_at_ms = min(refused_at_ms, self._monotonic_ms())
        self._saved_at_ms = self._refused_at_ms

    @property
    def is_paused(self) -> bool:
        return self._refused_at_ms is not None

    @property
    def has_unsaved_pause(self) -> bool:
        return self._refused_at_ms not in (None, self._saved_at_ms)

    def now_ms(self, within: Queryable | RowWrite) -> int:
        return self._read(within.tx if isinstance(within, RowWrite) else within).now.lease_ms

    def behind_wall_ms(self, db: Queryable) -> int:
        """What to add to a deadline to get its Unix time."""
        reading = self._read(db)
        # The stored figure is steady, so a deadline reads the same each time.
        return reading.behind_wall_ms if self.is_paused or reading.has_jumped else reading.paused_ms

    def has_unrecorded_jump(self, db: Queryable) -> bool:
        return not self.is_paused and self._read(db).has_jumped

    def saw_admission(self) -> None:
        self._admitting_at_ms = self._monotonic_ms()

    def pause(self, *, since_last_admission: bool = False) -> None:
        if self._refused_at_ms is None:
            now_ms = self._monotonic_ms()
            self._refused_at_ms = self._admitting_at_ms if since_last_admission else now_ms

    def save_pause(self, tx: Transaction) -> Callable[[], None]:
        """Record the pause as a Unix time. Call what this returns once `tx` has committed."""
        if (refused_at_ms := self._refused_at_ms) is not None:
            reading = self._read(tx)
            since_ms = refused_at_ms + reading.ahead_ms + reading.paused_ms
            schema_meta.write(tx, refused_since_ms=since_ms)

        def committed() -> None:
            self._saved_at_ms = refused_at_ms

        return committed

    def record(self, write: RowWrite, *, admitted: bool) -> Callable[[], None]:
        """Bring the file up to date. Call what this returns once `write` has committed.

        `admitted` ends a pause.
        """
        paused = self.is_paused
        if paused and not admitted:
            return lambda: None
        reading = self._read(write.tx)
        now, has_moved = reading.now, paused or reading.has_jumped
        if has_moved:
            if reading.behind_wall_ms != reading.paused_ms:
                moved = {"paused_ms": reading.behind_wall_ms, "resumed_at_ms": now.wall_ms}
                write.put(LEASE_CLOCK, {"id": 1, **moved})
            schema_meta.write(write.tx, refused_since_ms=None)
        if stamps := has_moved or not reading.is_stamped:
            schema_meta.write(write.tx, lease_clock_stamp=" ".join(map(str, now)))

        def committed() -> None:
            if stamps and now.monotonic_ms is not None:
                self._known = now, now.lease_ms - now.monotonic_ms
            if admitted:
                self.saw_admission()
            if paused:
                self._refused_at_ms = self._saved_at_ms = None

        return committed

    def _read(self, db: Queryable) -> _Reading:
        refused_at_ms = self._refused_at_ms
        [(text, paused_ms, resumed_at_ms)] = db.execute(_STORED).fetchall()
        wall_ms, monotonic_ms = round(self._clock.time() * 1000), self._monotonic_ms()
        resumed = _Stamp(resumed_at_ms - paused_ms, resumed_at_ms, None)
        stamp = _Stamp(*map(int, text.split())) if text else resumed
        if (known := self._known) is None or known[0] != stamp:
            lease_ms = stamp.lease_ms + _since(stamp, wall_ms, monotonic_ms)
            self._known = known = stamp, lease_ms - monotonic_ms
        ahead_ms = known[1]
        lease_ms = ahead_ms + (monotonic_ms if refused_at_ms is None else refused_at_ms)
        # Another thread or process may already have made up for a part of this pause.
        now = _Stamp(max(lease_ms, resumed.lease_ms), wall_ms, monotonic_ms)
        is_stamped = bool(text) and now.lease_ms - stamp.lease_ms < _STAMP_EVERY_MS
        return _Reading(now, ahead_ms, paused_ms, is_stamped)

    def _monotonic_ms(self) -> int:
        return round(self._clock.monotonic() * 1000)


def _since(stamp: _Stamp, wall_ms: int, monotonic_ms: int) -> int:
    """The age of a stamp that may be another process's, or from another boot or machine.

    If the clocks disagree, take the shorter time, so that things expire late and never early.
    """
    by_wall = max(0, wall_ms - stamp.wall_ms)
    if stamp.monotonic_ms is None or monotonic_ms < stamp.monotonic_ms:
        return by_wall
    return min(by_wall, monotonic_ms - stamp.monotonic_ms)
