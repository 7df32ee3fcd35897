"""What an operation is given to work with: one transaction, and the ledger as it sees it."""

from msgspec import Struct

from reservoir import admission
from reservoir.limits import Settings
from reservoir.storage.database import Database
from reservoir.storage.ledger import Ledger


class View(Struct):
    db: Database
    ledger: Ledger
    settings: Settings
    now: float
    wall_time: float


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
        return admission.is_short(self.available)

    def under_pressure(self) -> bool:
        """Whether admission is shut for want of disk, so that space matters more than history."""
        self.relatch()
        return bool(self.ledger.disk_latch or self.ledger.headroom_spent or self.is_short)
