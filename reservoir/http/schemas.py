"""The types of requests and replies. Their names and docstrings appear in /openapi.json."""

import codecs
from operator import attrgetter
from typing import Annotated, Literal, Self, TypeVar

import msgspec
from aiohttp import web
from msgspec import UNSET, Meta, Struct, UnsetType

from reservoir.http.json_bodies import wrong_encoding
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import Event, Origin, State
from reservoir.model.json_text import problem_with, with_whole_characters
from reservoir.model.limits import MAX_INTEGER, MIB

# A claim's token lists its events, and must fit in a URL.
MAX_REPLY_EVENTS = 1000
MAX_REPLY_BYTES = 4 * MIB
_YEAR_SECONDS = 365 * 86400

Positive = Annotated[int, Meta(ge=1, le=MAX_INTEGER)]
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


class EventsQuery(_ClientInput):
    state: State | UnsetType = UNSET
    after: Annotated[int, Meta(ge=0, le=MAX_INTEGER)] = 0
    limit: HowMany = 100


class Accepted(Struct):
    seq: int
    duplicate: bool


class BatchAccepted(Struct):
    count: int
    first_seq: int
    last_seq: int
    duplicate: bool


class StoredEvent(Struct):
    """Has `body` if the bytes are UTF-8, and otherwise `body_base64`."""

    seq: int
    stream: str
    id: str
    state: str
    attempts: int
    accepted_at: float
    size: int
    error: str | None
    content_type: str
    key: str | None
    headers: dict[str, str]
    origin: Origin | None
    body: str | UnsetType = UNSET
    body_base64: bytes | UnsetType = UNSET

    @classmethod
    def of(cls, event: Event) -> Self:
        stored = cls(*_copied_fields(event))
        try:
            stored.body = event.body.decode()
        except UnicodeDecodeError:
            stored.body_base64 = event.body
        return stored


_copied_fields = attrgetter(*(name for name in StoredEvent.__struct_fields__ if "body" not in name))


class Claim(Struct):
    """The token is null when there are no events."""

    token: str | None
    events: list[StoredEvent]


class EventPage(Struct):
    """Pass `next_after` as `after` for the next page. It is null on the empty page at the end."""

    events: list[StoredEvent]
    next_after: int | None


class Count(Struct):
    count: int


class Mended(Struct, omit_defaults=True):
    """`left` counts the chosen events that were not changed. `reason` and `detail` say why."""

    count: int
    left: int = 0
    reason: str = ""
    detail: str = ""
    action: str = ""


class Health(Struct):
    status: Literal["ok"]


class Problem(Struct):
    """`reason` is stable. `accepted` is null when a failed sync leaves the outcome unknown."""

    title: str
    status: int
    reason: str
    detail: str
    accepted: bool | None
    retryable: bool
    action: str
    limit: int | UnsetType = UNSET
    used: int | UnsetType = UNSET
    stream: str | UnsetType = UNSET
    seqs: list[int] | UnsetType = UNSET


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
    query = {name: value for name, value in request.query.items() if value}
    try:
        return msgspec.convert(query, shape, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InvalidRequest(f"in the query: {error}") from None
