"""The reservoir, for asyncio. Its methods are documented in `blocking.py`; none blocks the loop."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypeVar, TypeVarTuple

from reservoir.api import dead_letters, operations, transaction
from reservoir.api.blocking import Reservoir
from reservoir.api.operations import Claimed
from reservoir.api.transaction import Reader, Transaction
from reservoir.engine import bridge
from reservoir.engine.engine import Engine
from reservoir.engine.turn import nested_call
from reservoir.engine.waiting import Patience
from reservoir.engine.writer import Request, result
from reservoir.model import batches
from reservoir.model.errors import ReservoirClosed, ReservoirError
from reservoir.model.events import Event, Receipt
from reservoir.model.limits import Limits, Retention
from reservoir.model.snapshot import Snapshot
from reservoir.storage.backup import backup
from reservoir.storage.check import check
from reservoir.storage.clock import Clock
from reservoir.storage.opening import Options
from reservoir.storage.sqlite.callers_sql import Params, Rows
from reservoir.storage.sqlite.database import Durability

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# The transactions that this task is inside, or was started inside.
_inside: ContextVar[tuple[Transaction, ...]] = ContextVar("transactions", default=())


class AsyncReader:
    def __init__(self, reader: Reader, run: bridge.RunInBlock) -> None:
        self._reader = reader
        self._run = run

    @property
    def last_seq(self) -> int:
        return self._reader.last_seq

    async def execute(self, sql: str, params: Params = ()) -> Rows:
        rows: Rows = await self._run(partial(self._reader.execute, sql, params))
        return rows


class AsyncTransaction(AsyncReader):
    def __init__(self, tx: Transaction, run: bridge.RunInBlock) -> None:
        super().__init__(tx, run)
        self._tx = tx

    async def append(
        self,
        value: object,
        *,
        key: str | None = None,
        content_type: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Receipt:
        receipt: Receipt = await self._run(
            partial(self._tx.append, value, key=key, content_type=content_type, headers=headers)
        )
        return receipt

    async def append_many(
        self, values: Iterable[object], *, key: str | None = None, content_type: str | None = None
    ) -> list[Receipt]:
        append = partial(self._tx.append_many, values, key=key, content_type=content_type)
        receipts: list[Receipt] = await self._run(append)
        return receipts

    async def ack(self, events: Claimed) -> int:
        return int(await self._run(partial(self._tx.ack, events)))


class _OnLoop:
    """The parts of a handle that belong to one event loop. They are made anew for the next."""

    def __init__(self, gatherer: bridge.Gatherer) -> None:
        self.gatherer = gatherer
        self.loop = gatherer.loop
        self.one_transaction = asyncio.Lock()
        self.open_transaction: Transaction | None = None


class AsyncReservoir:
    """Use it from one event loop at a time. A write that is cancelled may still be committed."""

    def __init__(self, engine: Engine) -> None:
        """Use `AsyncReservoir.open`."""
        self._engine = engine
        self._writing_thread = bridge.WritingThread()
        self._threads = ThreadPoolExecutor(8, "reservoir")
        self._latest: _OnLoop | None = None
        self._closing = False
        self._one_close = threading.Lock()

    @classmethod
    async def open(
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
        options = Options(
            limits, retention, durability, create, read_only, owner, first_seq, auto_maintain, clock
        )
        return cls(await asyncio.to_thread(Engine, path, options))

    async def append(
        self,
        value: object,
        *,
        key: str | None = None,
        content_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        wait_seconds: float = 0,
    ) -> Receipt:
        try:
            batch = batches.one(value, key, content_type, headers)
            receipts: list[Receipt] = result(await self._submit(batch, wait_seconds))
        except ReservoirError as error:
            self._engine.tally.refused(error)
            raise
        return receipts[0]

    async def append_many(
        self,
        values: Iterable[object],
        *,
        key: str | None = None,
        content_type: str | None = None,
        wait_seconds: float = 0,
    ) -> list[Receipt]:
        try:
            batch = batches.many(values, key, content_type)
            outcome = await self._submit(batch, wait_seconds if batch.rows else 0)
            receipts: list[Receipt] = result(outcome)
        except ReservoirError as error:
            self._engine.tally.refused(error)
            raise
        return receipts

    async def claim(
        self,
        limit: int = 1,
        *,
        lease_seconds: float = 30,
        wait_seconds: float = 0,
        max_bytes: int | None = None,
        ordered: bool = False,
        after: int = 0,
    ) -> list[Event]:
        work = operations.claim(limit, lease_seconds, max_bytes, ordered, after)
        events: list[Event] = result(await self._submit(work, wait_seconds))
        return events

    async def ack(self, events: Claimed) -> int:
        return int(result(await self._submit(operations.ack(events))))

    async def retry(
        self, events: Claimed, *, delay_seconds: float = 0, error: object = None
    ) -> int:
        return int(result(await self._submit(operations.retry(events, delay_seconds, error))))

    async def dead_letter(self, events: Claimed, *, error: object = None) -> int:
        return int(result(await self._submit(operations.dead_letter(events, error))))

    async def extend(self, events: Claimed, *, lease_seconds: float = 30) -> int:
        return int(result(await self._submit(operations.extend(events, lease_seconds))))

    async def events(
        self,
        *,
        state: str | None = None,
        after: int = 0,
        limit: int = 100,
        max_bytes: int | None = None,
    ) -> list[Event]:
        work = operations.events(state, after, limit, max_bytes)
        return await self._in_thread(self._engine.look, work)

    async def redrive(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        self._check_may_write()
        chosen = dead_letters.selection(seqs, all)
        return await self._in_thread(dead_letters.redrive, self._engine.writer, chosen)

    async def purge(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        self._check_may_write()
        chosen = dead_letters.selection(seqs, all)
        return await self._in_thread(dead_letters.purge, self._engine.writer, chosen)

    @asynccontextmanager
    async def transaction(self, *, draining: bool = False) -> AsyncIterator[AsyncTransaction]:
        self._check_may_write()
        blocking = transaction.transaction(self._engine, draining=draining)
        here = self._here()

        def is_abandoned() -> bool:
            # A stopped loop may run again, unless the handle has since been used on another loop.
            return here.loop.is_closed() or not (here.loop.is_running() or self._latest is here)

        async with here.one_transaction, bridge.entered(blocking, is_abandoned) as (tx, run):
            here.open_transaction = tx
            outside = _inside.set((*_inside.get(), tx))
            try:
                yield AsyncTransaction(tx, run)
            finally:
                here.open_transaction = None
                with suppress(ValueError):  # another task, or the garbage collector, is ending it
                    _inside.reset(outside)

    @asynccontextmanager
    async def read(self) -> AsyncIterator[AsyncReader]:
        self._check_open()
        is_abandoned = asyncio.get_running_loop().is_closed
        async with bridge.entered(transaction.read(self._engine), is_abandoned) as (reader, run):
            yield AsyncReader(reader, run)

    async def snapshot(self) -> Snapshot:
        return await self._in_thread(self._engine.snapshot)

    async def maintain(self) -> bool:
        self._check_may_write()
        return await self._in_thread(self._engine.maintenance.step)

    async def check(self) -> list[str]:
        return await self._in_thread(self._engine.look, check)

    async def backup(self, path: str | os.PathLike[str]) -> None:
        await self._in_thread(backup, self._engine.store, path)

    async def close(self) -> None:
        """Answer every call that has already been made, and refuse later ones."""
        self._check_not_nested()
        self._closing = True
        here = self._here()
        here.gatherer.flush()
        # A thread does the closing, so that it finishes even if this task or its loop does not.
        await asyncio.shield(here.loop.run_in_executor(None, self._close))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _submit(self, request: Request, wait_seconds: float = 0) -> Any:
        """Returns an awaitable outcome. It is not `async`, which saves a coroutine on each call."""
        if wait_seconds != 0:
            return self._keep_trying(request, Patience(wait_seconds))
        self._check_may_write()
        return self._here().gatherer.submit(request)

    async def _keep_trying(self, request: Request, patience: Patience) -> Any:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            if loop.is_running():  # callbacks would pile up on a loop that has stopped
                bridge.call_on(loop, changed.set)

        with self._engine.writer.listeners.listening(wake):
            while True:
                changed.clear()
                outcome = await self._submit(request)
                if not (pause_seconds := patience.pause_after(outcome)):
                    return outcome
                timer = loop.call_later(pause_seconds, changed.set)
                await changed.wait()
                timer.cancel()

    async def _in_thread(self, action: Callable[[*Ts], T], *args: *Ts) -> T:
        self._check_open()
        return await asyncio.get_running_loop().run_in_executor(self._threads, action, *args)

    def _here(self) -> _OnLoop:
        if self._latest is None or self._latest.loop is not asyncio.get_running_loop():
            self._latest = _OnLoop(bridge.Gatherer(self._engine.writer, self._writing_thread))
        return self._latest

    def _close(self) -> None:
        with self._one_close:
            self._threads.shutdown()
            self._writing_thread.end(self._engine.close)

    def _check_open(self) -> None:
        self._engine.store.check_not_forked()
        if self._closing:
            raise ReservoirClosed

    def _check_may_write(self) -> None:
        self._check_open()
        if self._latest and self._latest.open_transaction:
            self._check_not_nested()

    def _check_not_nested(self) -> None:
        if (tx := self._here().open_transaction) and tx in _inside.get():
            raise nested_call()


def engine_of(buffer: Reservoir | AsyncReservoir) -> Engine:
    """Lets the server, the forwarder and the metrics reach what users cannot."""
    return buffer._engine
