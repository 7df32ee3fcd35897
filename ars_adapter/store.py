"""`ArsStore`, the public face of one account: its tools, its alarm, its status and its verify."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ars_adapter.alarm import epochs
from ars_adapter.alarm.passes import Alarm, AlarmReport
from ars_adapter.db.account import OUTBOX_RETENTION, OWNER, Account
from ars_adapter.db.status import ArsStatus, status_of
from ars_adapter.model.enforcers import MAX_ROW_BYTES
from ars_adapter.model.errors import Fenced, ObjectsUnreachable
from ars_adapter.model.progress import Progress, no_progress
from ars_adapter.model.settings import ArsSettings, ResidentWindow, check_account
from ars_adapter.nouns import registry
from ars_adapter.nouns.board import Board, Workstreams
from ars_adapter.nouns.driver import DriverFlights, DriverKv
from ars_adapter.nouns.leases import Leases
from ars_adapter.nouns.log import Log
from ars_adapter.nouns.members import Members
from ars_adapter.nouns.runs import Runs
from ars_adapter.nouns.sessions import Sessions
from ars_adapter.objects import Location, open_objects
from ars_adapter.objects.layout import Layout
from ars_adapter.recovery.unmirrored import unmirrored
from ars_adapter.recovery.verifying import VerifyReport, can_be_restored, verify_store
from reservoir import Clock, InvalidRequest, Limits, Reservoir, ReservoirClosed, StorageFailed

log = logging.getLogger(__name__)


class ArsStore:
    """Safe to share between threads. Nothing reaches the objects until `alarm` is called."""

    def __init__(self, account: Account) -> None:
        """Use `ArsStore.open`."""
        self._account = account
        self._alarm = Alarm(account)
        self.sessions = Sessions(account)
        self.leases = Leases(account)
        self.board = Board(account)
        self.workstreams = Workstreams(account)
        self.runs = Runs(account)
        self.log = Log(account)
        self.members = Members(account)
        self.driver_flights = DriverFlights(account)
        self.driver_kv = DriverKv(account)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        account: str,
        objects: Location,
        retention: ResidentWindow | None = None,
        limits: Limits | None = None,
        settings: ArsSettings | None = None,
        create: bool = True,
        clock: Clock = time,
    ) -> Self:
        """Open the account's database, or make it. This works while the objects are down.

        A new database takes writes once the objects have shown that the account is new: at once
        if they answer now, and otherwise after the first alarm that reaches them.

        `limits` bound the changes that are not mirrored yet, and are stored in the file.
        """
        layout = Layout(open_objects(objects), check_account(account))
        if retention is not None and not isinstance(retention, ResidentWindow):
            raise InvalidRequest("retention must be a ResidentWindow")
        if limits and limits.max_event_bytes is not None and limits.max_event_bytes < MAX_ROW_BYTES:
            raise InvalidRequest(f"max_event_bytes must be at least {MAX_ROW_BYTES}, the row cap")
        file = Path(path).absolute()
        is_made = create and not file.exists()
        is_new = is_made and _is_known_to_be_new(layout)
        reservoir = Reservoir.open(
            file, owner=OWNER, limits=limits, retention=OUTBOX_RETENTION, create=create, clock=clock
        )
        try:
            window = retention or ResidentWindow()
            opened = Account(file, reservoir, layout, window, settings or ArsSettings(), clock)
            if opened.may_be_lost and not is_made:
                with suppress(Fenced):  # The first alarm finds the same, and fences the file.
                    is_new = _is_known_to_be_new(layout)
            if is_new:
                opened.may_be_lost = False
            return cls(opened)
        except BaseException:
            reservoir.close()
            raise

    def call(self, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Run a tool by its name in `TOOLS`."""
        return registry.call(self._account, tool, arguments)

    def alarm(
        self, *, full: bool = False, afresh: bool = False, progress: Progress = no_progress
    ) -> AlarmReport:
        """One pass of expiry, mirror, rotation, snapshot and collection. It is safe to repeat.

        `full` takes a snapshot now. `afresh` also accepts an object store that has none of this
        account's objects, which is otherwise an error. Use it when they are lost for good.
        """
        return self._alarm.run(progress, full=full or afresh, afresh=afresh)

    def verify(self, *, progress: Progress = no_progress) -> VerifyReport:
        """Mirror what is pending, check every object, and compare a trial restore with the file."""
        return verify_store(self._account, self._alarm, progress)

    def hand_over(self, *, progress: Progress = no_progress) -> int:
        """Stop the account's writes in every process, mirror the rest, and mark that as complete.

        A restore elsewhere then loses nothing. Returns the number of the last change. It is safe
        to repeat, and if it fails after writes have stopped, the next alarm finishes it.
        """
        return self._alarm.hand_over(progress, lambda: can_be_restored(self._account, progress))

    def unmirrored(self) -> Iterator[dict[str, Any]]:
        """Each change that is not known to be in the objects, oldest first, with its bodies."""
        return unmirrored(self._account)

    def status(self) -> ArsStatus:
        return status_of(self._account, self._alarm.succeeded_at_ms)

    def close(self) -> None:
        """Changes that are not mirrored yet stay in the file, for the next alarm."""
        try:
            with suppress(ReservoirClosed):
                self._account.save_pause()
        except StorageFailed as error:
            log.warning("could not record since when writes have been refused: %s", error)
        finally:
            self._account.reservoir.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_known_to_be_new(objects: Layout) -> bool:
    """False if the objects are down. Raises `Fenced` if they hold the account already."""
    try:
        epochs.require_new(objects)
    except ObjectsUnreachable:
        return False
    return True
