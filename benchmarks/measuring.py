"""What every benchmark shares: its inputs, its turns, and how a result is verified and reported."""

import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from reservoir import Reservoir

BATCH = 500
# A run ends early rather than meet the default quotas, which stay on.
MAX_EVENTS, MAX_BYTES = 900_000, 900_000_000


@dataclass(frozen=True)
class Trial:
    """One run of one contender, in an empty folder. It sends the bodies in rotation."""

    folder: Path
    bodies: list[bytes]
    seconds: float

    @property
    def path(self) -> Path:
        return self.folder / "events.db"

    @property
    def max_events(self) -> int:
        return min(MAX_EVENTS, int(MAX_BYTES / mean_size(self.bodies)))

    def first(self, events: int) -> list[bytes]:
        return list(islice(cycle(self.bodies), events))

    def in_batches(self) -> "Trial":
        """For a contender that sends one batch again and again, which is then the rotation."""
        return replace(self, bodies=self.first(BATCH))

    def with_one_body(self) -> "Trial":
        """For a tool that cannot rotate. It gets the body that is nearest the mean size."""
        mean = mean_size(self.bodies)
        return replace(self, bodies=[min(self.bodies, key=lambda body: abs(len(body) - mean))])

    def require_stored(self, stored: Iterable[bytes], answered: int, in_flight: int = 0) -> None:
        """Events that were still in flight when the run ended may be stored or not."""
        found, sent = Counter(stored), Counter(self.first(answered + in_flight))
        require(found <= sent, "each body is stored as it was sent, and no more often")
        require(found.total() >= answered > 0, f"{answered} events are stored: {found.total()} are")


class Result(NamedTuple):
    per_second: float
    p99_seconds: float | None = None  # of one call or request


Contender = Callable[[Trial], Result]
Turns = dict[str, list[Result]]
"""Each contender's results, by its name."""


def median_rate(results: Iterable[Result]) -> float:
    return statistics.median(result.per_second for result in results)


def json_body(size: int) -> bytes:
    return b'{"data":"%s"}' % Random(size).randbytes(size).hex()[: size - 11].encode()


def real_bodies(folder: str) -> list[bytes]:
    """Without the space around them, which a batch over HTTP would drop."""
    bodies = [path.read_bytes().strip() for path in sorted(Path(folder).glob("*.json"))]
    return bodies or sys.exit(f"{folder} has no .json files")


def mean_size(bodies: list[bytes]) -> float:
    return statistics.fmean(map(len, bodies))


def scratch(parent: str | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="benchmark-", dir=parent)


def in_turns(
    contenders: dict[str, Contender],
    turns: int,
    bodies: list[bytes],
    seconds: float,
    folder: str | None,
) -> Turns:
    """One run of each and then the next round, so that drift in the disk falls on all alike."""
    results: Turns = {name: [] for name in contenders}
    for turn in range(1, turns + 1):
        print(f"{mean_size(bodies):,.0f} bytes: turn {turn} of {turns}", file=sys.stderr)
        for name, contender in contenders.items():
            os.sync()  # or each would pay for writing back what the one before it left
            with scratch(folder) as own:
                results[name].append(contender(Trial(Path(own).resolve(), bodies, seconds)))
    return results


def repeat(call: Callable[[], object], seconds: float, at_most: int) -> list[float]:
    """How long each call took."""
    taken: list[float] = []
    end = (now := time.perf_counter()) + seconds
    while now < end and len(taken) < at_most:
        call()
        taken.append(-now + (now := time.perf_counter()))
    return taken


def timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def p99(seconds: Sequence[float]) -> float:
    return sorted(seconds)[len(seconds) * 99 // 100]


def fill(buffer: Reservoir, bodies: list[bytes], events: int) -> None:
    step, left = min(5_000, int(4_000_000 / mean_size(bodies))), islice(cycle(bodies), events)
    while batch := list(islice(left, step)):
        buffer.append_many(batch)


def require(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"Failed to verify that {claim}")


def verdict(target: str, met: bool) -> bool:
    print(f"  Target: {target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def print_table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for cells in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)
