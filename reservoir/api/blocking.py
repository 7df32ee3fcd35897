"""The reservoir, for threads. How a call reaches the disk is told in `engine/writer.py`."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Self

from reservoir.api import dead_letters, operations, transaction
from reservoir.api.operations import Claimed
from reservoir.api.transaction import Reader, Transaction
from reservoir.engine.engine import Engine
from reservoir.model import batches
from reservoir.model.errors import ReservoirError
from reservoir.model.events import Event, Receipt
from reservoir.model.limits import Limits, Retention
from reservoir.model.snapshot import Snapshot
from reservoir.storage.backup import backup
from reservoir.storage.check import check
from reservoir.storage.clock import Clock
from reservoir.storage.opening import Options
from reservoir.storage.sqlite.database import Durability


class Reservoir:
    """A durable, bounded buffer in one file. Threads may share it; processes open their own."""

    def __init__(self, engine: Engine) -> None:
        """Use `Reservoir.open`."""
        self._engine = engine
        self._writer = engine.writer

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        limits: Limits | None = None,
        retention: Retention | None = None,
        durability: Durability = "full",
        create: bool = True,
        read_only: bool = False,
        owner: str | None = None,
        first_seq: int = 1,
        auto_maintain: bool = True,
        clock: Clock = time,
    ) -> Self:
        """Open the file, or create it. The fields named in `limits` and `retention` are stored.

        With `owner`, a new file is that owner's ordered outbox.
        """
        options = Options(
            limits, retention, durability, create, read_only, owner, first_seq, auto_maintain, clock
        )
        return cls(Engine(path, options))

    def append(
        self,
        value: object,
        *,
        key: str | None = None,
        content_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        wait_seconds: float = 0,
    ) -> Receipt:
        """Store bytes as they are, or any other value as JSON. Returns once it is on disk."""
        try:
            batch = batches.one(value, key, content_type, headers)
            receipts: list[Receipt] = self._writer.perform(batch, wait_seconds)
        except ReservoirError as error:
            self._engine.tally.refused(error)
            raise
        return receipts[0]

    def append_many(
        self,
        values: Iterable[object],
        *,
        key: str | None = None,
        content_type: str | None = None,
        wait_seconds: float = 0,
    ) -> list[Receipt]:
        """Store all of them or none. A `key` covers the whole batch."""
        try:
            batch = batches.many(values, key, content_type)
            wait_seconds = wait_seconds if batch.rows else 0
            receipts: list[Receipt] = self._writer.perform(batch, wait_seconds)
        except ReservoirError as error:
            self._engine.tally.refused(error)
            raise
        return receipts

    def claim(
        self,
        limit: int = 1,
        *,
        lease_seconds: float = 30,
        wait_seconds: float = 0,
        max_bytes: int | None = None,
        ordered: bool = False,
        after: int = 0,
    ) -> list[Event]:
        """Lease the oldest due events. `ordered` stops at the first that is leased or waiting."""
        work = operations.claim(limit, lease_seconds, max_bytes, ordered, after)
        events: list[Event] = self._writer.perform(work, wait_seconds)
        return events

    def ack(self, events: Claimed) -> int:
        """Mark claimed events delivered, which releases their quota. Returns how many changed."""
        return int(self._writer.perform(operations.ack(events)))

    def retry(self, events: Claimed, *, delay_seconds: float = 0, error: object = None) -> int:
        """Hand claimed events back, to be claimed again after the delay."""
        return int(self._writer.perform(operations.retry(events, delay_seconds, error)))

    def dead_letter(self, events: Claimed, *, error: object = None) -> int:
        """Set claimed events aside, until they are redriven or purged."""
        return int(self._writer.perform(operations.dead_letter(events, error)))

    def extend(self, events: Claimed, *, lease_seconds: float = 30) -> int:
        """Make the leases end that long from now."""
        return int(self._writer.perform(operations.extend(events, lease_seconds)))

    def events(
        self,
        *,
        state: str | None = None,
        after: int = 0,
        limit: int = 100,
        max_bytes: int | None = None,
    ) -> list[Event]:
        """Look at events in order of seq, without claiming them."""
        return self._engine.look(operations.events(state, after, limit, max_bytes))

    def redrive(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        """Make dead letters pending again. `seqs` move all or none; `all` moves as many as fit."""
        return dead_letters.redrive(self._writer, dead_letters.selection(seqs, all))

    def purge(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        """Delete dead letters for good."""
        return dead_letters.purge(self._writer, dead_letters.selection(seqs, all))

    def transaction(self, *, draining: bool = False) -> AbstractContextManager[Transaction]:
        """One commit for your own tables and your events. Other writers wait, so keep it short."""
        return transaction.transaction(self._engine, draining=draining)

    def read(self) -> AbstractContextManager[Reader]:
        """One unchanging view for your own queries. It blocks no writer."""
        return transaction.read(self._engine)

    def snapshot(self) -> Snapshot:
        return self._engine.snapshot()

    def maintain(self) -> bool:
        """Do one short step of maintenance, as the background thread does. True if more is due."""
        return self._engine.maintenance.step()

    def check(self) -> list[str]:
        """Verify the whole file and recount its totals. Returns the problems; changes nothing."""
        return self._engine.look(check)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Write a consistent copy to a new file, while writes go on."""
        backup(self._engine.store, path)

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
