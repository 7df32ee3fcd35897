"""What a reservoir reports about itself."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from reservoir.model.limits import Compression, Limits, Retention

DeliveryState = Literal["flowing", "failing", "rejecting", "blocked"]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What is reported both of each stream and of the whole file."""

    admitting: bool
    limiting: str | None  # the reason code, while events are refused
    action: str | None  # what an operator can do about it
    limits: Limits
    retention: Retention
    compression: Compression

    # Pending includes replaying, as the quotas do.
    pending_rows: int
    pending_bytes: int
    replaying_rows: int
    replaying_bytes: int
    delivered_rows: int
    delivered_bytes: int
    dead_letter_rows: int
    dead_letter_bytes: int
    oldest_pending_at: float | None
    oldest_pending_seconds: float | None
    rows_utilization: float | None
    bytes_utilization: float | None

    key_rows: int
    # Set while `max_keys` makes keys be forgotten sooner than `Retention.keys` asks.
    keys_shortened_to_seconds: float | None

    # These count what this handle has seen since it was opened.
    events_accepted: int
    events_duplicate: int
    events_acknowledged: int
    events_damaged: int  # found so by a claim, and set aside
    refusals: dict[str, int]

    detail: str | None = None  # more about `limiting`, for people
    # Unix times. This one is when this handle first found events being refused, if it has.
    limiting_since: float | None = None
    ingress_paused_at: float | None = None
    delivery_paused_at: float | None = None

    def as_dict(self) -> dict[str, Any]:
        """The same figures as plain JSON values."""
        figures: dict[str, Any] = msgspec.to_builtins(self)
        return figures


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """How a stream's forwarder is faring, going by its latest sends. Times are Unix times."""

    to: str  # with no path and no credentials
    state: DeliveryState
    failing_since: float | None  # the first failure since the last delivery
    last_error: str | None
    last_error_at: float | None
    last_delivered_at: float | None


@dataclass(frozen=True, kw_only=True)
class StreamSnapshot(Figures):
    """One stream. A copy's posture is that of its original.

    In `limits` and `retention`, each of the file's bounds is the most that the stream could hold.
    """

    name: str
    copy_of: str | None
    limiting_stream: str | None  # whose room has run out: itself, its original or a copy
    # What it may hold now, given what the others hold. The utilizations are shares of these.
    quota_rows: int | None
    quota_bytes: int | None
    floor_rows: int
    floor_bytes: int
    # By all processes, since the stream was made or the file was migrated.
    total_accepted: int
    total_acknowledged: int
    # Admission reopens once these figures of `limiting_stream` are down to these levels.
    drain_to: dict[str, int] = field(default_factory=dict)
    delivery: Delivery | None = None  # None unless a forwarder runs on this handle


@dataclass(frozen=True, kw_only=True)
class Snapshot(Figures):
    """One consistent look at a reservoir. Its cost does not depend on the backlog.

    The posture and the pauses are those of `default`. The other figures are the file's totals.
    """

    version: int = 1
    owner: str | None
    streams: dict[str, StreamSnapshot]

    database_bytes: int
    wal_bytes: int
    disk_available_bytes: int | None
    disk_total_bytes: int | None
    disk_utilization: float | None
    disk_evidence: Literal["known", "unknown"]
    disk_to_free_bytes: int
    headroom_intact: bool
    ledger_repairs: int
    lost_events: int  # that recounts have found missing
    # Since any process last finished a whole pass of maintenance; None if none is known to have.
    maintenance_age_seconds: float | None = None
    taken_at: float | None = None  # Unix time

    # The rest counts what this handle has seen since it was opened.
    storage_failures: dict[str, int]
    commit_seconds_sum: float
    # Cumulative counts by upper bound in seconds, ending with "+Inf".
    commit_seconds_buckets: dict[str, int]
