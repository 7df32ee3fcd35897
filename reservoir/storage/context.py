"""What an operation is given to work with: one transaction, and the ledger as it sees it."""

from msgspec import Struct

from reservoir.model import admission
from reservoir.model.limits import Settings
from reservoir.storage.queue.bookmarks import Bookmarks
from reservoir.storage.queue.ledger import Ledger
from reservoir.storage.sqlite.database import Database

STEP_ROWS = 1_000
# A row can change several pages, and on a full disk they must all fit in the WAL as it is.
STEP_ROWS_WHEN_FULL = 128


class View(Struct):
    db: Database
    ledger: Ledger
    settings: Settings
    now: float
    wall_time: float
    bookmarks: Bookmarks


class Write(View):
    """Operations change `ledger` in place; it is saved with the commit."""

    available: int | None  # free disk, in bytes
    stored_ledger: Ledger
    changes_before: int
    # Random, so that ids stay unique where seqs repeat: across files, and after a restore.
    commit_id: int
    disk_promised: int = 0  # to the events admitted so far
    changed: bool = False
    accepted: int = 0
    duplicates: int = 0
    acknowledged: int = 0

    def relatch(self) -> None:
        admission.relatch(self.settings.limits, self.ledger, self.available)

    def unpromised(self) -> int | None:
        return None if self.available is None else max(self.available - self.disk_promised, 0)

    @property
    def is_short(self) -> bool:
        """Whether it is living on the headroom."""
        return bool(self.ledger.headroom_spent) or admission.is_short(self.available)

    @property
    def step_rows(self) -> int:
        return STEP_ROWS_WHEN_FULL if self.is_short else STEP_ROWS

    def under_pressure(self) -> bool:
        """Whether admission is shut for want of disk, so that space matters more than history."""
        self.relatch()
        return bool(self.ledger.disk_latch or self.is_short)
