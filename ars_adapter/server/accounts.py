"""The accounts of one data folder, of which only so many are open at a time."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from ars_adapter.model.settings import check_account
from ars_adapter.nouns.registry import TOOLS, check_call
from ars_adapter.server.schedule import EXPIRIES_AT_ONCE, Schedule
from ars_adapter.server.settings import ServerSettings, accounts_on_disk, database_path
from ars_adapter.server.slots import Slots
from ars_adapter.server.tenant import READS_AT_ONCE, WRITES_AT_ONCE, Tenant
from ars_adapter.server.waits import is_set_within
from reservoir import ReservoirError

log = logging.getLogger(__name__)

# Besides the calls, one each for: a pass; a verify or a last mirror; a status; opening or closing.
_THREADS_PER_ACCOUNT = WRITES_AT_ONCE + READS_AT_ONCE + 4
# A write that names one of these needs a record that no new account has.
_RECORD_IDS = ("session_id", "lease_id", "run_id")


class Accounts:
    """`async with Accounts(settings) as accounts:` runs the alarms for as long as the block."""

    def __init__(self, settings: ServerSettings, *, only: str | None = None) -> None:
        """With `only`, the folder's other accounts are left to other processes."""
        self.settings = settings
        self._only = only if only is None else check_account(only)
        self.tenants: dict[str, Tenant] = {}
        # Threads start on demand, and there are enough that no account waits for another's.
        self._threads = ThreadPoolExecutor(
            settings.max_open_accounts * _THREADS_PER_ACCOUNT + EXPIRIES_AT_ONCE,
            thread_name_prefix="ars-account",
        )
        self._schedule = Schedule(settings, self._close_surplus)
        self._slots = Slots(settings.max_open_accounts, settings.slot_wait_seconds)
        self._alarms: dict[str, list[asyncio.Task[None]]] = {}
        self._chores: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self.settings.data.mkdir(parents=True, exist_ok=True)
        self._adopt(self._names_on_disk())
        verifying = self._schedule.keep_verifying(self.tenants.values())
        self._chores = [asyncio.create_task(job) for job in (verifying, self._follow_the_folder())]
        return self

    async def __aexit__(self, *_: object) -> None:
        """Mirror what is left, for as long as that makes progress. Then ask `unmirrored`."""
        self.stop()
        await _cancel([*self._chores, *(task for each in self._alarms.values() for task in each)])
        tenants = list(self.tenants.values())
        # An open account's status may be stale, so each of those is looked at.
        behind = [each for each in tenants if each.is_open or each.may_be_unmirrored]
        await self._schedule.mirror_the_rest([each for each in behind if each.path.exists()])
        await asyncio.gather(*(tenant.close(even_if_busy=True) for tenant in tenants))
        self._threads.shutdown(wait=False)
        for name, count in self.unmirrored().items():
            if count is None:
                log.error("account %s: its database was not read, and may not be mirrored", name)
            else:
                log.error(
                    "account %s: %d changes are not mirrored; they wait in its database",
                    name,
                    count,
                )

    def stop(self) -> None:
        """Say that the end is near. Calls are still answered, but none waits for news."""
        self._schedule.stopping = True
        for tenant in self.tenants.values():
            tenant.announce()

    @property
    def progressed_at(self) -> float:
        """The `time.monotonic()` of any mirror's latest progress. Any thread may ask."""
        return self._schedule.pulse.at

    def unmirrored(self) -> dict[str, int | None]:
        """How many changes each account was last seen to hold alone. Final once the block ends.

        None is for a database that could not be read.
        """
        return {
            name: tenant.status.mirror_lag_events if tenant.status else None
            for name, tenant in self.tenants.items()
            if (tenant.status.mirror_lag_events if tenant.status else tenant.path.exists())
        }

    async def not_ready(self, account: str | None = None) -> dict[str, str]:
        """The accounts that are not known to take writes, each with the cause in one word."""
        names = list(self.tenants) if account is None else [check_account(account)]
        if self._schedule.stopping:
            return dict.fromkeys(names, "stopping")
        tenants = [self.tenants[name] for name in names if name in self.tenants]
        await asyncio.gather(*(tenant.read_status() for tenant in tenants))
        return {each.name: why for each in tenants if (why := each.why_no_writes)}

    async def call(self, account: str, tool: str, arguments: Any) -> dict[str, Any]:
        """Run a tool. An account's first write makes its database."""
        if may_wait(tool, arguments):
            check_call(tool, arguments)
            return await self._follow_log(account, **arguments)
        return await self._call(account, tool, arguments)

    async def read_statuses(self) -> None:
        await asyncio.gather(*(tenant.read_status() for tenant in self.tenants.values()))

    async def _call(self, account: str, tool: str, arguments: Any) -> dict[str, Any]:
        tenant = self.tenants.get(account)
        if tenant is None or tool not in TOOLS or not (tenant.is_open or tenant.path.exists()):
            self._check_first_call(account, tool, arguments)
        tenant, writes = self._tenant(account), TOOLS[tool].writes
        try:
            async with (
                self._slots.held(account),
                tenant.writing if writes else tenant.reading,
                tenant.opened(create=writes) as store,
            ):
                tenant.last_called_at = asyncio.get_running_loop().time()
                return await tenant.in_thread(store.call, tool, arguments)
        finally:
            tenant.called.set()
            if writes:
                tenant.announce()
            if tenant.is_open:
                self._start_alarms(tenant)
            else:
                self._forget_if_gone(tenant)
            # A pass that is about to run would reopen this store, and closes the surplus itself.
            if not self._schedule.is_about_to_pass(tenant):
                await self._close_surplus()

    async def _follow_log(self, account: str, wait_seconds: float, **page: Any) -> dict[str, Any]:
        """The store would wait in a thread. Here the wait holds no thread, slot or open store."""
        loop = asyncio.get_running_loop()
        until = loop.time() + wait_seconds
        while True:
            # Taken before the read, or an entry that came just after it would go unnoticed.
            news = tenant.news if (tenant := self.tenants.get(account)) else None
            reply = await self._call(account, "ars_log_read", page)
            if reply["entries"] or self._schedule.stopping or loop.time() >= until:
                return reply
            if news:
                await is_set_within(news, until - loop.time())

    def _check_first_call(self, account: str, tool: str, arguments: Any) -> None:
        """Refuse a call that would fail anyway, before it can make an empty database."""
        path = database_path(self.settings.data, check_account(account))
        checked = check_call(tool, arguments)
        if self._only not in (None, account):
            raise ReservoirError("not_found", f"only the account {self._only} is served here")
        if path.exists():
            return
        if not checked.writes or checked.verb == "remove" or any(map(arguments.get, _RECORD_IDS)):
            error = ReservoirError("not_found", f"there is no account {account} here")
            error.action = "A first write makes an account, and `ars restore` brings one back."
            raise error
        if account not in self.tenants and len(self.tenants) >= self.settings.max_accounts:
            raise ReservoirError(
                "conflict",
                "the server has as many accounts as it may (max_accounts)",
                limit=self.settings.max_accounts,
                used=len(self.tenants),
            )

    def _tenant(self, name: str) -> Tenant:
        if name not in self.tenants:
            self.tenants[name] = Tenant(name, self.settings, self._threads)
        return self.tenants[name]

    def _start_alarms(self, tenant: Tenant) -> None:
        if tenant.name not in self._alarms and not self._schedule.stopping:
            jobs = (self._schedule.keep_alarming, self._schedule.keep_expiring)
            self._alarms[tenant.name] = [asyncio.create_task(job(tenant)) for job in jobs]

    def _forget_if_gone(self, tenant: Tenant) -> None:
        if not (self._slots.is_wanted_by(tenant.name) or tenant.is_open or tenant.path.exists()):
            del self.tenants[tenant.name]
            for task in self._alarms.pop(tenant.name, ()):
                task.cancel()

    async def _close_surplus(self) -> None:
        """Close the stores that have gone longest without a call. Their alarms go on."""
        while True:
            held = [tenant for tenant in self.tenants.values() if tenant.is_open]
            idle = [each for each in held if each.is_idle and not self._slots.is_held_by(each.name)]
            if len(held) <= self.settings.max_open_accounts or not idle:
                return
            await min(idle, key=lambda tenant: tenant.last_called_at).close()

    async def _follow_the_folder(self) -> None:
        """Other commands add databases while the server runs, and operators remove them."""
        while True:
            await asyncio.sleep(self.settings.alarm_interval_seconds)
            try:
                names = await asyncio.to_thread(self._names_on_disk)
            except OSError as error:
                log.error("cannot list %s: %s", self.settings.data, error.strerror)
                continue
            self._adopt(names)
            for name in self.tenants.keys() - names:
                self._forget_if_gone(self.tenants[name])

    def _adopt(self, names: set[str]) -> None:
        for name in sorted(names):
            self._start_alarms(self._tenant(name))

    def _names_on_disk(self) -> set[str]:
        names = accounts_on_disk(self.settings.data)
        return names if self._only is None else names & {self._only}


def may_wait(tool: str, arguments: Any) -> bool:
    return tool == "ars_log_read" and isinstance(arguments, dict) and "wait_seconds" in arguments


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    for task in tasks:
        with suppress(asyncio.CancelledError):
            await task
