"""The queue's methods, for asyncio. They are documented in `queue.py`; none blocks the loop."""

from collections.abc import Iterable, Mapping
from typing import Unpack

from reservoir.api import dead_letters, operations
from reservoir.api.consuming import ConsumeOptions, Handler
from reservoir.api.operations import Claimed
from reservoir.engine.async_engine import AsyncEngine
from reservoir.engine.writer import result
from reservoir.model import batches
from reservoir.model.errors import ReservoirError
from reservoir.model.events import Event, Receipt
from reservoir.model.snapshot import StreamSnapshot


class AsyncQueue:
    """What an `AsyncStream` does, and an `AsyncReservoir` does for the stream `default`."""

    def __init__(self, shared: AsyncEngine, name: str) -> None:
        self._async = shared
        self._engine = shared.engine
        self._name = name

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
            batch = batches.one(self._name, value, key, content_type, headers)
            receipts: list[Receipt] = result(await self._async.append(batch, wait_seconds))
        except ReservoirError as error:
            self._engine.tally.refused(error, self._name)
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
            batch = batches.many(self._name, values, key, content_type)
            outcome = await self._async.append(batch, wait_seconds if batch.rows else 0)
            receipts: list[Receipt] = result(outcome)
        except ReservoirError as error:
            self._engine.tally.refused(error, self._name)
            raise
        return receipts

    async def consume(self, handler: Handler, **options: Unpack[ConsumeOptions]) -> None:
        """It goes on until it is cancelled or the handle is closed."""
        from reservoir.forward import worker  # not above, since the forwarder is built on this

        try:
            await worker.Worker(self, handler, **options).run()
        finally:
            if self._engine.consumers.close_is_owed:
                await self._async.close()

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
        work = operations.claim(self._name, limit, lease_seconds, max_bytes, ordered, after)
        events: list[Event] = result(await self._async.submit(work, wait_seconds, self._name))
        return events

    async def ack(self, events: Claimed) -> int:
        return int(result(await self._async.submit(operations.ack(events))))

    async def retry(
        self, events: Claimed, *, delay_seconds: float = 0, error: object = None
    ) -> int:
        return int(result(await self._async.submit(operations.retry(events, delay_seconds, error))))

    async def dead_letter(self, events: Claimed, *, error: object = None) -> int:
        return int(result(await self._async.submit(operations.dead_letter(events, error))))

    async def extend(self, events: Claimed, *, lease_seconds: float = 30) -> int:
        return int(result(await self._async.submit(operations.extend(events, lease_seconds))))

    async def events(
        self,
        *,
        state: str | None = None,
        after: int = 0,
        limit: int = 100,
        max_bytes: int | None = None,
    ) -> list[Event]:
        work = operations.events(self._name, state, after, limit, max_bytes)
        return await self._async.read_in_thread(self._engine.look, work)

    async def redrive(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        chosen = dead_letters.selection(seqs, all)
        return await self._async.write_in_thread(
            lambda: dead_letters.redrive(self._engine.writer, self._name, chosen)
        )

    async def purge(self, seqs: Iterable[int] | None = None, *, all: bool = False) -> int:
        chosen = dead_letters.selection(seqs, all)
        return await self._async.write_in_thread(
            lambda: dead_letters.purge(self._engine.writer, self._name, chosen)
        )


class AsyncStream(AsyncQueue):
    """A named queue in the file, from `AsyncReservoir.stream`. It lasts as long as that handle."""

    @property
    def name(self) -> str:
        return self._name

    async def snapshot(self) -> StreamSnapshot:
        return await self._async.read_in_thread(self._engine.stream_snapshot, self._name)
