"""The queue's methods, for threads. How a call reaches the disk is told in `engine/writer.py`."""

from collections.abc import Iterable, Mapping
from typing import Unpack

from reservoir.api import dead_letters, operations
from reservoir.api.consuming import ConsumeOptions, Handler
from reservoir.api.operations import Claimed
from reservoir.engine.engine import Engine
from reservoir.model import batches
from reservoir.model.errors import ReservoirError
from reservoir.model.events import Event, Receipt
from reservoir.model.snapshot import StreamSnapshot


class Queue:
    """What a `Stream` does, and a `Reservoir` does for the stream `default`.

    An event knows its stream, so any of them can settle it.
    """

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._name = name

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
            batch = batches.one(self._name, value, key, content_type, headers)
            receipts: list[Receipt] = self._engine.writer.perform(batch, wait_seconds)
        except ReservoirError as error:
            self._engine.tally.refused(error, self._name)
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
            batch = batches.many(self._name, values, key, content_type)
            wait_seconds = wait_seconds if batch.rows else 0
            receipts: list[Receipt] = self._engine.writer.perform(batch, wait_seconds)
        except ReservoirError as error:
            self._engine.tally.refused(error, self._name)
            raise
        return receipts

    def consume(self, handler: Handler, **options: Unpack[ConsumeOptions]) -> None:
        """Call `handler` with each event, and acknowledge the event if it returns.

        It goes on until Ctrl-C, SIGTERM or `close()`, and lets the calls under way finish.
        """
        from reservoir.forward import worker  # not above, since the forwarder is built on this

        try:
            worker.run_blocking(self._engine, self._name, handler, options)
        finally:
            if self._engine.consumers.close_is_owed:
                self._close_handle()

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
        work = operations.claim(self._name, limit, lease_seconds, max_bytes, ordered, after)
        events: list[Event] = self._engine.writer.perform(work, wait_seconds, self._name)
        return events

    def ack(self, events: Claimed) -> int:
        """Mark claimed events delivered, which releases their quota. Returns how many changed."""
        return int(self._engine.writer.perform(operations.ack(events)))

    def retry(self, events: Claimed, *, delay_seconds: float = 0, error: object = None) -> int:
        """Hand claimed events back, to be claimed again after the delay."""
        return int(self._engine.writer.perform(operations.retry(events, delay_seconds, error)))

    def dead_letter(self, events: Claimed, *, error: object = None) -> int:
        """Set claimed events aside, until they are redriven or purged."""
        return int(self._engine.writer.perform(operations.dead_letter(events, error)))

    def extend(self, events: Claimed, *, lease_seconds: float = 30) -> int:
        """Make the leases end that long from now."""
        return int(self._engine.writer.perform(operations.extend(events, lease_seconds)))

    def events(
        self,
        *,
        state: str | None = None,
        after: int = 0,
        limit: int = 100,
        max_bytes: int | None = None,
    ) -> list[Event]:
        """Look at events in order of seq, without claiming them."""
        return self._engine.look(operations.events(self._name, state, after, limit, max_bytes))

    def redrive(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        """Make dead letters pending again. `seqs` move all or none; `all` moves as many as fit."""
        return dead_letters.redrive(
            self._engine.writer, self._name, dead_letters.selection(seqs, all)
        )

    def purge(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        """Delete dead letters for good."""
        return dead_letters.purge(
            self._engine.writer, self._name, dead_letters.selection(seqs, all)
        )

    def _close_handle(self) -> None:
        if self._engine.consumers.stop():
            self._engine.close()


class Stream(Queue):
    """A named queue in the file, from `Reservoir.stream`. It lasts as long as that handle."""

    @property
    def name(self) -> str:
        return self._name

    def snapshot(self) -> StreamSnapshot:
        return self._engine.stream_snapshot(self._name)
