"""One account in a server: its store while that is open, and its last known status."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from ars_adapter.db.status import ArsStatus
from ars_adapter.server.settings import ServerSettings, database_path
from ars_adapter.store import ArsStore
from reservoir import ReservoirClosed, ReservoirError

log = logging.getLogger(__name__)

T = TypeVar("T")

# Reads may wait for the bucket, so they have their own limit and cannot hold up writes.
WRITES_AT_ONCE = 8
READS_AT_ONCE = 8


class Tenant:
    """Use a tenant only from the event loop. Blocking work goes through `in_thread`."""

    def __init__(self, name: str, settings: ServerSettings, threads: Executor) -> None:
        self.name = name
        self.path = database_path(settings.data, name)
        self.writing = asyncio.Semaphore(WRITES_AT_ONCE)
        self.reading = asyncio.Semaphore(READS_AT_ONCE)
        self.called = asyncio.Event()  # set if a tool was called since the last pass began
        self.last_called_at = 0.0
        self.status: ArsStatus | None = None  # None until it is read, and while it cannot be
        self.alarm_failure: str | None = None
        self.verify_failed_at: float | None = None
        self._settings = settings
        self._threads = threads
        self._store: ArsStore | None = None
        self._inode: int | None = None
        self._users = 0
        self._opening_or_closing = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @property
    def is_idle(self) -> bool:
        return not self._users

    @property
    def verify_is_failing(self) -> bool:
        """True from a failed verify until any succeeds, including an operator's `ars verify`."""
        succeeded_at = self.status and self.status.last_verify_success_at
        return self.verify_failed_at is not None and self.verify_failed_at >= (succeeded_at or 0)

    @property
    def why_no_writes(self) -> str | None:
        if self.status is None:
            return "unreadable" if self.alarm_failure else None
        if self.status.fenced:
            return "fenced"
        return None if self.status.outbox.admitting else "refusing"

    async def in_thread(self, work: Callable[..., T], /, *args: Any, **named: Any) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, partial(work, *args, **named))

    @asynccontextmanager
    async def opened(self, *, create: bool = False) -> AsyncIterator[ArsStore]:
        """The store, which stays open for as long as the block lasts."""
        async with self._opening_or_closing:
            if self._store and self._current_inode() != self._inode:
                await self._let_go_of_the_old_file()
            if (store := self._store) is None:
                try:
                    store = await self.in_thread(self._settings.open, self.name, create=create)
                except ReservoirError:
                    self.status = None
                    raise
                self._store, self._inode = store, self._current_inode()
            self._users += 1
        try:
            yield store
        finally:
            self._users -= 1

    async def read_status(self) -> None:
        """Bring `status` up to date. Nothing changes in a closed store, so it stays closed."""
        if self._store is None:
            return
        try:
            async with self.opened() as store:
                self.status = await self.in_thread(store.status)
        except ReservoirError:
            # This sets ars_account_up to 0. The next pass meets the same error, and logs it.
            self.status = None

    async def close(self, *, even_if_busy: bool = False) -> None:
        async with self._opening_or_closing:
            if self.is_idle or even_if_busy:
                await self._close()

    async def _close(self) -> None:
        store, self._store = self._store, None
        if store is None:
            return
        try:
            self.status = await self.in_thread(store.status)
        except ReservoirError:
            self.status = None
        await self.in_thread(store.close)

    async def _let_go_of_the_old_file(self) -> None:
        """SQLite would go on taking writes into a file that no restart could find."""
        if not self.is_idle:
            raise ReservoirClosed(f"the database of account {self.name} is being replaced")
        log.warning("account %s: its database was removed or replaced while open", self.name)
        await self._close()

    def _current_inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None
