"""What is the same for a call whichever way it comes: its bound, and the members of its error."""

from typing import Any

from ars_adapter.model.errors import Fenced, ObjectsFailed
from ars_adapter.model.settings import ArsSettings
from reservoir import ReservoirError

# Beside its largest field, a request has other fields, and the escapes of JSON.
_REQUEST_BYTES_PER_BODY_BYTE = 2
_MIN_REQUEST_BYTES = 1024 * 1024


def max_request_bytes(settings: ArsSettings) -> int:
    return max(_REQUEST_BYTES_PER_BODY_BYTE * settings.max_body_bytes, _MIN_REQUEST_BYTES)


def facts_of(error: ReservoirError) -> dict[str, Any]:
    """The members that a problem has beyond the core's."""
    if isinstance(error, Fenced):
        # Its reason is also that of an item that is held, for which another server is no remedy.
        return {"fenced": True}
    return error.context if isinstance(error, ObjectsFailed) else {}
