"""The doors, at `/in/NAME`: a sender's request is proved, and then stored as it came."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from reservoir.api.async_queue import AsyncStream
from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.engine.streams import declare
from reservoir.http.body import BodyLimit
from reservoir.http.denials import Denied
from reservoir.http.gate import Gate, Route
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.schemas import Doors, DoorState
from reservoir.model.batches import Batch
from reservoir.model.errors import InvalidRequest, ReservoirError
from reservoir.model.streams import StreamChange
from reservoir.senders.reception import Headers, Reception, Reply
from reservoir.senders.signatures import Message
from reservoir.senders.table import SENDERS
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.http")

_PATH = "/in/{stream}{path:(?:/.*)?}"
# A larger request is examined in a thread, since the event loop serves every other sender too. A
# form or a header that is all escapes takes about a third of a second for each MiB.
_EXAMINE_ON_LOOP_BYTES = 32 * 1024
# The door that checked the head must check the body too, though a reload may come between them.
_RECEPTION = web.RequestKey("reception", Reception)


@dataclass(frozen=True, kw_only=True)
class _DoorRoute(Route):
    doors: "DoorRoutes"

    async def _body_limit(self, request: web.Request) -> BodyLimit:
        self.doors.check_head(request)
        limit = await streams.event_limit(self.doors.buffer, streams.name_in(request))
        return limit._replace(inflates=False)

    def _refused(self, request: web.Request, error: ReservoirError) -> None:
        streams.count_refusal(self.doors.buffer, streams.name_in(request), error)


class DoorRoutes:
    def __init__(self, buffer: AsyncReservoir, gate: Gate) -> None:
        self.buffer = buffer
        self._gate = gate
        self._throttle = Throttle(every_seconds=60)

    @property
    def _doors(self) -> dict[str, Reception]:
        return self._gate._guard.doors

    def routes(self) -> list[Route]:
        route = partial(_DoorRoute, path=_PATH, handler=self._receive, role=None, doors=self)
        return [route("POST"), route("PUT")]

    def listing(self) -> Route:
        return Route("GET", "/v1/doors", self._list, role="operate")

    async def _list(self, request: web.Request, body: bytes) -> web.Response:
        doors = {}
        for name, reception in self._doors.items():
            sender, denied = reception.door.sender, self._gate._denials.doors[name]
            doors[name] = DoorState(sender, denied.counts, denied.last_at, denied.last_detail)
        return json_reply(Doors(doors))

    async def make_streams(self, _: web.Application) -> None:
        engine = engine_of(self.buffer)
        changes = {
            name: StreamChange(usual=SENDERS[reception.door.sender].usual_settings())
            for name, reception in self._doors.items()
            if name not in engine.streams_awaiting_room
        }
        if changes:
            await asyncio.to_thread(declare, engine, changes)
        for name in changes:
            if original := engine.store.terms[name].own.copy_of:
                raise InvalidRequest(f"{name} is a copy of {original}, so it can have no door")

    def check_head(self, request: web.Request) -> None:
        """Refuses all that can be refused before the body is read."""
        name, headers = streams.name_in(request), request.headers
        if not (reception := self._doors.get(name)):
            raise self._not_found(None, "there is no door of that name")
        request[_RECEPTION] = reception
        if reception.scheme:
            wanted = reception.scheme.headers
            if not any(map(headers.__contains__, wanted)) and not reception.open_handshake(headers):
                raise Denied("no_credentials", f"this door needs a signature in {wanted[0]}", name)
        elif not reception.door.secrets:
            self._gate._guard.refuse_web_pages(headers, name)
        elif not (tokens := reception.tokens_in(headers, request.rel_url.raw_query_string)):
            raise Denied("no_credentials", "this door needs its token", name)
        elif not reception.knows(tokens):
            raise Denied("wrong_token", "that is not this door's token", name)
        if (path := request.match_info["path"]) and path not in reception.door.paths:
            advice = "remove the final / from the URL" if path == "/" else "list it in `paths`"
            raise self._not_found(name, f"this door has no such path; {advice}")

    def _not_found(self, door: str | None, detail: str) -> ReservoirError:
        """A sender with a mistyped URL must not go unnoticed. The URL may hold a secret, though."""
        if self._doors and self._throttle.allows(door):
            where = f"the door of {door}" if door else "/in/"
            log.warning("answered 404 at %s: %s (logged at most once a minute)", where, detail)
        return ReservoirError("not_found", detail)

    async def _receive(self, request: web.Request, body: bytes) -> web.Response:
        name, headers = streams.name_in(request), request.headers
        reception = request[_RECEPTION]
        if handshake := reception.open_handshake(headers):
            return _response(handshake)
        query = request.rel_url.raw_query_string
        message = Message(headers, body, request.match_info["path"], query)
        examine = partial(_examine, reception, name, request.method, headers, message)
        is_large = len(body) + sum(map(len, headers.values())) > _EXAMINE_ON_LOOP_BYTES
        found = await asyncio.to_thread(examine) if is_large else examine()
        if isinstance(found, Reply):
            return _response(found)
        await AsyncStream(self.buffer._async, name)._store(found)
        return _response(reception.reply(headers))


def _examine(
    reception: Reception, name: str, method: str, headers: Headers, message: Message
) -> Batch | Reply:
    """All of the work that grows with the request. Gives the event, or the reply to a handshake."""
    if reception.scheme and (problem := reception.scheme.problem_with(message)):
        raise Denied("wrong_signature", problem, name)
    handshake = reception.signed_handshake(message.body)
    return handshake or reception.batch(name, method, headers, message)


def _response(reply: Reply) -> web.Response:
    return web.Response(status=reply.status, headers=reply.headers, body=reply.body)
