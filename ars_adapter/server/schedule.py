"""When each account's alarm and verify run.

Every account has a task of its own for its alarm, so one that waits for the bucket holds up no
other. klappy://canon/constraints/ars-bounded-storage#P4
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from ars_adapter.server.settings import ServerSettings
from ars_adapter.server.tenant import Tenant
from reservoir import ReservoirClosed, ReservoirError

log = logging.getLogger(__name__)

# A verify reads every object, so one that failed is not repeated at every pass.
VERIFY_RETRY_SECONDS = 3600
_PROBLEMS_LOGGED = 20


class Schedule:
    def __init__(self, settings: ServerSettings, tidy: Callable[[], Awaitable[None]]) -> None:
        """`tidy` is awaited after each job, which may have opened one store too many."""
        self._settings = settings
        self._tidy = tidy
        self._passes = asyncio.Semaphore(settings.max_open_accounts)
        self._verify_tried_at: dict[str, float] = {}
        self.stopping = False

    async def keep_alarming(self, tenant: Tenant) -> None:
        while True:
            # The interval counts from the start of a pass, so a slow pass is followed sooner.
            next_at = asyncio.get_running_loop().time() + self._settings.alarm_interval_seconds
            await self.alarm(tenant)
            await asyncio.sleep(next_at - asyncio.get_running_loop().time())
            if not (tenant.is_open or tenant.alarm_failure or has_work(tenant)):
                with suppress(TimeoutError):
                    await asyncio.wait_for(tenant.called.wait(), self._settings.rest_seconds)

    async def alarm(self, tenant: Tenant) -> None:
        async with self._passes:
            tenant.called.clear()
            try:
                async with tenant.opened() as store:
                    if tenant.status is None:
                        # Without this, a first pass that hangs would leave no metrics.
                        await tenant.read_status()
                    await tenant.in_thread(store.alarm)
            except Exception as error:
                # Only a new kind of failure is logged: an outage may last for thousands of passes.
                if tenant.alarm_failure != _kind(error):
                    _log_failure(tenant, "alarm", error)
                tenant.alarm_failure = _kind(error)
            else:
                if tenant.alarm_failure:
                    log.info("account %s: the alarm works again", tenant.name)
                tenant.alarm_failure = None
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


def has_work(tenant: Tenant) -> bool:
    """Whether the account may hold changes that are not in the objects yet."""
    return tenant.called.is_set() or tenant.status is None or tenant.status.mirror_lag_events > 0


def _kind(error: Exception) -> str:
    return error.reason if isinstance(error, ReservoirError) else type(error).__name__


def _log_failure(tenant: Tenant, job: str, error: Exception) -> None:
    if isinstance(error, ReservoirError):
        log.error("account %s: the %s failed: %s. %s", tenant.name, job, error, error.action)
    else:
        log.error("account %s: the %s failed", tenant.name, job, exc_info=error)
