"""The keywords of `consume`, which runs the forwarder: see `forward/worker.py`."""

from collections.abc import Callable
from typing import Any, TypedDict

Handler = Callable[[Any], object]
"""A plain or async function of an `Event` or, with `batch_events`, of a list of them."""


class ConsumeOptions(TypedDict, total=False):
    """The keywords of `consume`."""

    until_empty: bool
    batch_events: int | None
    batch_bytes: int | None
    # The rest are the fields of `ForwardSettings`.
    max_failures: int | None
    concurrency: int
    rate_per_second: float | None
    ordered: bool
    timeout_seconds: float
    lease_seconds: float
    backoff_seconds: float
    max_backoff_seconds: float
    max_retry_after_seconds: float
    max_rejections: int | None
    max_strikes: int | None
    suspect_seconds: float
    max_lapses: int | None
