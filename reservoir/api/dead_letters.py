"""Why redriving all dead letters left some, for the command and the route to say alike."""

from reservoir.model.errors import CapacityRefused, EventTooLarge, ReservoirError
from reservoir.model.events import Event
from reservoir.model.snapshot import Snapshot


def why_left(oldest: Event, now: Snapshot) -> ReservoirError:
    """Dead letters move oldest first, so the oldest that is left holds up the rest."""
    max_rows, max_bytes = now.limits.max_pending_rows, now.limits.max_pending_bytes
    letter = f"dead letter {oldest.seq} has {oldest.size} bytes"
    error: ReservoirError
    if max_bytes and oldest.size > max_bytes:
        error = EventTooLarge("event_too_large", f"{letter}, and max_pending_bytes is {max_bytes}")
        error.action = "Raise the limit, purge that one, or redrive the others by seq."
        return error
    if max_rows is not None and now.pending_rows >= max_rows:
        detail = f"{now.pending_rows} events are pending, at a limit of {max_rows}"
        error = CapacityRefused("pending_rows", detail)
    elif max_bytes is not None and (not max_bytes or now.pending_bytes + oldest.size > max_bytes):
        detail = f"{letter}, and {now.pending_bytes} are pending, at a limit of {max_bytes}"
        error = CapacityRefused("pending_bytes", detail)
    else:
        detail = "they did not fit until a consumer made room just now, or have failed since"
        error = CapacityRefused("dead_letters", detail)
    error.action = "Redrive again when the backlog has room."
    return error
