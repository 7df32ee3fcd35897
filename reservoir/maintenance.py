"""Upkeep in bounded steps, and the thread that runs them for a program that never asks."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from reservoir import report
from reservoir.errors import ReservoirClosed, StorageFailed
from reservoir.storage import claims, keys, retention, space
from reservoir.storage.database import BUSY_SECONDS
from reservoir.storage.store import Store
from reservoir.storage.work import Write
from reservoir.tally import Tally

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0
# In the background it gives way to other writers, and tries again next time.
_BACKGROUND_WAIT_SECONDS = 0.25


class Maintenance:
    def __init__(
        self,
        store: Store,
        tally: Tally,
        turn: Callable[[float], AbstractContextManager[None]],
        committed: Callable[[Write], None],
    ) -> None:
        self._store = store
        self._tally = tally
        self._turn = turn
        self._committed = committed
        self._stopped = threading.Event()
        # A transaction each, so that appends get in between and each fits a full disk's WAL.
        self._chores: list[Callable[[Write], bool]] = [
            self._take_stock,
            claims.release_due,
            retention.prune_delivered,
            retention.purge_old_dead_letters,
            retention.expire_pending,
            keys.Sweep().step,
            space.reclaim,
        ]

    def start(self, *, in_background: bool) -> None:
        try:
            self._attempt(self._store.tend_files, BUSY_SECONDS)
            self._attempt(self._store.secure_recovered, BUSY_SECONDS)
        except StorageFailed as error:
            self._tally.failed(error)
            if error.reason not in ("storage_full", "storage_busy"):
                raise
        if in_background:
            arguments = (weakref.ref(self), self._stopped)
            threading.Thread(
                target=_keep_up, args=arguments, name="reservoir-maintenance", daemon=True
            ).start()

    def stop(self) -> None:
        self._stopped.set()

    def step(self, *, in_background: bool = False) -> bool:
        """Returns whether more is due. A chore that fails does not hold up the others."""
        wait_seconds = _BACKGROUND_WAIT_SECONDS if in_background else BUSY_SECONDS
        jobs: list[Callable[[], bool | None]] = [partial(self._commit, c) for c in self._chores]
        jobs.append(self._store.tend_files)
        more = False
        failure: StorageFailed | None = None
        for job in jobs:
            try:
                more |= bool(self._attempt(job, wait_seconds))
            except StorageFailed as error:
                if error.reason == "storage_busy":
                    if in_background:
                        return False
                    failure = error
                    break
                failure = failure if failure and error.reason != "storage_corrupt" else error
        if failure:
            self._tally.failed(failure)
        with self._store.read() as view:
            available = self._store.headroom.disk().available
            self._tally.log_posture(report.posture(view, available, self._tally))
        if failure:
            raise failure
        return more

    def _attempt(self, job: Callable[[], bool | None], wait_seconds: float) -> bool | None:
        with self._turn(wait_seconds), self._store.db.impatient(wait_seconds):
            return job()

    def _commit(self, chore: Callable[[Write], bool]) -> bool:
        more, write = self._store.drain(chore)
        self._committed(write)
        return more

    def _take_stock(self, write: Write) -> bool:
        """Move the latches, and after a failure write something to see if storage works again."""
        write.relatch()
        write.changed = self._tally.failure is not None and not self._tally.damage
        return False


def _keep_up(reference: weakref.ref[Maintenance], stopped: threading.Event) -> None:
    """Holds the reservoir weakly, so that one that is never closed can still be collected."""
    rest_seconds = INTERVAL_SECONDS
    while not stopped.wait(rest_seconds) and (maintenance := reference()):
        started = time.monotonic()
        try:
            more = maintenance.step(in_background=True)
        except ReservoirClosed:
            return
        except StorageFailed:
            more = False  # counted, logged, and shown in the snapshot
        except Exception:
            log.exception("maintenance failed")
            more = False
        del maintenance
        # While there is a lot to do, it takes at most half of the time.
        rest_seconds = time.monotonic() - started if more else INTERVAL_SECONDS
