"""Reloads a server at each SIGHUP, one reload at a time, and tells how the last one went."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn, TypeVar

from click import UsageError
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reservoir.cli.kit.exits import CommandFailed
from reservoir.model.errors import ReservoirError

log = logging.getLogger("reservoir.serve")

READ_SECONDS = 30.0

T = TypeVar("T")


class Reloader(Collector):
    def __init__(self, metric_prefix: str) -> None:
        self._prefix = f"{metric_prefix}_config_last_reload"
        self._is_in_force = True
        self._loaded_at = time.time()

    async def run(self, reload: Callable[[], Awaitable[None]]) -> NoReturn:
        """Until it is cancelled. If `reload` raises, it must have changed nothing."""
        loop, asked = asyncio.get_running_loop(), asyncio.Event()
        # Not the loop's own handler: when the loop closed, SIGHUP would kill the process again.
        signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(asked.set))
        # The command blocked it, so that one that came during the start would arrive now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        try:
            while True:
                await asked.wait()
                asked.clear()  # before reading, so that a signal from now on gets another reload
                await self._attempt(reload)
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    async def _attempt(self, reload: Callable[[], Awaitable[None]]) -> None:
        failed = "the reload failed, and the old settings stay in force: %s"
        try:
            await reload()
        except Exception as error:
            self._is_in_force = False
            if isinstance(error, UsageError):
                log.error(failed, error.message)
            elif isinstance(error, ReservoirError | OSError):
                log.error(failed, CommandFailed.of(error))
            else:
                log.exception(failed, f"unexpected {type(error).__name__}")
        else:
            self._is_in_force, self._loaded_at = True, time.time()
            log.info("reloaded the settings")

    def collect(self) -> Iterator[Metric]:
        help = "0 if the last reload failed, so that older settings are in force."
        yield GaugeMetricFamily(f"{self._prefix}_successful", help, self._is_in_force)
        help = "When the settings in force were loaded, in Unix time."
        yield GaugeMetricFamily(f"{self._prefix}_success_timestamp_seconds", help, self._loaded_at)


async def read_aside(read: Callable[[], T]) -> T:
    """A file on a mount that hangs must stall neither the requests nor later reloads."""
    try:
        # Not `wait_for`: in Python 3.11 it can swallow the cancellation that stops the server.
        async with asyncio.timeout(READ_SECONDS):
            return await asyncio.to_thread(read)
    except TimeoutError:
        raise UsageError(
            f"the files were not read within {READ_SECONDS:g} s; is one a pipe, or on a dead mount?"
        ) from None
