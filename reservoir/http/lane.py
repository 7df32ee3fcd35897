"""The fast lane: takes a request that appends from aiohttp's parser straight to the group commit.

Most of what aiohttp spends on a request goes on its `Request`, its `Response` and a task. The lane
makes none of these. It has no parser and no rule of its own: aiohttp parses every byte, and the
gate and the route (`routes/intake.py`) judge the request, as they do on the usual way.

It takes only a request whose plain body has arrived with its head, and which those rules let
through. Nothing is then waited for but the disk. Any other it leaves untouched, for aiohttp.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from typing import Any

from aiohttp import HttpVersion, HttpVersion10, HttpVersion11, StreamReader, web
from aiohttp.http import SERVER_SOFTWARE, RawRequestMessage
from msgspec import Struct
from multidict import MultiMapping
from yarl import URL

from reservoir.engine.writer import result
from reservoir.http.body import BodyLimit
from reservoir.http.gate import GATE, ROUTES, verify
from reservoir.http.routes.intake import Intake
from reservoir.model.errors import ReservoirError
from reservoir.model.events import Receipt
from reservoir.senders.reception import Reply


class _Head(Struct):
    method: str
    rel_url: URL
    version: HttpVersion
    headers: MultiMapping[str]
    match_info: Mapping[str, str]
    remote: str | None


class Passage(Struct):
    """A request in the lane. Give it to `Lane.finish` once its outcome is done."""

    outcome: asyncio.Future[Any]  # of the append: the receipts, or an exception
    reply: Callable[[list[Receipt]], Reply]
    route: Intake
    head: _Head
    limit: BodyLimit
    size: int
    is_last: bool  # its client has asked for the connection to be closed


class Lane:
    def __init__(self, app: web.Application) -> None:
        self._gate, known = app[GATE], app[ROUTES]
        # Whatever its owner has added to the application must see every request.
        is_changed = (
            app.middlewares or app.on_response_prepare or set(app.router.routes()) - {*known}
        )
        self._intakes = [
            (route, added.get_info())
            for added, route in known.items()
            if isinstance(route, Intake) and not is_changed
        ]
        self._find = lru_cache(maxsize=512)(self._match)

    def take(
        self, message: RawRequestMessage, content: StreamReader, remote: str | None
    ) -> Passage | None:
        url, gate, uploads = message.url, self._gate, self._gate._uploads
        found = self._find(message.method, url.raw_path)
        if not found or message.upgrade or url.absolute:
            return None
        # nginx speaks HTTP/1.0 unless it is told otherwise, with a connection for each request.
        if (version := message.version) != HttpVersion11 and (
            version != HttpVersion10 or not message.should_close
        ):
            return None
        route, match_info = found
        head = _Head(message.method, url, version, message.headers, match_info, remote)
        try:
            verifier = gate._admit(route, head)
            terms, size = route.check_head(head), content.total_bytes
            if size > terms.on_loop_bytes or not uploads.has_arrived(head, content, terms.limit):
                return None
            body = b"".join(content._buffer) if size else b""  # this leaves it there for aiohttp
            if verifier:
                verify(verifier, head, body)
            verdict = terms.examine(head, body)
            if verdict.batch is None:
                return None
            outcome = route.store(verdict.batch)  # if this raises, it has queued nothing
        except Exception:
            return None  # aiohttp's handler will meet the same error, and count and answer it
        uploads.hold(size, terms.limit)
        return Passage(outcome, verdict.reply, route, head, terms.limit, size, message.should_close)

    def finish(self, passage: Passage) -> Reply:
        """Raises what no reason code covers, as a handler would."""
        self._gate._uploads.release(passage.size, passage.limit)
        outcome = passage.outcome.result()
        if isinstance(outcome, ReservoirError):
            passage.route._refused(passage.head, outcome)
            body, status, headers = outcome.response()
            return Reply(status, headers, body)
        return passage.reply(result(outcome))

    def _match(self, method: str, path: str) -> tuple[Intake, dict[str, str]] | None:
        """By the router's own patterns. A path with an escape is left for it to decode."""
        for route, info in self._intakes:
            if route.method == method and "%" not in path:
                if "pattern" in info and (match := info["pattern"].fullmatch(path)):
                    return route, match.groupdict()
                if info.get("path") == path:
                    return route, {}
        return None


def on_the_wire(reply: Reply, version: HttpVersion, is_last: bool) -> bytes:
    """As aiohttp would write it.

    The one header that can have a client's text is a door's Content-Type. The door repeats that
    only if it `is_one_line`, so it cannot add a header.
    """
    status, body = reply.status, reply.body
    head = _opening(version, status, is_last, int(time.time()))
    for name, value in reply.headers.items():
        head += f"{name}: {value}\r\n"
    if status != 204:
        head += f"Content-Length: {len(body)}\r\n"
    return (head + "\r\n").encode() + body


@lru_cache(maxsize=16)
def _opening(version: HttpVersion, status: int, is_last: bool, second: int) -> str:
    return (
        f"HTTP/1.{version.minor} {status} {responses.get(status, '')}\r\n"
        f"Date: {formatdate(second, usegmt=True)}\r\nServer: {SERVER_SOFTWARE}\r\n"
    ) + ("Connection: close\r\n" if is_last and version == HttpVersion11 else "")
