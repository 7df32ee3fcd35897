"""The OpenAPI description. Schemas come from the types that the handlers use."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from reservoir.http import schemas as m
from reservoir.http.gate import Route
from reservoir.http.guard import Role
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.model.errors import REASONS
from reservoir.model.snapshot import Snapshot, StreamSnapshot
from reservoir.model.stored_event import StoredEvent
from reservoir.model.streams import NAME

Json = dict[str, Any]


class _Operation(NamedTuple):
    id: str
    summary: str
    request: type | Json | None
    reply: type | str  # or its media type
    errors: tuple[int, ...] = ()  # statuses besides the common ones that `_responses` adds
    status: int = 200


class _Endpoint(NamedTuple):
    """All that the description takes from a `Route`, so that applications can share one."""

    method: str
    path: str
    role: Role | None


_EVENT: Json = {"application/json": {"schema": {}}, "*/*": {}}
_LINES = "application/x-ndjson"
_QUERIES = (m.EventsQuery, m.FilterQuery, m.ImportQuery)
_NEED_A_BODY = (m.Selection, m.ReplayRequest, m.PauseRequest)
_BATCH = {
    "application/json": {"schema": {"type": "array", "items": {}, "minItems": 1}},
    _LINES: {},
}
_CLAIM = "POST /v1/claims/{token}"
_SETTLING = (404, 409)

_OPERATIONS = {
    "POST /v1/events": _Operation(
        "append", "Store one event of any content type.", _EVENT, m.Accepted, (422,), 202
    ),
    "POST /v1/events/batch": _Operation(
        "appendBatch", "Store all of these events, or none.", _BATCH, m.BatchAccepted, (422,), 202
    ),
    "POST /v1/claims": _Operation("claim", "Lease the oldest due events.", m.ClaimRequest, m.Claim),
    f"{_CLAIM}/ack": _Operation("ack", "Mark events delivered.", m.AckRequest, m.Count, _SETTLING),
    f"{_CLAIM}/retry": _Operation(
        "retry", "Hand events back for later.", m.RetryRequest, m.Count, _SETTLING
    ),
    f"{_CLAIM}/dead-letter": _Operation(
        "deadLetter", "Set events aside for an operator.", m.DeadLetterRequest, m.Count, _SETTLING
    ),
    f"{_CLAIM}/extend": _Operation(
        "extend", "Keep events for longer.", m.ExtendRequest, m.Count, _SETTLING
    ),
    "GET /v1/events": _Operation(
        "listEvents", "Look at events without claiming them.", m.EventsQuery, m.EventPage
    ),
    "GET /v1/search": _Operation(
        "search", "The same, but of all streams.", m.EventsQuery, m.EventPage
    ),
    "GET /v1/events/{seq}": _Operation("getEvent", "One event, whole.", None, StoredEvent, (404,)),
    "GET /v1/events/{seq}/body": _Operation(
        "getBody", "Its exact bytes, to download.", None, "application/octet-stream", (404, 409)
    ),
    "GET /v1/export": _Operation("export", "Events as JSON Lines.", m.FilterQuery, _LINES),
    "POST /v1/import": _Operation(
        "import", "Store exported events as they were.", m.ImportQuery, m.ImportReply, (404,)
    ),
    "POST /v1/replay": _Operation(
        "replay", "Append delivered events again.", m.ReplayRequest, m.ReplayReply
    ),
    "POST /v1/pause": _Operation("pause", "Stop ingress or delivery.", m.PauseRequest, m.Paused),
    "POST /v1/resume": _Operation("resume", "End a pause.", m.PauseRequest, m.Paused),
    "GET /v1/limits": _Operation("limits", "The limits and retention.", None, m.StoredLimits),
    "POST /v1/limits": _Operation("setLimits", "Change them.", m.LimitsRequest, m.StoredLimits),
    "POST /v1/dead-letters/redrive": _Operation(
        "redrive", "Make dead letters pending again.", m.Selection, m.Mended
    ),
    "POST /v1/dead-letters/purge": _Operation(
        "purge", "Delete dead letters.", m.Selection, m.Mended
    ),
    "GET /v1/capacity": _Operation("capacity", "Limits, usage and posture.", None, Snapshot),
    f"GET {streams.PREFIX}/capacity": _Operation(
        "capacityOfStream", "One stream's limits, usage and posture.", None, StreamSnapshot, (404,)
    ),
    "GET /v1/doors": _Operation("doors", "Each door, and what it has denied.", None, m.Doors),
    "GET /metrics": _Operation("metrics", "The same figures, for Prometheus.", None, "text/plain"),
    "GET /healthz": _Operation("health", "Route consumers by this.", None, m.Health),
    "GET /readyz": _Operation(
        "readiness", "Route producers by this: 503 while admission is shut.", None, m.Health, (404,)
    ),
}

_SECURITY_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer"},
    "githubSignature": {"type": "apiKey", "in": "header", "name": "X-Hub-Signature-256"},
    "webhookSignature": {"type": "apiKey", "in": "header", "name": "webhook-signature"},
}
_INGEST_HEADERS = {
    "Idempotency-Key": {"type": "string", "minLength": 1},
    "Content-Encoding": {"type": "string", "enum": ["gzip", "identity"]},
}
_STREAM = {"stream": {"type": "string", "pattern": f"^{NAME.pattern}$"}}
_IN_PATHS: Json = {**_STREAM, "token": {"type": "string"}, "seq": {"type": "integer"}}


def route(api: list[Route]) -> Route:
    endpoints = tuple(_Endpoint(each.method, each.path, each.role) for each in api)

    async def serve(request: web.Request, body: bytes) -> web.Response:
        return json_reply(_describe(endpoints))

    return Route("GET", "/openapi.json", serve, role=None)


@cache
def _describe(api: tuple[_Endpoint, ...]) -> Json:
    shapes = [shape for each in _OPERATIONS.values() for shape in (each.request, each.reply)]
    _, schemas = msgspec.json.schema_components(
        [m.Problem, *(shape for shape in shapes if isinstance(shape, type))],
        ref_template="#/components/schemas/{name}",
    )
    schemas["Problem"]["properties"]["reason"]["enum"] = list(REASONS)
    queries = {shape: schemas.pop(shape.__name__)["properties"] for shape in _QUERIES}
    paths: dict[str, Json] = defaultdict(dict)
    for each in api:
        paths[each.path][each.method.lower()] = _operation(each, queries)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "ingress-reservoir",
            "version": version("ingress-reservoir"),
            "description": "202 means on disk, 503 means later, and 413 means never. "
            "The doors at /in/NAME are left out, since each speaks its sender's protocol.",
        },
        # The URL is relative to this document, so that it is right under any prefix.
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SECURITY_SCHEMES},
    }


def _operation(route: _Endpoint, queries: Mapping[Any, Json]) -> Json:
    operation = _OPERATIONS.get(f"{route.method} {route.path}") or _in_stream(route)
    described: Json = {
        "operationId": operation.id,
        "summary": operation.summary,
        "tags": [route.role or "health"],
        "security": _security(route),
        "responses": _responses(route, operation),
    }
    if operation.request in _QUERIES:
        described["parameters"] = _parameters("query", queries[operation.request])
        if route.method == "POST":
            described["requestBody"] = {"required": True, "content": {_LINES: {}}}
    elif isinstance(operation.request, dict):
        described["parameters"] = _parameters("header", _INGEST_HEADERS)
        described["requestBody"] = {"required": True, "content": operation.request}
    elif operation.request is not None:
        required = operation.request in _NEED_A_BODY
        described["requestBody"] = {"required": required, "content": _content(operation.request)}
    if in_path := {name: kind for name, kind in _IN_PATHS.items() if f"{{{name}}}" in route.path}:
        described["parameters"] = _parameters("path", in_path) + described.get("parameters", [])
    elif route.path == "/readyz":
        described["parameters"] = _parameters("query", _STREAM)
    return described


def _in_stream(route: _Endpoint) -> _Operation:
    """A named stream's route is described as the same route of `default` is."""
    plain = _OPERATIONS[f"{route.method} /v1{route.path.removeprefix(streams.PREFIX)}"]
    return plain._replace(id=f"{plain.id}InStream", errors=(404, *plain.errors))


