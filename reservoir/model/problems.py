"""An error as HTTP tells it (RFC 9457), for our own server and for anyone else's."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType, to_builtins

# A refusal costs us little and room can return at any moment, so clients need not wait longer.
_RETRY_AFTER_SECONDS = "1"


class ErrorResponse(NamedTuple):
    """In the order of a Flask view's result, and of the arguments of Starlette's `Response`."""

    body: bytes
    status: int
    headers: dict[str, str]


# Its name and docstring appear in /openapi.json.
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

    def response(self, extra: Mapping[str, object]) -> ErrorResponse:
        headers = {"Content-Type": "application/problem+json", "X-Content-Type-Options": "nosniff"}
        if self.status == HTTPStatus.SERVICE_UNAVAILABLE:
            headers["Retry-After"] = _RETRY_AFTER_SECONDS
        elif self.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = "Bearer"
        # msgspec cannot encode the lone surrogates of a detail that quotes a non-UTF-8 header.
        body = json.dumps(to_builtins(self) | extra, separators=(",", ":")).encode()
        return ErrorResponse(body, self.status, headers)
