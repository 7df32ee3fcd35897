"""What each stream holds, and how much room that leaves for the others.

A stream may use its floor, and whatever the others have not taken of the common part. The `Pool`
keeps a running total of what is taken, so the answer costs the same with any number of streams.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct

from reservoir.model.streams import BOUNDED, Terms

PENDING, REPLAYING, DELIVERED, DEAD_LETTER = range(4)


class Pool:
    """What the streams of one file have in common."""

    def __init__(self) -> None:
        self.taken = dict.fromkeys(BOUNDED, 0)  # by all streams together, beyond their floors
        self.changed: set[str] = set()  # the streams whose figures are yet to be saved


class Usage(Struct, gc=False):
    """One stream. Change its totals only with `add`, `move` and `count`, which tell the pool."""

    name: str
    number: int  # it names the stream's tables
    terms: Terms
    pool: Pool

    # The `FIGURES`, which are stored. `storage/sqlite/schema.py` explains more of them.
    fresh_seq: int = 0
    pending_rows: int = 0
    pending_bytes: int = 0
    replaying_rows: int = 0
    replaying_bytes: int = 0
    delivered_rows: int = 0
    delivered_bytes: int = 0
    dead_letter_rows: int = 0
    dead_letter_bytes: int = 0
    key_rows: int = 0
    keys_cut_at: float | None = None
    quota_latch: str | None = None  # the quota that keeps admission shut, by its reason code
    total_accepted: int = 0
    total_acknowledged: int = 0
    dead_in_a_row: int = 0
    removed_until: float = 0.0

    def add(self, state: int, rows: int, size: int) -> None:
        if state in (PENDING, REPLAYING):
            self.count("pending_rows", rows)
            self.count("pending_bytes", size)
        if state == REPLAYING:
            self.replaying_rows += rows
            self.replaying_bytes += size
        elif state == DELIVERED:
            self.count("delivered_rows", rows)
            self.count("delivered_bytes", size)
        elif state == DEAD_LETTER:
            self.count("dead_letter_rows", rows)
            self.count("dead_letter_bytes", size)

    def move(self, old: int, new: int, rows: int, size: int) -> None:
        self.add(old, -rows, -size)
        self.add(new, rows, size)

    def count(self, figure: str, amount: int) -> None:
        before, floor = getattr(self, figure), self.terms.bounds[figure].floor
        if before > floor or before + amount > floor:
            self.pool.taken[figure] += self.would_take(figure, amount)
        self.pool.changed.add(self.name)
        setattr(self, figure, before + amount)

    def set_latch(self, reason: str | None) -> None:
        if reason != self.quota_latch:
            self.pool.changed.add(self.name)
            self.quota_latch = reason

    def would_take(self, figure: str, amount: int) -> int:
        """How much more of the common part it would have, after that much was added."""
        beyond: int = getattr(self, figure) - self.terms.bounds[figure].floor
        if beyond >= 0 and beyond + amount >= 0:
            return amount
        return max(beyond + amount, 0) - max(beyond, 0)

    def quota(self, figure: str, also_taken: int = 0) -> int | None:
        """How much it may hold now. That is below its floor, or even zero, in an overfull file."""
        floor, common, own = self.terms.bounds[figure]
        if common is None:
            return own
        used: int = getattr(self, figure)
        quota = (used if used > floor else floor) + common - self.pool.taken[figure] - also_taken
        return quota if own is None or quota < own else own

    def cap(self, figure: str) -> int | None:
        """Like `quota`, but never below its floor, however far other streams have overrun theirs.

        It is for dead letters, delivered events and keys, which can grow without being admitted.
        """
        floor, _, own = self.terms.bounds[figure]
        if (quota := self.quota(figure)) is None or quota >= floor:
            return quota
        return floor if own is None else min(floor, own)

    def is_empty(self) -> bool:
        return not (
            self.pending_rows or self.delivered_rows or self.dead_letter_rows or self.key_rows
        )

    def figures(self) -> tuple[Any, ...]:
        return _figures(self)

    def take_on(self, figures: Sequence[Any]) -> None:
        """Replace the figures with those read from the file."""
        for figure, value in zip(FIGURES, figures, strict=True):
            if value != (before := getattr(self, figure)):
                if figure in BOUNDED:
                    self.pool.taken[figure] += self.would_take(figure, value - before)
                setattr(self, figure, value)


FIGURES = Usage.__struct_fields__[Usage.__struct_fields__.index("fresh_seq") :]
_figures: Callable[[Usage], tuple[Any, ...]] = attrgetter(*FIGURES)
