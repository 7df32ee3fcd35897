"""Keeps a warning that can repeat without end from flooding the log."""

import math
import time
from collections.abc import Hashable


class Throttle:
    def __init__(self, every_seconds: float) -> None:
        self._every_seconds = every_seconds
        self._allowed_at: dict[Hashable, float] = {}

    def allows(self, topic: Hashable = None) -> bool:
        """True at most once in each interval, for each topic. Topics must be few."""
        now = time.monotonic()
        if now < self._allowed_at.get(topic, -math.inf) + self._every_seconds:
            return False
        self._allowed_at[topic] = now
        return True
