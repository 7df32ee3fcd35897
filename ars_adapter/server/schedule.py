"""When each account's alarm, expiry and verify run, and the last mirror before a stop.

Every account has a task of its own for its alarm, so one that waits for the bucket holds up no
other. It has a second for expiry, which goes on while a pass waits, and wakes a closed account
when something in it falls due. klappy://canon/constraints/ars-bounded-storage#P4
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager

from ars_adapter.server.settings import ServerSettings
from ars_adapter.server.tenant import Tenant
from ars_adapter.server.waits import Pulse, is_set_within
from reservoir import ReservoirClosed, ReservoirError

log = logging.getLogger(__name__)

# A verify reads every object, so one that failed is not repeated at every pass.
VERIFY_RETRY_SECONDS = 3600
_PROBLEMS_LOGGED = 20
EXPIRIES_AT_ONCE = 8
# Headroom takes megabytes of writing to restore, so an account keeps it through a short lull.
_QUIET_INTERVALS_BEFORE_SHRINKING = 6
_LAST_TRIES = 3
_LAST_RETRY_SECONDS = 0.25


class Schedule:
    def __init__(self, settings: ServerSettings, tidy: Callable[[], Awaitable[None]]) -> None:
        """`tidy` is awaited after each job, which may have opened one store too many."""
        self._settings = settings
        self._tidy = tidy
        self._passes = asyncio.Semaphore(settings.max_open_accounts)
        self._expiries = asyncio.Semaphore(EXPIRIES_AT_ONCE)
        self._resting: set[Tenant] = set()
        self._verify_tried_at: dict[str, float] = {}
        self.stopping = False
        self.pulse = Pulse()  # of all the accounts' mirrors

    async def keep_alarming(self, tenant: Tenant) -> None:
        loop = asyncio.get_running_loop()
        while True:
            # The interval counts from the start of a pass, so a slow pass is followed sooner.
            next_at = loop.time() + self._settings.alarm_interval_seconds
            await self._watched_pass(tenant)
            await asyncio.sleep(next_at - loop.time())
            if not (tenant.is_open or tenant.failures or tenant.may_be_unmirrored):
                await self._rest(tenant)

    def is_about_to_pass(self, tenant: Tenant) -> bool:
        """Whether a call has just ended the account's rest, and its pass need not wait."""
        return tenant in self._resting and tenant.called.is_set() and not self._passes.locked()

    async def keep_expiring(self, tenant: Tenant) -> None:
        while True:
            await asyncio.sleep(self._settings.alarm_interval_seconds)
            if tenant.expiry_may_be_due:
                async with self._expiries, self._job(tenant, "expiry"), tenant.opened() as store:
                    if await tenant.in_thread(store._alarm.expire):
                        tenant.called.set()

    async def mirror_the_rest(self, tenants: Collection[Tenant]) -> None:
        """Go on for as long as any account's mirror makes progress."""
        self.pulse.beat()
        ends = asyncio.gather(*(self._last_mirror(tenant) for tenant in tenants))
        patience_seconds = self._settings.stop_patience_seconds
        if not await self.pulse.lasts_until(ends, patience_seconds):
            log.error("the mirror has made no progress for %g s, so it ends here", patience_seconds)
            ends.cancel()
        await asyncio.gather(ends, return_exceptions=True)

    async def _watched_pass(self, tenant: Tenant) -> None:
        pulse, seconds = Pulse(), self._settings.stuck_seconds
        async with asyncio.TaskGroup() as group:
            if not await pulse.lasts_until(group.create_task(self._pass(tenant, pulse)), seconds):
                if tenant.failures.get("alarm") != "stuck":
                    log.error("account %s: the alarm is stuck, for %g s now", tenant.name, seconds)
                tenant.failures["alarm"] = "stuck"

    async def _pass(self, tenant: Tenant, pulse: Pulse) -> None:
        def progress(stage: str, done: int, total: int | None) -> None:
            pulse.beat()
            if stage == "mirror":
                self.pulse.beat()
            else:  # The last mirror waits for this pass, and has no time for its other steps.
                self._end_if_stopping(stage, done, total)

        async with self._passes, self._job(tenant, "alarm"):
            tenant.called.clear()
            async with tenant.opened() as store:
                if tenant.status is None:
                    # Without this, a first pass that hangs would leave no metrics.
                    await tenant.look_at(store)
                await tenant.in_thread(store.alarm, progress=progress)

    async def _rest(self, tenant: Tenant) -> None:
        settings = self._settings
        quiet_seconds = _QUIET_INTERVALS_BEFORE_SHRINKING * settings.alarm_interval_seconds
        self._resting.add(tenant)
        try:
            if not await is_set_within(tenant.called, min(quiet_seconds, settings.rest_seconds)):
                await tenant.shrink()
                await is_set_within(tenant.called, settings.rest_seconds - quiet_seconds)
        finally:
            self._resting.remove(tenant)

    async def _last_mirror(self, tenant: Tenant) -> None:
        """Try until all is mirrored, or several tries in a row have uploaded nothing."""
        tries = 0

        def progress(stage: str, done: int, total: int | None) -> None:
            nonlocal tries
            tries = 0
            self.pulse.beat()

        while tries < _LAST_TRIES:
            await asyncio.sleep(tries * _LAST_RETRY_SECONDS)
            tries += 1
            async with self._passes, self._job(tenant, "mirror"), tenant.opened() as store:
                if (await tenant.look_at(store)).mirror_lag_events:
                    await tenant.in_thread(store._alarm.mirror, progress)
            if _can_mirror_no_more(tenant):
                # A pass that was cancelled may still commit, so only the status at closing counts.
                await tenant.close(even_if_busy=True)
            if _can_mirror_no_more(tenant):
                self.pulse.beat()
                return

    @asynccontextmanager
    async def _job(self, tenant: Tenant, job: str) -> AsyncIterator[None]:
        """Whatever fails in the block is recorded, and does not end the task that repeats it."""
        try:
            yield
        except Exception as error:
            # Only a new kind of failure is logged: an outage may last for thousands of passes.
            if tenant.failures.get(job) != _kind(error):
                _log_failure(tenant, job, error)
            tenant.failures[job] = _kind(error)
        else:
            if tenant.failures.pop(job, None):
                log.info("account %s: the %s works again", tenant.name, job)
        await tenant.read_status()
        await self._tidy()

    async def keep_verifying(self, tenants: Collection[Tenant]) -> None:
        """Verify one account at a time, since a trial restore needs as much disk as its store."""
        while True:
            for tenant in list(tenants):
                if self._verify_is_due(tenant):
                    await self._verify(tenant)
            await asyncio.sleep(self._settings.alarm_interval_seconds)

    def _verify_is_due(self, tenant: Tenant) -> bool:
        interval, status = self._settings.verify_interval_seconds, tenant.status
        if interval is None or status is None or not status.epoch or status.fenced:
            return False
        clock = self._settings.clock
        tried_at = self._verify_tried_at.get(tenant.name)
        retry_seconds = min(interval, VERIFY_RETRY_SECONDS)
        if tried_at is not None and clock.monotonic() - tried_at < retry_seconds:
            return False
        # Without abs(), a clock that was set far back would put off the next verify as far.
        return abs(clock.time() - (status.last_verify_success_at or 0)) >= interval

    async def _verify(self, tenant: Tenant) -> None:
        try:
            async with tenant.opened() as store:
                report = await tenant.in_thread(store.verify, progress=self._end_if_stopping)
        except Exception as error:
            _log_failure(tenant, "verify", error)
            tenant.verify_failed_at = self._settings.clock.time()
        else:
            for problem in report.problems[:_PROBLEMS_LOGGED]:
                log.error("account %s: verify: %s", tenant.name, problem)
            log.info(
                "account %s: verify checked %d objects; problems: %d",
                *(tenant.name, report.objects_checked, len(report.problems)),
            )
            tenant.verify_failed_at = None if report.ok else self._settings.clock.time()
        self._verify_tried_at[tenant.name] = self._settings.clock.monotonic()
        await tenant.read_status()
        await self._tidy()

    def _end_if_stopping(self, stage: str, done: int, total: int | None) -> None:
        if self.stopping:
            raise ReservoirClosed("the server is shutting down")


def _can_mirror_no_more(tenant: Tenant) -> bool:
    status = tenant.status
    return status is not None and (bool(status.fenced) or not status.mirror_lag_events)


def _kind(error: Exception) -> str:
    return error.reason if isinstance(error, ReservoirError) else type(error).__name__


def _log_failure(tenant: Tenant, job: str, error: Exception) -> None:
    if isinstance(error, ReservoirError):
        log.error("account %s: the %s failed: %s. %s", tenant.name, job, error, error.action)
    else:
        log.error("account %s: the %s failed", tenant.name, job, exc_info=error)
