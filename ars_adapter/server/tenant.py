"""One account in a server: its store while that is open, and its last known status."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from ars_adapter.alarm.expiry import next_due_seconds
from ars_adapter.db.status import ArsStatus
from ars_adapter.server.settings import ServerSettings, database_path
from ars_adapter.store import ArsStore
from reservoir import ReservoirClosed, ReservoirError
from reservoir.files import shrink_headroom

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
        self.called = asyncio.Event()  # set if it may have changed since the last pass began
        self.last_called_at = 0.0
        self.status: ArsStatus | None = None  # None until it is read, and while it cannot be
        self.failures: dict[str, str] = {}  # by job, the kind of failure that it last ended in
        self.news = asyncio.Event()  # set, and replaced, when the log may have grown
        self.verify_failed_at: float | None = None
        self._settings = settings
        self._threads = threads
        self._store: ArsStore | None = None
        self._inode: int | None = None
        self._users = 0
        self._expiry_due_at = -math.inf  # by the monotonic clock, as of when it was last closed
        self._opening_or_closing = asyncio.Lock()

    @property
    def is_open(self) -> bool:
        return self._store is not None

    @property
    def is_idle(self) -> bool:
        return not self._users

    @property
    def may_be_unmirrored(self) -> bool:
        return self.called.is_set() or self.status is None or self.status.mirror_lag_events > 0

    @property
    def expiry_may_be_due(self) -> bool:
        is_due = self._settings.clock.monotonic() >= self._expiry_due_at
        return is_due or self.is_open or "expiry" in self.failures

    @property
    def verify_is_failing(self) -> bool:
        """True from a failed verify until any succeeds, including an operator's `ars verify`."""
        succeeded_at = self.status and self.status.last_verify_success_at
        return self.verify_failed_at is not None and self.verify_failed_at >= (succeeded_at or 0)

    @property
    def why_no_writes(self) -> str | None:
        if self.status is None:
            return "unreadable" if self.failures else "starting"
        if self.status.fenced:
            return "fenced"
        return None if self.status.outbox.admitting else "refusing"

    def announce(self) -> None:
        self.news.set()
        self.news = asyncio.Event()

    async def in_thread(self, work: Callable[..., T], /, *args: Any, **named: Any) -> T:
        def guarded() -> T:
            try:
                return work(*args, **named)
            except Exception:
                raise
            except BaseException as error:
                # A Rust panic is no `Exception`, so it would pass every handler and end its task.
                raise RuntimeError(f"the work died of {type(error).__name__}") from error

        return await asyncio.get_running_loop().run_in_executor(self._threads, guarded)

    @asynccontextmanager
    async def opened(self, *, create: bool = False) -> AsyncIterator[ArsStore]:
        """The store, which stays open for as long as the block lasts."""
        async with self._opening_or_closing:
            if self._store and self._current_inode() != self._inode:
                await self._let_go_of_the_old_file()
            store = self._store or await _to_its_end(self._open(create))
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
                await self.look_at(store)
        except Exception:
            # This sets ars_account_up to 0. The next pass meets the same error, and logs it.
            self.status = None

    async def look_at(self, store: ArsStore) -> ArsStatus:
        status = await self.in_thread(store.status)
        # The alarm, and other processes, write too.
        if self.status is None or _last_change(status) != _last_change(self.status):
            self.announce()
        self.status = status
        return status

    async def close(self, *, even_if_busy: bool = False) -> None:
        async with self._opening_or_closing:
            if self.is_idle or even_if_busy:
                await _to_its_end(self._close())

    async def shrink(self) -> None:
        """Give back the disk that only an account with changes to mirror needs."""
        async with self._opening_or_closing:
            if not (self.is_open or self.may_be_unmirrored):
                try:
                    await self.in_thread(shrink_headroom, self.path)
                except OSError as error:
                    log.warning("account %s: cannot give back its headroom: %s", self.name, error)

    async def _open(self, create: bool) -> ArsStore:
        try:
            store = await self.in_thread(self._settings.open, self.name, create=create)
        except ReservoirError:
            self.status = None
            raise
        self._store, self._inode = store, self._current_inode()
        return store

    async def _close(self) -> None:
        store, self._store = self._store, None
        if store is None:
            return
        self._expiry_due_at = -math.inf
        try:
            try:
                await self.look_at(store)
                now = self._settings.clock.monotonic()
                seconds = await self.in_thread(next_due_seconds, store._account)
                self._expiry_due_at = math.inf if seconds is None else now + seconds
            finally:
                await self.in_thread(store.close)
        except Exception as error:
            # Not raised: a call to another account may be closing this one, after its own commit.
            log.warning("account %s: did not close cleanly: %s", self.name, error)
            self.status = None

    async def _let_go_of_the_old_file(self) -> None:
        """SQLite would go on taking writes into a file that no restart could find."""
        if not self.is_idle:
            raise ReservoirClosed(f"the database of account {self.name} is being replaced")
        log.warning("account %s: its database was removed or replaced while open", self.name)
        await _to_its_end(self._close())

    def _current_inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None


def _last_change(status: ArsStatus) -> int:
    return status.watermark + status.mirror_lag_events


async def _to_its_end(work: Coroutine[Any, Any, T]) -> T:
    """Put off a cancellation. Cut short, opening or closing would leave a store with no owner."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
