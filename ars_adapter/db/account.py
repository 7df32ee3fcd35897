"""One account's database and objects: the state that tools, the alarm and an import share."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ars_adapter.db import schema_meta
from ars_adapter.db.lease_clock import LeaseClock
from ars_adapter.db.queries import scalar
from ars_adapter.db.reading import Records
from ars_adapter.db.writing import RowWrite
from ars_adapter.model.errors import Fenced, ObjectsUnreachable
from ars_adapter.model.settings import ArsSettings, ResidentWindow
from ars_adapter.objects.layout import Layout
from reservoir import CapacityRefused, Clock, Reservoir, Retention, StorageFailed

OWNER = "ars"
# An acknowledged change is in the object store, so keeping it here would only grow the file.
OUTBOX_RETENTION = Retention(delivered=0, max_delivered_bytes=0)
NOT_KNOWN_TO_BE_NEW = "an empty database takes no writes until the objects show that it is new"


@dataclass(eq=False, repr=False)
class Account:
    path: Path
    reservoir: Reservoir
    objects: Layout
    window: ResidentWindow
    settings: ArsSettings
    clock: Clock

    def __post_init__(self) -> None:
        self.records = Records(self.reservoir, self.objects)
        self.next_write = threading.Event()  # set and replaced by each write that changes a row
        schema_meta.prepare_database(self.reservoir, self.objects.account)
        with self.reservoir.read() as db:
            self.lease_clock = LeaseClock(db, self.clock)
            # An empty database may be a new account, or a lost one on a new disk. Only the objects
            # can say which, and writes that are taken before then could never be mirrored.
            self.may_be_lost = not db.last_seq and not schema_meta.read(db)["epoch"]

    def now_ms(self) -> int:
        return round(self.clock.time() * 1000)

    def meta(self) -> dict[str, Any]:
        with self.reservoir.read() as db:
            return schema_meta.read(db)

    def note(self, **values: int | str | None) -> None:
        with self.reservoir.transaction(draining=True) as tx:
            schema_meta.write(tx, **values)

    def last_seq(self) -> int:
        with self.reservoir.read() as db:
            return db.last_seq

    @contextmanager
    def write(self, provenance: Mapping[str, Any], *, draining: bool = False) -> Iterator[RowWrite]:
        """Commit rows together with their change events. If the outbox refuses, nothing is kept."""
        try:
            with self.reservoir.transaction(draining=draining) as tx:
                if why := scalar(tx, "SELECT value FROM schema_meta WHERE name = 'fenced'"):
                    raise Fenced(why)
                if self.may_be_lost and not tx.last_seq:
                    raise ObjectsUnreachable(self.objects.epoch_key(1), NOT_KNOWN_TO_BE_NEW)
                limit = self.settings.max_body_bytes
                write = RowWrite(tx, self.objects, provenance, self.now_ms(), limit)
                yield write
                if write.events:
                    # A draining write gets in while others are refused, so it ends no pause.
                    committed = self.lease_clock.record(write, admitted=not draining)
                write.submit(draining=draining)
        except (CapacityRefused, StorageFailed):
            self.lease_clock.pause()
            raise
        if write.events:
            committed()
            written, self.next_write = self.next_write, threading.Event()
            written.set()

    def save_pause(self) -> None:
        """Record since when writes have been refused, so that a restart keeps the clock paused."""
        if self.lease_clock.has_unsaved_pause:
            with self.reservoir.transaction(draining=True) as tx:
                committed = self.lease_clock.save_pause(tx)
            committed()
