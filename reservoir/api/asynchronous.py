"""The reservoir, for asyncio. Its methods are documented in `blocking.py`; none blocks the loop."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Self, Unpack

from reservoir.api import finding, restoring, transaction
from reservoir.api.async_queue import AsyncQueue, AsyncStream
from reservoir.api.async_transaction import AsyncReader, AsyncTransaction
from reservoir.api.queue import Queue
from reservoir.engine import streams
from reservoir.engine.async_engine import AsyncEngine
from reservoir.engine.engine import Engine
from reservoir.model.events import Event, Imported, Replayed
from reservoir.model.limits import Compression, Flow, Limits, Retention
from reservoir.model.search import Filters
from reservoir.model.snapshot import Snapshot
from reservoir.model.streams import DEFAULT, StreamChange, checked_name
from reservoir.storage.backup import backup
from reservoir.storage.clock import Clock
from reservoir.storage.opening import Options
from reservoir.storage.sqlite.database import Durability


class AsyncReservoir(AsyncQueue):
    """Use it from one event loop at a time. A write that is cancelled may still be committed."""

    def __init__(self, engine: Engine) -> None:
        """Use `AsyncReservoir.open`."""
        super().__init__(AsyncEngine(engine), DEFAULT)

    @classmethod
    async def open(
        cls,
        path: str | os.PathLike[str],
        *,
        limits: Limits | None = None,
        retention: Retention | None = None,
        compression: Compression | None = None,
        durability: Durability = "full",
        create: bool = True,
        read_only: bool = False,
        owner: str | None = None,
        first_seq: int = 1,
        auto_maintain: bool = True,
        clock: Clock = time,
    ) -> Self:
        options = Options(
            limits,
            retention,
            compression,
            durability,
            create,
            read_only,
            owner,
            first_seq,
            auto_maintain,
            clock,
        )
        return cls(await asyncio.to_thread(Engine, path, options))

    async def stream(
        self,
        name: str,
        *,
        limits: Limits | None = None,
        retention: Retention | None = None,
        copy_of: str | None = None,
        compression: Compression | None = None,
        create: bool = True,
    ) -> AsyncStream:
        change = StreamChange(
            limits=limits, retention=retention, copy_of=copy_of, compression=compression
        )
        declare = partial(streams.declare, create=create)
        await self._async.write_in_thread(declare, self._engine, {checked_name(name): change})
        return AsyncStream(self._async, name)

    async def drop_stream(self, name: str, *, discard: bool = False) -> None:
        await self._async.write_in_thread(streams.drop, self._engine, name, discard)

    async def set_limits(
        self,
        limits: Limits | None = None,
        *,
        retention: Retention | None = None,
        compression: Compression | None = None,
    ) -> None:
        named = limits, retention, compression
        await self._async.write_in_thread(streams.set_limits, self._engine, *named)

    async def pause(self, flow: Flow, *, stream: str | None = None) -> None:
        await self._async.write_in_thread(streams.set_pause, self._engine, flow, stream, True)

    async def resume(self, flow: Flow, *, stream: str | None = None) -> None:
        await self._async.write_in_thread(streams.set_pause, self._engine, flow, stream, False)

    def find(
        self, *, newest_first: bool = False, **filters: Unpack[Filters]
    ) -> AsyncIterator[Event]:
        pages = self._async.stepping(finding.pages_for(self._engine, filters, newest_first))
        return (event async for page in pages for event in page.events)

    async def replay(self, *, wait_seconds: float = 0, **filters: Unpack[Filters]) -> Replayed:
        return await self._async.to_the_end(restoring.replay(self._engine, filters, wait_seconds))

    def export_events(self, **filters: Unpack[Filters]) -> AsyncIterator[bytes]:
        pages = self._async.stepping(finding.exported(finding.pages_for(self._engine, filters)))
        return (line async for lines in pages for line in lines)

    async def import_events(
        self, lines: Iterable[bytes], *, trust: bool = False, wait_seconds: float = 0
    ) -> Imported:
        """`lines` is read in a thread, so it may be a file."""
        steps = restoring.import_events(self._engine, lines, trust, wait_seconds)
        return await self._async.to_the_end(steps)

    @asynccontextmanager
    async def transaction(self, *, draining: bool = False) -> AsyncIterator[AsyncTransaction]:
        blocking = transaction.transaction(self._engine, draining=draining)
        async with self._async.writing(blocking) as (tx, run):
            yield AsyncTransaction(tx, run)

    @asynccontextmanager
    async def read(self) -> AsyncIterator[AsyncReader]:
        async with self._async.reading(transaction.read(self._engine)) as (reader, run):
            yield AsyncReader(reader, run)

    async def snapshot(self) -> Snapshot:
        return await self._async.read_in_thread(self._engine.snapshot)

    async def maintain(self) -> bool:
        return await self._async.write_in_thread(lambda: self._engine.maintenance.step())

    async def check(self) -> list[str]:
        return await self._async.read_in_thread(self._engine.check)

    async def backup(self, path: str | os.PathLike[str]) -> None:
        await self._async.read_in_thread(lambda: backup(self._engine.store, path))

    async def close(self) -> None:
        await self._async.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def engine_of(queue: Queue | AsyncQueue) -> Engine:
    """Lets the server, the forwarder and the metrics reach what users cannot."""
    return queue._engine
