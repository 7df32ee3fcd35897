"""The doors, at `/in/NAME`: a sender's request is proved, and then stored as it came."""

import asyncio
import logging
from functools import partial

from aiohttp import web

from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.engine.streams import declare
from reservoir.http.denials import Denied
from reservoir.http.gate import Gate, Route
from reservoir.http.head import Head
from reservoir.http.replies import json_reply
from reservoir.http.routes import streams
from reservoir.http.routes.intake import Intake, Terms, Verdict
from reservoir.http.schemas import Doors, DoorState
from reservoir.model.errors import InvalidRequest, ReservoirError
from reservoir.model.streams import StreamChange
from reservoir.senders.reception import Reception
from reservoir.senders.signatures import Message
from reservoir.senders.table import SENDERS
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.http")

_PATH = "/in/{stream}{path:(?:/.*)?}"
# This covers the headers too. A form or a header that is all escapes takes about a third of a
# second for each MiB.
_EXAMINE_ON_LOOP_BYTES = 32 * 1024


class DoorRoutes:
    def __init__(self, buffer: AsyncReservoir, gate: Gate) -> None:
        self._buffer = buffer
        self._gate = gate
        self._throttle = Throttle(every_seconds=60)

    @property
    def _doors(self) -> dict[str, Reception]:
        return self._gate._guard.doors

    def routes(self) -> list[Route]:
        route = partial(Intake, role=None, buffer=self._buffer, check_head=self._check_head)
        return [route("POST", _PATH), route("PUT", _PATH)]

    def listing(self) -> Route:
        return Route("GET", "/v1/doors", self._list, role="operate")

    async def _list(self, request: web.Request, body: bytes) -> web.Response:
        doors = {}
        for name, reception in self._doors.items():
            sender, denied = reception.door.sender, self._gate._denials.doors[name]
            doors[name] = DoorState(sender, denied.counts, denied.last_at, denied.last_detail)
        return json_reply(Doors(doors))

    async def make_streams(self, names: set[str]) -> set[str]:
        """Those of these doors. On a full disk it leaves out the new ones, and returns them."""
        engine = engine_of(self._buffer)
        changes = {
            name: StreamChange(usual=SENDERS[reception.door.sender].usual_settings())
            for name, reception in self._doors.items()
            if name in names
        }
        try:
            if changes:
                await asyncio.to_thread(declare, engine, changes)
        except ReservoirError as error:
            new = changes.keys() - engine.store.terms.keys()
            if error.reason != "storage_full" or not new:
                raise
            await self.make_streams(names - new)
            return new
        for name in changes:
            if original := engine.store.terms[name].own.copy_of:
                raise InvalidRequest(f"{name} is a copy of {original}, so it can have no door")
        return set()

    def _check_head(self, head: Head) -> Terms:
        name, headers = streams.name_in(head), head.headers
        if not (reception := self._doors.get(name)):
            raise self._not_found(None, "there is no door of that name")
        if reception.scheme:
            wanted = reception.scheme.headers
            if not any(map(headers.__contains__, wanted)) and not reception.open_handshake(headers):
                raise Denied("no_credentials", f"this door needs a signature in {wanted[0]}", name)
        elif not reception.door.secrets:
            self._gate._guard.refuse_web_pages(headers, name)
        elif not (tokens := reception.tokens_in(headers, head.rel_url.raw_query_string)):
            raise Denied("no_credentials", "this door needs its token", name)
        elif not reception.knows(tokens):
            raise Denied("wrong_token", "that is not this door's token", name)
        if (path := head.match_info["path"]) and path not in reception.door.paths:
            advice = "remove the final / from the URL" if path == "/" else "list it in `paths`"
            raise self._not_found(name, f"this door has no such path; {advice}")
        limit = streams.event_limit(self._buffer, name, inflates=False)
        on_loop_bytes = _EXAMINE_ON_LOOP_BYTES - sum(map(len, headers.values()))
        return Terms(limit, partial(_examine, reception, name), on_loop_bytes)

    def _not_found(self, door: str | None, detail: str) -> ReservoirError:
        """A sender with a mistyped URL must not go unnoticed. The URL may hold a secret, though."""
        if self._doors and self._throttle.allows(door):
            where = f"the door of {door}" if door else "/in/"
            log.warning("answered 404 at %s: %s (logged at most once a minute)", where, detail)
        return ReservoirError("not_found", detail)


def _examine(reception: Reception, name: str, head: Head, body: bytes) -> Verdict:
    headers = head.headers
    message = Message(headers, body, head.match_info["path"], head.rel_url.raw_query_string)
    if not (handshake := reception.open_handshake(headers)):
        if reception.scheme and (problem := reception.scheme.problem_with(message)):
            raise Denied("wrong_signature", problem, name)
        handshake = reception.signed_handshake(body)
    reply = handshake or reception.reply(headers)
    batch = None if handshake else reception.batch(name, head.method, headers, message)
    return Verdict(batch, lambda _: reply)
