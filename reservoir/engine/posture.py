"""The posture: whether producers are being admitted and, if not, why.

The reason is the first of these that applies:

    the file is damaged, deleted or replaced    until it is opened again
    a request was refused for want of room      until it would fit, or 10 s pass with no refusal
    even the smallest event would be refused    until it would be admitted
    storage has failed                          until a commit succeeds

The posture only reports what `admission` decides. Damage is the exception: the writer asks for it
here, and then fails every append.
"""

import logging
import math
import time
from copy import copy

from reservoir.engine.tally import Tally
from reservoir.model import admission
from reservoir.model.errors import ReservoirError, StorageFailed
from reservoir.storage.context import View
from reservoir.storage.store import Store

log = logging.getLogger("reservoir")

_CHECK_FILES_SECONDS = 0.25
# A full reservoir that drains slowly opens and shuts all the time, so it is logged only this often.
_LOG_REOPENING_SECONDS = 30.0


class Posture:
    def __init__(self, store: Store, tally: Tally) -> None:
        self._store = store
        self._tally = tally
        self._damage: StorageFailed | None = None
        self._check_files_at = math.inf if store.read_only else 0.0
        self._logged: str | None = None
        self._reopening_logged_at = -math.inf
        self.failure: StorageFailed | None = None

    def damage(self) -> StorageFailed | None:
        """Writers ask before each append, so a deleted file is noticed however busy they are."""
        if time.monotonic() >= self._check_files_at and not self._damage:
            self._check_files_at = time.monotonic() + _CHECK_FILES_SECONDS
            try:
                self._store.check_files()
            except StorageFailed as error:
                self.failed(error)
        return self._damage

    def refusal(self, view: View, available: int | None) -> ReservoirError | None:
        """The reason that producers are refused, or None if they are admitted."""
        limits, peers = view.settings.limits, self._store.peers
        admission.relatch(limits, view.ledger, available)
        rows, size = peers.refused(view.now) or (1, 1)
        return (
            self.damage()
            or admission.refusal(limits, view.ledger, available, rows, max(size, 1))
            or self.failure
            # A read-only handle has no writes of its own, so it asks those that do write.
            or (peers.failure(view.now) if self._store.read_only else None)
        )

    def failed(self, error: StorageFailed) -> None:
        """Storage has failed in a way that keeps producers out."""
        self._tally.failed(error)
        # A copy, since the original's traceback would keep its caller's events alive.
        self.failure = copy(error)
        if error.reason == "storage_corrupt":
            self._damage = self._damage or self.failure
        self._tell_peers()
        if self._logged is None:
            self._log_refusing(error)

    def refused(self, refusal: ReservoirError) -> None:
        """Admission has said that there is no room now."""
        if isinstance(refusal, StorageFailed):
            self._tally.failed(refusal)
        if self._logged is None:
            self._log_refusing(refusal)

    def storage_worked(self, now: float) -> None:
        """A commit has succeeded, which ends any earlier failure, except for damage."""
        peers = self._store.peers
        if self.failure:
            self.failure = None
            if not self._damage:
                peers.forget_failure()
        elif (other := peers.failure(now)) and other.reason != "storage_corrupt":
            peers.forget_failure()  # another process reported it, and that process may be gone

    def review(self) -> None:
        """Bring the log and other processes up to date. Maintenance calls this."""
        with self._store.read() as view:
            refusal = self.refusal(view, self._store.headroom.disk().available)
        self._tell_peers()
        if refusal:
            if refusal.reason != self._logged:
                self._log_refusing(refusal)
        elif self._logged and view.now >= self._reopening_logged_at + _LOG_REOPENING_SECONDS:
            self._logged, self._reopening_logged_at = None, view.now
            log.info("admitting new events again")

    def _log_refusing(self, refusal: ReservoirError) -> None:
        self._logged = refusal.reason
        log.warning("refusing new events: %s. %s", refusal, refusal.action)

    def _tell_peers(self) -> None:
        if (failure := self._damage or self.failure) and not self._store.read_only:
            self._store.peers.note_failure(self._store.now(), failure.reason)
