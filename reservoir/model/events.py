"""Events on their way in and on their way out."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from reservoir.model import exact_json
from reservoir.model.errors import InvalidEvent
from reservoir.model.streams import DEFAULT

State = Literal["pending", "replaying", "delivered", "dead_letter"]


class NewEvent(Struct, frozen=True):
    """A value for `append_many`, with what `append` would take as keywords."""

    body: Any
    key: str | None = None
    content_type: str | None = None
    headers: Mapping[str, str] | None = None


class Receipt(Struct, frozen=True, gc=False):
    """Proof that an event is on disk. A duplicate's receipt is that of the first copy."""

    seq: int
    size: int
    duplicate: bool


class Origin(Struct, frozen=True, kw_only=True, gc=False):
    """The request that brought an event to a door, beyond its headers and body."""

    method: str = "POST"
    path: str = ""  # below the door
    query: str = ""  # as it was sent, less any token
    encoding: str | None = None  # its Content-Encoding, which the body still has
    has_content_type: bool = True
    proof: str | None = None  # the sender whose signature or token it passed


class Event(Struct, frozen=True, gc=False):
    """A stored event, as it stood when it was claimed or listed."""

    seq: int
    id: str
    body: bytes
    content_type: str
    key: str | None
    headers: dict[str, str]
    size: int
    accepted_at: float
    state: State
    attempts: int  # claims so far, this one included
    lapses: int  # leases on it that ran out
    error: str | None
    token: int | None  # the claim's; None if the event was only listed
    stream: str = DEFAULT
    origin: Origin | None = None  # None unless it came through a door

    def json(self) -> Any:
        try:
            return exact_json.decode(self.body)
        except (ValueError, RecursionError) as error:
            raise InvalidEvent("invalid_event", f"event {self.seq} is not JSON: {error}") from None

    def __hash__(self) -> int:
        return hash(self.id)


class Lease(NamedTuple):
    """The fields of a claimed event that are needed to settle it."""

    seq: int
    token: int
    stream: str = DEFAULT
