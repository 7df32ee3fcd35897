"""What the forwarder tells its operator: figures for the metrics, and a log that stays short."""

import logging
from bisect import bisect_left
from collections import Counter

from reservoir.forward.rules.send_queue import Action, Verdict
from reservoir.forward.sinks.base import Failure, Kind
from reservoir.model.errors import StorageFailed
from reservoir.model.events import Event
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.forward")

SEND_SECONDS_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, float("inf"))
REPEAT_SECONDS = 30.0
FAILURES_WORTH_A_WARNING = 5


class Report:
    def __init__(self, sink_name: str) -> None:
        self._sink_name = sink_name
        self.delivered = self.dead_lettered = self.leases_lost = self.storage_failures = 0
        self.failures: Counter[Kind] = Counter()
        self.failures_in_a_row = self.in_flight = 0
        self.backing_off = self.blocked = self.rejects_all = False
        self.send_seconds_sum = 0.0
        self.send_seconds_counts = [0] * len(SEND_SECONDS_BOUNDS)
        self._throttle = Throttle(REPEAT_SECONDS)
        self._owes_all_clear = False

    def sent(self, events: list[Event], failure: Failure | None, seconds: float) -> None:
        self.send_seconds_sum += seconds
        self.send_seconds_counts[bisect_left(SEND_SECONDS_BOUNDS, seconds)] += 1
        if failure is None:
            self.delivered += len(events)
            if self._owes_all_clear:
                log.info("forwarding to %s works again", self._sink_name)
            self.failures_in_a_row, self._owes_all_clear = 0, False
            return
        self.failures[failure.kind] += 1
        self.failures_in_a_row += 1
        if self.backing_off and self.rejects_all and failure.kind is Kind.REJECTED:
            self._owes_all_clear |= self._warn(
                "forwarding to %s waits, because it rejects every event. Mend it or, if they are"
                " really bad, raise max_rejections (--forward-max-rejections). Event %d: %s",
                *(self._sink_name, events[0].seq, failure.error),
            )
        elif self.blocked:
            self._owes_all_clear |= self._warn(
                "forwarding to %s is blocked, in strict order, by event %d: %s",
                *(self._sink_name, events[0].seq, failure.error),
            )
        elif failure.kind is not Kind.REJECTED and (
            self.backing_off or self.failures_in_a_row >= FAILURES_WORTH_A_WARNING
        ):
            self._owes_all_clear |= self._warn(
                "forwarding to %s is failing, and will be retried: %s",
                *(self._sink_name, failure.error),
            )

    def recorded(self, verdict: Verdict, lost: int) -> None:
        if lost:
            self.leases_lost += lost
            self._warn("%d events passed to another claim, and may be delivered twice", lost)
        if verdict.action is Action.DEAD_LETTER and lost < len(verdict.events):
            self.dead_lettered += len(verdict.events) - lost
            self._warn(
                "event %d is a dead letter (%d since the start): %s",
                *(verdict.events[0].seq, self.dead_lettered, verdict.error),
            )

    def storage_failed(self, error: StorageFailed) -> None:
        self.storage_failures += 1
        self._warn("forwarding waits for storage: %s. %s", error, error.action)

    def _warn(self, message: str, *arguments: object) -> bool:
        """Log `message` unless it was logged lately, and say whether it was."""
        if not self._throttle.allows(message):
            return False
        log.warning(message, *arguments)
        return True