def _security(route: _Endpoint) -> list[Json]:
    if route.role is None:
        return []
    schemes = _SECURITY_SCHEMES if route.role == "ingest" else ["token"]
    # The empty requirement stands for a server that has no token for this role.
    return [*({name: []} for name in schemes), {}]


def _responses(route: _Endpoint, operation: _Operation) -> Json:
    reply = operation.reply
    content = {reply: {}} if isinstance(reply, str) else _content(reply)
    responses: Json = {str(operation.status): {"description": "Done.", "content": content}}
    errors = {503, *operation.errors}
    if route.role is not None:
        errors |= {400, 401, 403}
    if route.method == "POST":
        errors |= {408, 413, 415}
    for status in sorted(errors):
        reasons = [f"`{name}`" for name, reason in REASONS.items() if reason.status == status]
        responses[str(status)] = {
            "description": f"Refused: {', '.join(reasons)}.",
            "content": _content(m.Problem, "application/problem+json"),
        }
    responses["503"]["headers"] = {"Retry-After": {"required": True, "schema": {"type": "integer"}}}
    return responses


def _parameters(place: str, schemas: Json) -> list[Json]:
    return [
        {"name": name, "in": place, "required": place == "path", "schema": schema}
        for name, schema in schemas.items()
    ]


def _content(shape: type, media_type: str = "application/json") -> Json:
    return {media_type: {"schema": {"$ref": f"#/components/schemas/{shape.__name__}"}}}
