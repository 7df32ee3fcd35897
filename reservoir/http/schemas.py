"""The types of requests and replies. Their names and docstrings appear in /openapi.json."""

import codecs
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import astuple

from reservoir.http.denials import Cause
from reservoir.http.json_bodies import wrong_encoding
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import State
from reservoir.model.json_text import problem_with, with_whole_characters
from reservoir.model.limits import MAX_INTEGER, MIB, Compression, Flow, Limits, Retention
from reservoir.model.problems import Problem as Problem
from reservoir.model.stored_event import StoredEvent

# A claim's token lists its events, and must fit in a URL.
MAX_REPLY_EVENTS = 1000
MAX_REPLY_BYTES = 4 * MIB
_YEAR_SECONDS = 365 * 86400

Positive = Annotated[int, Meta(ge=1, le=MAX_INTEGER)]
Seq = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
Seqs = Annotated[list[Positive], Meta(max_length=10_000)]
HowMany = Annotated[Positive, Meta(description=f"A reply holds at most {MAX_REPLY_EVENTS} events.")]
LeaseSeconds = Annotated[float, Meta(gt=0, le=_YEAR_SECONDS)]


class _ClientInput(Struct, forbid_unknown_fields=True):
    """Unknown fields are errors: an ack with `seqs` misspelt would settle the whole claim."""


class ClaimRequest(_ClientInput):
    limit: HowMany = 1
    lease_seconds: LeaseSeconds = 30
    wait_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0


class AckRequest(_ClientInput):
    # Null is refused: many clients write it for an empty list, which must not mean every event.
    seqs: Annotated[Seqs, Meta(description="Absent: the whole claim.")] | UnsetType = UNSET


class DeadLetterRequest(AckRequest):
    error: str | None = None


class RetryRequest(DeadLetterRequest):
    delay_seconds: Annotated[float, Meta(ge=0, le=_YEAR_SECONDS)] = 0


class ExtendRequest(AckRequest):
    lease_seconds: LeaseSeconds = 30


class Selection(_ClientInput):
    """Either `seqs`, or `all` set to true."""

    seqs: Seqs | None = None
    all: bool = False

    def __post_init__(self) -> None:
        if (self.seqs is not None) == self.all:
            raise ValueError('send either {"seqs": [...]} or {"all": true}')


class _Filters(_ClientInput):
    key: str | UnsetType = UNSET
    id: str | UnsetType = UNSET
    contains: Annotated[str, Meta(description="In the body or the key.")] | UnsetType = UNSET
    before: Seq | UnsetType = UNSET


class FilterQuery(_Filters):
    state: State | list[State] | UnsetType = UNSET
    after: Seq = 0
    since: datetime | UnsetType = UNSET  # in a query, that takes Unix time too
    until: datetime | UnsetType = UNSET


class EventsQuery(FilterQuery):
    limit: HowMany = 100
    newest_first: bool = False
    bodies: bool = True


class ReplayRequest(_Filters):
    """Any of the filters, or `all` set to true. A time is Unix time, or RFC 3339 text."""

    seqs: Seqs | UnsetType = UNSET
    after: Seq | UnsetType = UNSET
    since: float | datetime | UnsetType = UNSET
    until: float | datetime | UnsetType = UNSET
    all: bool = False

    def __post_init__(self) -> None:
        if set(map(type, astuple(self))) == {UnsetType, bool} and not self.all:
            raise ValueError('choose the events with a filter such as "since", or {"all": true}')


class ImportQuery(_ClientInput):
    trust: bool = False


class PauseRequest(_ClientInput):
    flow: Flow


class LimitsRequest(_ClientInput):
    """Only the fields that are named change. They are those of the reply, and null is off."""

    limits: dict[str, Any] = {}
    retention: dict[str, Any] = {}
    compression: Compression | None = None


class Accepted(Struct):
    seq: int
    duplicate: bool


class BatchAccepted(Struct):
    count: int
    first_seq: int
    last_seq: int
    duplicate: bool


class Claim(Struct):
    """The token is null when there are no events."""

    token: str | None
    events: list[StoredEvent]


class EventPage(Struct):
    """For the next page, pass `next_after` as `after` or, if newest first, `next_before`.

    Both are null on the empty page at the end. A search may have empty pages before that.
    """

    events: list[StoredEvent]
    next_after: int | None
    next_before: int | None = None


class Count(Struct):
    count: int


class Mended(Struct, omit_defaults=True):
    """`left` counts the chosen events that were not changed. `reason` and `detail` say why."""

    count: int
    left: int = 0
    reason: str = ""
    detail: str = ""
    action: str = ""


class _Outcome(Struct, kw_only=True, omit_defaults=True):
    count: int
    complete: Annotated[bool, Meta(description="If false, `reason` and `detail` say why.")]
    reason: str = ""
    detail: str = ""
    action: str = ""


class ReplayReply(_Outcome, kw_only=True):
    """To go on with one that stopped, send `after` and `before` with the same filters."""

    damaged: int
    removed_until: float | None
    after: int
    before: int


class ImportReply(_Outcome, kw_only=True):
    """`known` had been stored before. `unmarked` lost the mark of a proof, for want of trust."""

    known: int
    unmarked: int


class Paused(Struct):
    """The streams that are paused now."""

    ingress: list[str]
    delivery: list[str]


class StoredLimits(Struct):
    limits: Limits
    retention: Retention
    compression: Compression


class DoorState(Struct):
    """`denied` counts the 401s and 403s since this server started."""

    sender: str
    denied: dict[Cause, int]
    last_denied_at: float | None
    last_denial: str | None


class Doors(Struct):
    doors: dict[str, DoorState]


class Health(Struct):
    status: Literal["ok"]


Input = TypeVar("Input", bound=_ClientInput)


def parse_body(body: bytes, shape: type[Input]) -> Input:
    """Reads JSON whatever the content type says, since `curl -d` calls everything a form."""
    body = body.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    if problem := problem_with(body):
        raise InvalidRequest(wrong_encoding(body) or f"the body {problem}")
    try:
        return msgspec.json.decode(with_whole_characters(body), type=shape)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"in the body: {error}") from None


def parse_query(request: web.Request, shape: type[Input]) -> Input:
    query: dict[str, Any] = {name: value for name, value in request.query.items() if value}
    if "state" in query:
        query["state"] = ",".join(filter(None, request.query.getall("state"))).split(",")
    try:
        return msgspec.convert(query, shape, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        hint = "; a time looks like 2026-01-31T12:00:00Z, and + like %2B" * (
            "RFC3339" in str(error)
        )
        raise InvalidRequest(f"in the query: {error}{hint}") from None
