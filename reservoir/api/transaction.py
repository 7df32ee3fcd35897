"""A caller's own tables and its events, in one commit that no other caller shares.

A `draining` transaction is for work that empties the reservoir. It may use a full disk's headroom,
and has an `Allowance` of events that it may append while admission is shut.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from typing import TypeVar, cast

import apsw

from reservoir.api import operations
from reservoir.api.operations import Claimed
from reservoir.engine.engine import Engine
from reservoir.interrupts import interrupt_safe
from reservoir.model import admission, batches
from reservoir.model.batches import Batch
from reservoir.model.errors import InvalidRequest, ReservoirError, StorageFailed
from reservoir.model.events import Receipt
from reservoir.model.streams import DEFAULT, checked_name
from reservoir.storage.context import View, Write
from reservoir.storage.queue import ingest
from reservoir.storage.space import last_pages
from reservoir.storage.sqlite.callers_sql import Params, Rows

T = TypeVar("T")


class Reader:
    """One unchanging view of the file, from `Reservoir.read()`."""

    def __init__(self, engine: Engine, view: View) -> None:
        self._engine = engine
        self._store = engine.store  # a forked child's engine has another
        self._view = view
        self._ledger = view.ledger
        self._ended = False

    @property
    def last_seq(self) -> int:
        """The highest seq given out, as this view sees it."""
        return self._ledger.next_seq - 1

    def execute(self, sql: str, params: Params = ()) -> Rows:
        db = self._view.db
        try:
            return self._use(lambda: db.callers_sql.execute(db, sql, params))
        except StorageFailed as error:
            self._sql_failed(error)
            raise

    def _sql_failed(self, error: StorageFailed) -> None:
        self._engine.failed_aside(error)

    def _use(self, action: Callable[[], T]) -> T:
        self._store.check_not_forked()
        if self._ended:
            raise InvalidRequest("this transaction has ended; use it inside its `with` block")
        return action()


class Transaction(Reader):
    """From `Reservoir.transaction()`. Its receipts are void unless the block ends cleanly."""

    def __init__(self, engine: Engine, write: Write, *, draining: bool) -> None:
        super().__init__(engine, write)
        self._write = write
        self._allowance = admission.Allowance() if draining else None
        self._fatal_error: ReservoirError | None = None
        # By stream: its pending rows and bytes before the block, and the last refusal with the rows
        # and bytes that the whole block needed then.
        self._before: dict[str, tuple[int, int]] = {}
        self._refusals: dict[str, tuple[ReservoirError, int, int]] = {}

    def append(
        self,
        value: object,
        *,
        key: str | None = None,
        content_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        stream: str = DEFAULT,
    ) -> Receipt:
        return self._append(stream, batches.one, value, key, content_type, headers)[0]

    def append_many(
        self,
        values: Iterable[object],
        *,
        key: str | None = None,
        content_type: str | None = None,
        stream: str = DEFAULT,
    ) -> list[Receipt]:
        return self._append(stream, batches.many, values, key, content_type)

    def ack(self, events: Claimed) -> int:
        work = operations.ack(events)
        for stream, _ in work.leases:
            self._note_usage(stream)
        return cast(int, self._use(lambda: work(self._write)))  # an ack is never refused room

    def _append(self, stream: str, measure: Callable[..., Batch], *args: object) -> list[Receipt]:
        self._note_usage(checked_name(stream))
        try:
            batch = measure(stream, *args)
            if damage := self._engine.posture.damage():
                raise copy(damage)
            if batch.may_compress:
                self._engine.writer.compress(batch)
            (outcome,) = self._use(lambda: ingest.append(self._write, [batch], self._allowance))
            if isinstance(outcome, ReservoirError):
                self._remember(outcome, batch)
                raise outcome
        except ReservoirError as error:
            self._engine.tally.refused(error, stream)
            raise
        return outcome

    def _note_usage(self, name: str) -> None:
        if name not in self._before and (stream := self._write.books.streams.get(name)):
            self._before[name] = stream.pending_rows, stream.pending_bytes

    def _remember(self, refusal: ReservoirError, batch: Batch) -> None:
        if refusal.retryable:
            now, (rows, size) = self._write.books.stream(batch.stream), self._before[batch.stream]
            self._refusals[batch.stream] = (
                refusal,
                max(now.pending_rows - rows + len(batch.sizes), 0),
                max(now.pending_bytes - size + sum(batch.sizes), 0),
            )
            self._engine.posture.refused(batch.stream, refusal)

    def _use(self, action: Callable[[], T]) -> T:
        """A caller may catch a refusal and go on. After any other failure, nothing may commit."""
        if self._fatal_error and not self._ended:
            raise copy(self._fatal_error)
        try:
            return super()._use(action)
        except apsw.Error as error:
            self._fatal_error = self._write.db.failure(error)
            raise self._fatal_error from error
        except ReservoirError as error:
            if not self._ended and (isinstance(error, StorageFailed) or not self._is_open()):
                self._fatal_error = error
            raise
        except BaseException:
            self._fatal_error = InvalidRequest(
                "the transaction was interrupted midway, and cannot commit"
            )
            raise

    def _sql_failed(self, error: StorageFailed) -> None:
        """Nothing to record yet: `_after_rollback` tells the posture, once the block has ended."""

    def _is_open(self) -> bool:
        self._store.check_not_forked()
        return self._write.db.in_transaction

    def _check_committable(self) -> None:
        write = self._write
        self._use(lambda: write.db.callers_sql.check_foreign_keys(write.db))
        changed = write.db.total_changes() != write.changes_before
        # Admission has checked the events, but not the caller's own writes. On a full disk, only a
        # draining transaction may make those.
        full = admission.no_room(write.ledger, write.available, 0)
        if full and changed and not self._allowance:
            raise full
        must_last = write.has_accepted or (changed and not self._allowance)
        if must_last and (damage := self._engine.posture.damage()):
            raise copy(damage)


@interrupt_safe
def read(engine: Engine) -> Generator[Reader, None, None]:
    with engine.store.read() as view:
        reader = Reader(engine, view)
        try:
            yield reader
        finally:
            reader._ended = True


@interrupt_safe
def transaction(engine: Engine, *, draining: bool) -> Generator[Transaction, None, None]:
    engine.store.check_writable()
    store = engine.store
    tx: Transaction | None = None
    with engine.writer.turn():
        try:
            with _reporting_failures(engine, draining):
                write = store.begin(draining=draining)
                free_pages = last_pages.free_pages(write) if draining and write.disk_is_full else 0
            tx = Transaction(engine, write, draining=draining)
            yield tx
            tx._check_committable()
            with _reporting_failures(engine, draining):
                last_pages.check_transaction(write, free_pages)
                store.commit(write)
        except BaseException:
            store.check_not_forked()
            store.rollback()
            if tx:
                _after_rollback(engine, tx, draining)
            raise
        finally:
            if tx:
                tx._ended = True
                # Later writes change this ledger in place, and `tx.last_seq` must not follow.
                tx._ledger = copy(tx._ledger)
        engine.writer.committed(write)


@contextmanager
def _reporting_failures(engine: Engine, draining: bool) -> Iterator[None]:
    try:
        try:
            yield
        except apsw.Error as error:
            raise engine.store.db.failure(error) from error
    except StorageFailed as error:
        engine.store.rollback()
        _failed(engine, error, draining)
        raise


def _failed(engine: Engine, error: StorageFailed, draining: bool) -> None:
    engine.posture.failed(error)
    if draining and error.reason == "storage_full":
        engine.store.give_way()  # so that there is room if the caller tries again


def _after_rollback(engine: Engine, tx: Transaction, draining: bool) -> None:
    if isinstance(tx._fatal_error, StorageFailed):
        _failed(engine, tx._fatal_error, draining)
    elif tx._refusals:
        for name, (_, rows, size) in tx._refusals.items():
            stream = tx._write.books.stream(name)
            # A block too large even for an empty reservoir is no sign that this one is full.
            if not admission.exceeds_whole_quota(stream.terms, rows, size):
                engine.store.peers.note_refusal(stream.number, tx._write.now, rows, size)

        def latch(write: Write) -> None:
            write.relatch_disk()
            for refusal, _, _ in tx._refusals.values():
                ingest.latch(write, refusal)

        # The rollback also undid the latches that the refusals had set, so set them again.
        with suppress(StorageFailed), _reporting_failures(engine, draining=False):
            engine.store.write(latch, draining=False)
