"""The two shapes of a reply: JSON, and a problem (RFC 9457)."""

import msgspec
from aiohttp import web

from reservoir.model.errors import ReservoirError
from reservoir.senders.reception import Reply

_encode = msgspec.json.Encoder().encode
_JSON = {"Content-Type": "application/json"}


def as_json(value: object, status: int) -> Reply:
    return Reply(status, _JSON, _encode(value))


def json_reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode(value), status=status, headers=_JSON)


def problem_reply(error: ReservoirError, **extra: object) -> web.Response:
    """The error as `application/problem+json`, with any `extra` members."""
    body, status, headers = error.response(**extra)
    return web.Response(body=body, status=status, headers=headers)
