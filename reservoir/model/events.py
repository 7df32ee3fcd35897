"""Events on their way in and on their way out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypeVar, get_args, overload

from msgspec import Struct

from reservoir.model import exact_json, typed_values
from reservoir.model.errors import InvalidEvent
from reservoir.model.streams import DEFAULT

T = TypeVar("T")

State = Literal["pending", "replaying", "delivered", "dead_letter"]
STATES: tuple[State, ...] = get_args(State)

DAMAGED_ID = "damaged-"  # before the seq, where the true id can no longer be known
# A path below a door. It has no escape and no dot segment, so it means the same to every server.
PATH = re.compile(r"(/(?!\.\.?(/|$))[\w.~:@+=,-]+)+/?|/", re.ASCII)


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

    @overload
    def json(self) -> Any: ...
    @overload
    def json(self, *, type: type[T]) -> T: ...
    @overload
    def json(self, *, type: Any) -> Any: ...  # such as `Order | None`, which is no class
    def json(self, *, type: Any = Any) -> Any:
        """The body as dicts and lists, or as `type`, such as `Order` or `list[Order]`."""
        if type is not Any:
            return typed_values.decode(self.body, type, f"event {self.seq}")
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


@dataclass(frozen=True, kw_only=True)
class Replayed:
    count: int = 0
    damaged: int = 0  # left out
    # Set if some that were asked for may be gone: retention took events accepted up to this time.
    removed_until: float | None = None
    # To go on with a replay that stopped, pass these two with the same filters. A timedelta is not
    # the same later, so give its times as datetimes.
    after: int
    before: int


@dataclass(frozen=True)
class Imported:
    count: int = 0
    known: int = 0  # left out, since their streams knew their ids
    unmarked: int = 0  # stored without the mark of their sender's proof, and so never signed


def is_damaged(event: Event) -> bool:
    return event.id.startswith(DAMAGED_ID)


def time_text(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seq_in(id: str) -> int | None:
    """The seq that an event with this id has in the file that first accepted it."""
    found = re.fullmatch(r"[^-]+-([0-9]{1,18})", id)
    return int(found[1]) if found else None
