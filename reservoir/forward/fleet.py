"""A server's forwarders: one for each stream that has a destination, which a reload may change."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Protocol

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from reservoir.api.async_queue import AsyncStream
from reservoir.api.asynchronous import AsyncReservoir
from reservoir.forward.forwarder import Forwarder
from reservoir.forward.metrics import figures_of
from reservoir.forward.report import Report


class Destination(Protocol):
    """Two that are equal make forwarders that do the same."""

    def forwarder(self, stream: AsyncStream) -> Forwarder: ...


class Fleet(Collector):
    def __init__(self, buffer: AsyncReservoir) -> None:
        self._buffer = buffer
        self._wanted: Mapping[str, Destination] = {}
        self._running: dict[str, Forwarder] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # Also of the streams that are forwarded no more, or the totals would fall.
        self._reports: dict[str, Report] = {}
        self._stopping = asyncio.Event()

    def direct(self, wanted: Mapping[str, Destination]) -> None:
        """Starts, replaces and stops forwarders. One with the same destination is left alone."""
        before, self._wanted = self._wanted, {} if self._stopping.is_set() else wanted
        for name, forwarder in self._running.items():
            if self._wanted.get(name) != before.get(name):
                forwarder.stop()
        for name in self._wanted:
            if name not in self._tasks or self._tasks[name].done():
                self._tasks[name] = asyncio.create_task(self._forward(name))

    def stop(self) -> None:
        self._stopping.set()
        self.direct({})

    async def wait(self) -> None:
        """Until all have stopped. If one fails, it stops the others and raises that error."""
        await self._stopping.wait()
        for outcome in await asyncio.gather(*self._tasks.values(), return_exceptions=True):
            if outcome:
                raise outcome

    def collect(self) -> Iterator[Metric]:
        if reports := list(self._reports.values()):
            yield from figures_of(reports)

    async def _forward(self, name: str) -> None:
        """Each begins once the last has given its events back, so that strict order holds."""
        try:
            while destination := self._wanted.get(name):
                await self._run(name, destination.forwarder(AsyncStream(self._buffer._async, name)))
        except BaseException:
            self.stop()
            raise

    async def _run(self, name: str, forwarder: Forwarder) -> None:
        if earlier := self._reports.get(name):
            forwarder._report.count_on_from(earlier)
        self._running[name], self._reports[name] = forwarder, forwarder._report
        try:
            await forwarder.run()
        finally:
            del self._running[name]
            forwarder._report.retired()
