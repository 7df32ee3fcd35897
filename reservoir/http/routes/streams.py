"""Which stream a request is for. A path that names none is for `default`, or for all."""

from dataclasses import replace

from aiohttp import web

from reservoir.api.async_queue import AsyncStream
from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.http.body import BodyLimit
from reservoir.http.gate import Route
from reservoir.http.head import Head
from reservoir.model.errors import InvalidRequest, ReservoirError, StorageFailed
from reservoir.model.limits import MAX_INTEGER
from reservoir.model.streams import DEFAULT, NAME

PREFIX = "/v1/streams/{stream}"


class UnseenStream(Exception):
    """This process knows no stream of that name. `find` raises, or brings it up to date."""


def for_every_stream(*routes: Route) -> list[Route]:
    """Each of these routes at `/v1/…`, and again at `/v1/streams/NAME/…`."""
    named = (replace(route, path=PREFIX + route.path.removeprefix("/v1")) for route in routes)
    return [*routes, *named]


def name_in(head: Head) -> str:
    return head.match_info.get("stream", DEFAULT)


def check_query(buffer: AsyncReservoir, head: Head) -> None:
    """Only `/readyz` takes `?stream=`. To ignore it elsewhere would feed or purge the wrong stream.

    A value that is no stream's name is let through, since a sender's URL may have any query.
    """
    if not head.rel_url.raw_query_string:
        return
    meant = head.rel_url.query.get("stream")
    if meant in engine_of(buffer).store.terms and meant != name_in(head):
        raise InvalidRequest(f"name the stream in the path, not the query: /v1/streams/{meant}/...")


async def of_request(buffer: AsyncReservoir, request: web.Request) -> AsyncStream:
    check_query(buffer, request)
    return await find(buffer, name_in(request))


async def one_or_all(buffer: AsyncReservoir, request: web.Request) -> str | None:
    """For a route that is about the whole file, unless its path names a stream."""
    if "stream" in request.match_info:
        return (await of_request(buffer, request)).name
    if "stream" in request.query:
        raise InvalidRequest("name the stream in the path, not the query: /v1/streams/NAME/...")
    return None


async def find(buffer: AsyncReservoir, name: str) -> AsyncStream:
    """Reads the file only for a name that is new to this process: another may have made it."""
    engine = engine_of(buffer)
    if name in engine.store.terms:
        return AsyncStream(buffer._async, name)
    if name in engine.streams_awaiting_room:
        raise StorageFailed("storage_full", f"there is no room yet to make the stream {name}")
    if not NAME.fullmatch(name):
        raise ReservoirError("not_found", "a stream's name is 1 to 63 of a-z, 0-9, - and _")
    return await buffer.stream(name, create=False)


def event_limit(buffer: AsyncReservoir, name: str, *, inflates: bool = True) -> BodyLimit:
    if name not in (terms := engine_of(buffer).store.terms):
        raise UnseenStream
    most = terms[name].limits.max_event_bytes
    most = MAX_INTEGER if most is None else most
    return BodyLimit(most, "event_too_large", "max_event_bytes", name, len(terms), inflates)
