"""How a server runs its accounts."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from ars_adapter.alarm.epochs import require_new
from ars_adapter.model.settings import ACCOUNT_NAME, DAY_SECONDS, ArsSettings, ResidentWindow
from ars_adapter.objects import Location, open_objects
from ars_adapter.objects.layout import Layout
from ars_adapter.store import ArsStore
from reservoir import Clock, Limits

_SUFFIX = ".db"


def database_path(data: Path, account: str) -> Path:
    return data / f"{account}{_SUFFIX}"


def accounts_on_disk(data: Path) -> set[str]:
    stems = (path.stem for path in data.iterdir() if path.suffix == _SUFFIX)
    return set(filter(ACCOUNT_NAME.fullmatch, stems))


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    data: Path
    objects: Location
    alarm_interval_seconds: float = 5.0
    verify_interval_seconds: float | None = 7 * DAY_SECONDS
    # How often an account that is closed and fully mirrored is opened for a pass.
    rest_seconds: float = 900.0
    # A pass that makes no progress for this long counts as failing.
    stuck_seconds: float = 60.0
    # Stopping leaves the rest unmirrored once the mirror has made no progress for this long.
    stop_patience_seconds: float = 15.0
    # How long a call waits for one of the `max_open_accounts`, before it is refused.
    slot_wait_seconds: float = 20.0
    max_accounts: int = 1000
    max_open_accounts: int = 32
    retention: ResidentWindow = field(default_factory=ResidentWindow)
    store: ArsSettings = field(default_factory=ArsSettings)
    limits: Limits | None = None
    clock: Clock = time

    def open(self, account: str, *, create: bool) -> ArsStore:
        path = database_path(self.data, account)
        if create and not path.exists():
            # An empty file, made during an outage, would answer reads and be in a restore's way.
            require_new(Layout(open_objects(self.objects), account))
        return ArsStore.open(
            path,
            account=account,
            objects=self.objects,
            retention=self.retention,
            limits=self.limits,
            settings=self.store,
            create=create,
            clock=self.clock,
        )
