"""The posture: whether a stream's producers are being admitted and, if not, why.

The reason is the first of these that applies:

    the file is damaged, deleted or replaced    until it is opened again, whichever handle found it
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
from reservoir.model.streams import DEFAULT
from reservoir.model.usage import Usage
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
        # By stream: the log's latest reason for refusing, and when it last told of a reopening.
        self._logged: dict[str, str] = {}
        self.refusing_since: dict[str, float] = {}  # by the reservoir's own clock
        self._reopening_logged_at: dict[str, float] = {}
        self.failure: StorageFailed | None = None

    def damage(self) -> StorageFailed | None:
        """Writers ask before each append, so a deleted file is noticed however busy they are."""
        if time.monotonic() >= self._check_files_at and not self._damage:
            self._check_files_at = time.monotonic() + _CHECK_FILES_SECONDS
            try:
                self._store.check_files()
            except StorageFailed as error:
                self.failed(error)
        return self._damage or self._store.peers.damage()

    def refusal(self, view: View, stream: Usage, available: int | None) -> ReservoirError | None:
        """The reason that producers are refused, or None if they are admitted."""
        books, peers = view.books, self._store.peers
        family = books.family(books.stream(stream.terms.own.copy_of or stream.name))
        admission.relatch_disk(view.settings.limits, view.ledger, available)
        return (
            self.damage()
            or admission.refusal(family, view.ledger, available, *self._wanted(view, stream))
            or self.failure
            # A read-only handle has no writes of its own, so it asks those that do write.
            or (peers.failure(view.now) if self._store.read_only else None)
        )

    def drain_to(self, view: View, stream: Usage, refusal: ReservoirError | None) -> dict[str, int]:
        if refusal is None or refusal.stream is None:
            return {}
        full = view.books.stream(refusal.stream)
        return admission.drain_to(full, refusal, *self._wanted(view, stream))

    def _wanted(self, view: View, stream: Usage) -> tuple[int, int]:
        """The rows and bytes that must fit: a request's that was just refused, or the fewest."""
        original = view.books.stream(stream.terms.own.copy_of or stream.name)
        rows, size = self._store.peers.refused(original.number, view.now) or (1, 1)
        return rows, max(size, 1)

    def failed(self, error: StorageFailed) -> None:
        """Storage has failed in a way that keeps producers out."""
        self._tally.failed(error)
        # A copy, since the original's traceback would keep its caller's events alive.
        self.failure = copy(error)
        if error.reason == "storage_corrupt":
            self._damage = self._damage or self.failure
        self._tell_peers()
        if DEFAULT not in self._logged:
            self._log_refusing(DEFAULT, error)

    def checked(self, damage: StorageFailed | None) -> None:
        """A check has read the whole file, and this is what it makes of its structure."""
        if damage:
            self.failed(damage)
        elif not self._damage:
            self._store.peers.note_damage(False)

    def refused(self, stream: str, refusal: ReservoirError) -> None:
        """Admission has said that there is no room now."""
        if isinstance(refusal, StorageFailed):
            self._tally.failed(refusal)
        if stream not in self._logged:
            self._log_refusing(stream, refusal)
        elif stream not in self.refusing_since:
            self.refusing_since[stream] = self._store.now()

    def storage_worked(self, now: float) -> None:
        """A commit has succeeded, which ends any earlier failure, except for damage."""
        peers = self._store.peers
        # Another process may have reported one, and be gone.
        if self.failure or peers.failure(now):
            self.failure = None
            peers.forget_failure()

    def review(self) -> None:
        """Bring the log and other processes up to date. Maintenance calls this."""
        available = self._store.headroom.disk().available
        with self._store.read() as view:
            # The log speaks of another stream only once something has been refused there.
            streams = view.books.streams
            names = streams.keys() & {DEFAULT, *self._logged}
            refusals = {name: self.refusal(view, streams[name], available) for name in names}
        self._tell_peers()
        for name, refusal in refusals.items():
            reopened_at = self._reopening_logged_at.get(name, -math.inf)
            if refusal:
                self.refusing_since.setdefault(name, view.now)
                if refusal.reason != self._logged.get(name):
                    self._log_refusing(name, refusal)
                continue
            self.refusing_since.pop(name, None)
            if view.now >= reopened_at + _LOG_REOPENING_SECONDS and name in self._logged:
                self._logged.pop(name, "")
                self._reopening_logged_at[name] = view.now
                log.info("admitting new events%s again", _to(name))

    def _log_refusing(self, stream: str, refusal: ReservoirError) -> None:
        self._logged[stream] = refusal.reason
        self.refusing_since.setdefault(stream, self._store.now())
        log.warning("refusing new events%s: %s. %s", _to(stream), refusal, refusal.action)

    def _tell_peers(self) -> None:
        if self._damage:
            self._store.peers.note_damage(True)
        elif self.failure and not self._store.read_only:
            self._store.peers.note_failure(self._store.now(), self.failure.reason)


def _to(stream: str) -> str:
    return "" if stream == DEFAULT else f" to {stream}"
