"""Every way in which a call can fail, and what to do about each."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any, NamedTuple

from msgspec import UNSET

from reservoir.model.problems import ErrorResponse, Problem


class Reason(NamedTuple):
    status: int
    retryable: bool
    action: str


_DRAIN = "Restore or speed up the consumer, or raise the limit."
_FREE_DISK = "Free disk space or drain the backlog; admission reopens by itself."

REASONS = {
    "invalid_event": Reason(400, False, "Correct the event and send it again."),
    "event_too_large": Reason(413, False, "Send a smaller event, or raise the limit."),
    "batch_too_large": Reason(413, False, "Split the batch, or raise the limit."),
    "idempotency_conflict": Reason(422, False, "Use a new key for a different body."),
    "paused": Reason(
        503, True, "Retry later. An operator ends it with `reservoir resume ingress`."
    ),
    "pending_rows": Reason(503, True, _DRAIN),
    "pending_bytes": Reason(503, True, _DRAIN),
    "dead_letters": Reason(503, True, "Redrive or purge dead letters, or raise the limit."),
    "disk_reserve": Reason(503, True, _FREE_DISK),
    "disk_unknown": Reason(503, True, "Make free space readable, or set unknown_disk to allow."),
    "storage_full": Reason(503, True, _FREE_DISK),
    "storage_read_only": Reason(503, True, "Make the database and its folder writable."),
    "storage_io": Reason(503, True, "Check the disk, the folder's permissions and the kernel log."),
    "storage_busy": Reason(503, True, "Find what holds the write lock, and retry."),
    "storage_corrupt": Reason(
        503,
        False,
        "Stop, keep a copy of the database and its -wal file, and run `reservoir check`. "
        "Restore a backup, or rescue what is left with `reservoir salvage`.",
    ),
    "outcome_unknown": Reason(503, True, "Retry with the same key, and check the disk."),
    "overloaded": Reason(503, True, "Retry shortly, with fewer requests at once."),
    "closed": Reason(503, True, "Retry once the reservoir is open again."),
    "lease_lost": Reason(409, False, "Leave these events alone; extend long leases in time."),
    "invalid_request": Reason(400, False, "Correct the request and send it again."),
    "unauthorized": Reason(401, False, "Send a valid token or signature."),
    "forbidden": Reason(403, False, "Use credentials or a handle that may do this."),
    "not_found": Reason(404, False, "Check the name or the path."),
    "request_timeout": Reason(408, True, "Send the request again, without stalling."),
    "conflict": Reason(409, False, "Resolve the conflict that the detail names."),
    "unsupported_encoding": Reason(415, False, "Send the body plain or as gzip."),
}

STORAGE_REASONS = (*(name for name in REASONS if name.startswith("storage_")), "outcome_unknown")
REFUSAL_REASONS = (
    "invalid_event",
    "event_too_large",
    "batch_too_large",
    "idempotency_conflict",
    "paused",
    "pending_rows",
    "pending_bytes",
    "dead_letters",
    "disk_reserve",
    "disk_unknown",
    "overloaded",
    "closed",
)


class ReservoirError(Exception):
    """The base of every exception here. `reason` is stable; `detail` is for people."""

    def __init__(
        self,
        reason: str,
        detail: str,
        *,
        limit: int | None = None,
        used: int | None = None,
        stream: str | None = None,
    ) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail
        self.limit = limit
        self.used = used
        self.stream = stream  # whose room ran out; None if it is the disk's, or no matter of room
        self.status, self.retryable, self.action = REASONS[reason]

    def response(self, /, **extra: object) -> ErrorResponse:
        """The body, status and headers that our server answers with, plus any `extra` members.

        The body has `detail`, which names the file if the error is from `open` or `backup`.
        """
        return Problem(
            title=HTTPStatus(self.status).phrase,
            status=self.status,
            reason=self.reason,
            detail=self.detail,
            accepted=None if self.reason == "outcome_unknown" else False,
            retryable=self.retryable,
            action=self.action,
            limit=UNSET if self.limit is None else self.limit,
            used=UNSET if self.used is None else self.used,
            stream=self.stream or UNSET,
            seqs=self.seqs if isinstance(self, LeaseLost) else UNSET,
        ).response(extra)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with the message alone, which breaks process pools.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InvalidRequest(ReservoirError, ValueError):
    """An argument or a setting is wrong, or the call is not allowed here."""

    def __init__(self, detail: str) -> None:
        super().__init__("invalid_request", detail)


class InvalidEvent(ReservoirError):
    """The event cannot be stored as it is."""


class BodyMismatch(InvalidEvent, ValueError):
    """The event's body does not fit the type that it was read as."""

    def __init__(self, detail: str) -> None:
        super().__init__("invalid_event", detail)


class EventTooLarge(ReservoirError):
    """The event or batch would not fit even an empty reservoir, so retrying cannot help."""


class CapacityRefused(ReservoirError):
    """There is no room now. Nothing was stored."""


class StorageFailed(ReservoirError):
    """The disk or the database failed. Nothing was stored, unless it is `outcome_unknown`."""


class ReservoirClosed(ReservoirError):
    """The reservoir is closed or closing."""

    def __init__(self, detail: str = "the reservoir is closed") -> None:
        super().__init__("closed", detail)


class LeaseLost(ReservoirError):
    """The claim no longer holds `seqs`. Its other events were settled."""

    def __init__(self, seqs: Iterable[int]) -> None:
        self.seqs = sorted(seqs)
        super().__init__(
            "lease_lost", f"the claim no longer holds {len(self.seqs)} of these events"
        )


class Unfinished(ReservoirError):
    """A replay or an import stopped part of the way, for this reason. `done` says how far."""

    def __init__(self, cause: ReservoirError, done: Any) -> None:
        detail = f"{cause.detail}; it stopped after {done.count} events, which are stored"
        super().__init__(
            cause.reason, detail, limit=cause.limit, used=cause.used, stream=cause.stream
        )
        self.action = cause.action
        self.done = done
