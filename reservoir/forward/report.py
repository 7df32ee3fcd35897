"""What the forwarder tells its operator: figures for the metrics, and a log that stays short."""

import logging
from collections import Counter
from collections.abc import Callable

from reservoir.forward.rules.send_queue import Action, Outcome
from reservoir.forward.sinks.base import Failure, FailureKind, presentable_traceback
from reservoir.model.errors import StorageFailed
from reservoir.model.events import Event
from reservoir.model.histogram import Histogram
from reservoir.model.snapshot import Delivery, DeliveryState
from reservoir.model.streams import DEFAULT
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.forward")

SEND_SECONDS_BOUNDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0)
REPEAT_SECONDS = 30.0
FAILURES_WORTH_A_WARNING = 5


class Report:
    def __init__(self, stream: str, sink_name: str, unix_time: Callable[[], float]) -> None:
        self._unix_time = unix_time
        self.stream = stream
        self._sink_name = sink_name
        self._prefix = "" if stream == DEFAULT else f"stream {stream}: "
        self.delivered = self.dead_lettered = self.leases_lost = self.storage_failures = 0
        self.failures: Counter[FailureKind] = Counter()
        self.failures_in_a_row = self.in_flight = 0
        self.backing_off = self.blocked = self.rejects_all = False
        # prometheus_client's own histogram would add a `_created` series to the metrics.
        self.send_seconds = Histogram(SEND_SECONDS_BOUNDS)
        self._throttle = Throttle(REPEAT_SECONDS)
        self._warned = False  # whether a failure was logged since the last delivery
        self._is_paused = False
        self._last_failure: Failure | None = None
        self._failed_at: float | None = None
        self._failing_since: float | None = None
        self._delivered_at: float | None = None

    def count_on_from(self, earlier: "Report") -> None:
        """For a forwarder that replaces one that has stopped, so that no counter goes back."""
        self.delivered, self.dead_lettered = earlier.delivered, earlier.dead_lettered
        self.leases_lost, self.storage_failures = earlier.leases_lost, earlier.storage_failures
        self.failures, self.send_seconds = earlier.failures, earlier.send_seconds
        if self._sink_name == earlier._sink_name:
            self._delivered_at = earlier._delivered_at

    def retired(self) -> None:
        """Its counters are still scraped, but no gauge may keep an alert firing."""
        self.failures_in_a_row = 0
        self.backing_off = self.blocked = False

    def delivery(self) -> Delivery:
        """Any thread may call this."""
        failure, since = self._last_failure, self._failing_since
        state: DeliveryState = "failing"
        if failure is None or since is None:
            state = "flowing"
        elif self.blocked:
            state = "blocked"
        elif failure.kind is FailureKind.REJECTED:
            # One rejected event does not show that the downstream will reject the others.
            many = self.rejects_all or self.failures_in_a_row >= FAILURES_WORTH_A_WARNING
            state = "rejecting" if many else "flowing"
        return Delivery(
            to=self._sink_name,
            state=state,
            failing_since=None if state == "flowing" else since,
            last_error=failure.error if failure else None,
            last_error_at=self._failed_at,
            last_delivered_at=self._delivered_at,
        )

    def pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._log(logging.INFO, "delivery is %s", "paused" if is_paused else "resumed")

    def started(self) -> None:
        self._log(logging.INFO, "forwarding to %s", self._sink_name)

    def sent(self, events: list[Event], failure: Failure | None, seconds: float) -> None:
        self.send_seconds.observe(seconds)
        if failure is None:
            self.delivered += len(events)
            if self._warned:
                self._log(logging.INFO, "forwarding to %s works again", self._sink_name)
            self.failures_in_a_row, self._warned = 0, False
            self._failing_since, self._delivered_at = None, self._unix_time()
            return
        if failure.raised and self._throttle.allows(type(failure.raised).__qualname__):
            self._log_traceback(events, failure.raised)
        # A traceback's frames would keep the events in memory.
        self._last_failure, self._failed_at = failure._replace(raised=None), self._unix_time()
        self._failing_since = self._failing_since or self._failed_at
        self.failures[failure.kind] += 1
        self.failures_in_a_row += 1
        rejected = failure.kind is FailureKind.REJECTED
        keeps_failing = self.backing_off or self.failures_in_a_row >= FAILURES_WORTH_A_WARNING
        if rejected and self.backing_off and self.rejects_all:
            message = (
                "forwarding to %(to)s waits, because it rejects every event. Mend it or, if they"
                " are really bad, raise max_rejections (--forward-max-rejections)."
                " Event %(seq)d: %(why)s"
            )
        elif self.blocked:
            message = "forwarding to %(to)s is blocked, in strict order, by event %(seq)d: %(why)s"
        elif keeps_failing and not rejected:
            message = "forwarding to %(to)s is failing: %(why)s"
        else:
            return
        facts = {"to": self._sink_name, "seq": events[0].seq, "why": failure.error}
        self._warned |= self._warn(message, facts)

    def recorded(self, outcome: Outcome, lost: int) -> None:
        if lost:
            self.leases_lost += lost
            self._warn("%d events passed to another claim, and may be delivered twice", lost)
        if outcome.action is Action.DEAD_LETTER and lost < len(outcome.events):
            self.dead_lettered += len(outcome.events) - lost
            message = "event %d is a dead letter (%d since the start): %s"
            self._warn(message, outcome.events[0].seq, self.dead_lettered, outcome.error)

    def storage_failed(self, error: StorageFailed) -> None:
        self.storage_failures += 1
        self._warn("forwarding waits for storage: %s. %s", error, error.action)

    def stream_missing(self) -> None:
        self._warn("forwarding waits, because the file has no such stream")

    def left_claimed(self, events: int) -> None:
        self._warn("%d events stay claimed until their leases run out", events)

    def _log(self, level: int, message: str, *arguments: object) -> None:
        log.log(level, self._prefix + message, *arguments)

    def _log_traceback(self, events: list[Event], error: BaseException) -> None:
        if not log.isEnabledFor(logging.ERROR):
            return
        what = "event" if len(events) == 1 else f"a batch of {len(events)} from event"
        message = self._prefix + "%s raised on %s %d"
        facts = self._sink_name, what, events[0].seq
        raised = type(error), error, error.__traceback__
        record = log.makeRecord(log.name, logging.ERROR, __file__, 0, message, facts, raised)
        # Formatters print this in place of their own text, which would show a URL's secrets.
        record.exc_text = presentable_traceback(error)
        log.handle(record)

    def _warn(self, message: str, *arguments: object) -> bool:
        """Log `message` and return True, unless it was logged lately."""
        if not self._throttle.allows(message):
            return False
        self._log(logging.WARNING, message, *arguments)
        return True
