"""Wraps every handler: checks access, reads the body within limits, and turns errors into replies.

One wrapper does it all. Each middleware would cost every request a call, and would run only after
aiohttp had answered `Expect: 100-continue`, inviting the body of a request that we then refuse.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY, dataclass

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.registry import Collector

from reservoir.http.body import BodyLimit, BodyReader
from reservoir.http.denials import DenialCollector, Denials, Denied
from reservoir.http.guard import Guard, Role
from reservoir.http.head import Head
from reservoir.http.replies import problem_reply
from reservoir.http.settings import HttpSettings
from reservoir.model.errors import InvalidRequest, ReservoirClosed, ReservoirError
from reservoir.model.limits import MIB
from reservoir.senders.signatures import Message, Scheme

log = logging.getLogger("reservoir.http")

_SMALL_BODY = BodyLimit(256 * 1024)
_SMALL_BODIES_IN_FLIGHT_BYTES = 8 * MIB


@dataclass(frozen=True)
class Route:
    """`handler` gets the request and its whole body, and may raise any `ReservoirError`.

    A route whose `role` is None is open to anyone. With `max_body_bytes`, its bodies count towards
    `max_in_flight_bytes`. Without it, a body may be 256 KiB and counts towards a separate cap, so
    that consumers and health checks are answered however many uploads there are.
    The scrape token opens it too if it is `scrapable`.
    """

    method: str
    path: str
    handler: Callable[[web.Request, bytes], Awaitable[web.StreamResponse]]
    _: KW_ONLY
    role: Role | None
    max_body_bytes: int | None = None
    scrapable: bool = False

    _for_accounts = False  # true of the subclass in accounts.py

    async def _body_limit(self, request: web.Request) -> BodyLimit:
        """Called before any of the body is read, so it may also refuse the request."""
        return _SMALL_BODY if self.max_body_bytes is None else BodyLimit(self.max_body_bytes)

    def _refused(self, head: Head, error: ReservoirError) -> None:
        """Called for each request that is refused."""


class Gate:
    """Builds an application that `listen` can serve: `Gate(settings).app(routes)`."""

    def __init__(self, settings: HttpSettings | None = None) -> None:
        self.settings = settings = settings or HttpSettings()
        self.closing = False
        self._guard = Guard(settings)
        self._denials = Denials()
        self._denials.watch(settings.doors)
        self._roles: set[Role] = set()
        self._uploads = BodyReader(settings.max_in_flight_bytes, settings.read_timeout_seconds)
        self._small = BodyReader(_SMALL_BODIES_IN_FLIGHT_BYTES, settings.read_timeout_seconds)

    def app(self, routes: Iterable[Route]) -> web.Application:
        app = web.Application()
        app[GATE] = self
        app.on_startup.append(self._start)
        app.on_shutdown.append(self._close)

        by_path: dict[str, dict[str, Handler]] = {}
        by_handler: dict[Handler, Route] = {}
        for route in routes:
            methods = by_path.setdefault(route.path, {})
            methods[route.method] = self._guarded(route)
            by_handler[methods[route.method]] = route
            if route.method == "GET":
                methods["HEAD"] = methods["GET"]
            if route.role is not None:
                self._roles.add(route.role)
        for path, methods in by_path.items():
            resource = app.router.add_resource(path)
            for method, handler in (methods | {"*": _wrong_method(sorted(methods))}).items():
                resource.add_route(method, handler, expect_handler=_defer_expect)
        app.router.add_route("*", r"/{path:[\s\S]*}", _no_route, expect_handler=_defer_expect)
        app[ROUTES] = {added: by_handler.get(added.handler) for added in app.router.routes()}
        return app

    def collector(self, prefix: str) -> Collector:
        """For a Prometheus registry: `PREFIX_http_denied_total` by cause, and the doors' own."""
        return DenialCollector(self._denials, prefix)

    def _guarded(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            body = None
            try:
                verifier = self._admit(route, request)
                limit = await route._body_limit(request)
                reader = self._small if limit is _SMALL_BODY else self._uploads
                body = await reader.read(request, limit)
                if verifier:
                    verify(verifier, request, body)
                return await route.handler(request, body)
            except ReservoirError as error:
                route._refused(request, error)
                if isinstance(error, Denied):
                    # Log the route's path: the request's is a stranger's text and may hold a token.
                    self._denials.report(error, f"{route.method} {route.path}", request.remote)
                return _refusal(request, error)
            finally:
                if body is not None:
                    reader.release(len(body), limit)

        return handle

    def _admit(self, route: Route, head: Head) -> Scheme | None:
        """Raises, or admits. If it returns a verifier, the caller must `verify` the body."""
        if self.closing:
            raise ReservoirClosed("the server is shutting down")
        if route.role is None:
            return None
        return self._guard.admit(route.role, head, route.scrapable, route._for_accounts)

    def _switch_to(self, settings: HttpSettings, guard: Guard) -> None:
        """New requests meet these tokens, secrets and doors. The bounds on requests stay."""
        # With the last door gone, a proxy that was set up for it may well be there still.
        if self._guard.local_only and not guard.local_only:
            guard.local_only = True
            log.warning("until a restart, routes without a token still serve only local programs")
        self._denials.watch(settings.doors)
        self.settings, self._guard = settings, guard
        self._warn_of_open_routes()

    async def _start(self, _: web.Application) -> None:
        self._warn_of_open_routes()

    def _warn_of_open_routes(self) -> None:
        if self._guard.local_only and self._open_roles():
            log.warning(
                "ingest is protected, but stored events can be read without a token. Requests "
                "that show signs of a proxy are refused, but not every proxy leaves one: "
                "set operate_token"
            )

    def _open_roles(self, guard: Guard | None = None) -> list[Role]:
        """Those that anyone who can connect may use, now or under that guard."""
        guard = guard or self._guard
        local = {"ingest"} if guard.local_only else set()
        return sorted(self._roles & guard.open_roles - local)

    async def _finish_uploads(self, timeout_seconds: float) -> None:
        """Refuses new requests, and gives bodies that are on their way time to arrive."""
        self.closing = True
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_seconds
        while (self._uploads.uploading or self._small.uploading) and loop.time() < deadline:
            await asyncio.sleep(0.02)

    async def _close(self, _: web.Application) -> None:
        # By now aiohttp reads no more from any connection, so no upload can finish.
        self.closing = True
        self._uploads.close()
        self._small.close()


GATE = web.AppKey("gate", Gate)
# Each of aiohttp's routes that the gate added, with the `Route` that it serves, if any.
ROUTES = web.AppKey("routes", dict[web.AbstractRoute, Route | None])


def verify(verifier: Scheme, head: Head, body: bytes) -> None:
    if problem := verifier.problem_with(Message(head.headers, body)):
        raise Denied("wrong_signature", problem)


async def _defer_expect(request: web.Request) -> None:
    """Keeps aiohttp from answering `Expect`. The body's reader does, if it wants the body."""


async def _no_route(request: web.Request) -> web.Response:
    return _refusal(request, ReservoirError("not_found", f"there is no route {request.path!r}"))


def _wrong_method(methods: list[str]) -> Handler:
    allowed = ", ".join(methods)

    async def handle(request: web.Request) -> web.Response:
        error = InvalidRequest(f"this route takes {allowed}, not {request.method}")
        error.status = 405
        reply = _refusal(request, error)
        reply.headers["Allow"] = allowed
        return reply

    return handle


def _refusal(request: web.Request, error: ReservoirError) -> web.Response:
    reply = problem_reply(error)
    if not request.content.is_eof():
        # The rest of the body may never come, and the next request would be mistaken for it.
        # aiohttp discards what does come before it closes, so the client can still read the reply.
        reply.force_close()
    return reply
