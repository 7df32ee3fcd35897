"""A bound on how many accounts have calls under way, since each needs its database open.

Calls beyond it wait in line, by account: when an account's turn comes, all of its waiting calls go
in together. While anyone waits, even an account that has a slot sends its new calls to the line.
Otherwise busy accounts would never give their slots up.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ars_adapter.server.waits import is_set_within
from reservoir import CapacityRefused


class Slots:
    def __init__(self, limit: int, wait_seconds: float) -> None:
        self._limit = limit
        self._wait_seconds = wait_seconds
        self._calls: Counter[str] = Counter()
        self._line: dict[str, list[asyncio.Event]] = {}

    def is_held_by(self, account: str) -> bool:
        return account in self._calls

    def is_wanted_by(self, account: str) -> bool:
        return account in self._calls or account in self._line

    @asynccontextmanager
    async def held(self, account: str) -> AsyncIterator[None]:
        """Raises `overloaded` if the account's turn does not come in time."""
        turn = asyncio.Event()
        self._line.setdefault(account, []).append(turn)
        try:
            self._let_in()
            if not await is_set_within(turn, self._wait_seconds):
                detail = (
                    f"for {self._wait_seconds:g} s, too many other accounts had calls under way "
                    "(max_open_accounts)"
                )
                raise CapacityRefused(
                    "overloaded", detail, limit=self._limit, used=len(self._calls)
                )
            yield
        finally:
            if turn.is_set():
                self._calls -= Counter([account])
            else:
                self._line[account].remove(turn)
                if not self._line[account]:
                    del self._line[account]
            self._let_in()

    def _let_in(self) -> None:
        while self._line:
            account = next(iter(self._line))
            if account not in self._calls and len(self._calls) >= self._limit:
                return
            for turn in self._line.pop(account):
                self._calls[account] += 1
                turn.set()
