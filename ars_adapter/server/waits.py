"""Waits that have a bound: in time, or in time without progress."""

import asyncio
import time
from contextlib import suppress
from typing import Any


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class Pulse:
    """When some work last made progress. Any thread may `beat` it."""

    def __init__(self) -> None:
        self.at = time.monotonic()

    def beat(self) -> None:
        self.at = time.monotonic()

    async def lasts_until(self, end: asyncio.Future[Any], silence_seconds: float) -> bool:
        """Wait for `end`. Returns False as soon as there has been no beat for that long."""
        while not end.done() and (left := self.at + silence_seconds - time.monotonic()) > 0:
            await asyncio.wait([end], timeout=left)
        return end.done()
