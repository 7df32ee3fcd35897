"""A histogram in the shape that Prometheus expects.

prometheus_client has one, but the library does not load that package, and its histogram takes a
lock that an interrupt could leave held.
"""

from bisect import bisect_left
from itertools import accumulate


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.sum += value
        self._counts[bisect_left(self._bounds, value)] += 1

    def buckets(self) -> dict[str, int]:
        """Cumulative counts by upper bound, ending with "+Inf"."""
        return dict(zip((*map(str, self._bounds), "+Inf"), accumulate(self._counts), strict=True))
