"""Serves an application on a port, and answers the requests in flight before it stops."""

import asyncio
import errno
import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from reservoir.http.acceptor import Acceptor
from reservoir.http.gate import GATE, Gate
from reservoir.http.guard import Guard, Role
from reservoir.http.lane import Lane
from reservoir.http.settings import Access, HttpSettings
from reservoir.model.errors import InvalidRequest
from reservoir.model.limits import checked_integer

log = logging.getLogger("reservoir.http")

# At shutdown, uploads get this long to arrive, and then handlers get as long again to answer.
_GRACE_SECONDS = 4.0
_BACKLOG_CONNECTIONS = 1024

_File = str | os.PathLike[str] | None


@asynccontextmanager
async def listen(
    app: web.Application,
    *,
    host: str = "127.0.0.1",
    port: int = 8470,
    tls_cert: _File = None,
    tls_key: _File = None,
) -> AsyncIterator[str]:
    """Serves an application from `create_app` or a `Gate`, and gives its URL.

    Leaving the block answers what is in flight. Close the buffer after that.
    """
    async with serving(app, host, port, tls_cert, tls_key) as listener:
        yield listener.url


@dataclass(frozen=True)
class Listener:
    url: str
    _gate: Gate
    _acceptor: Acceptor
    _public_host: str | None

    @property
    def settings(self) -> HttpSettings:
        return self._gate.settings

    def prepare(self, settings: HttpSettings, cert: _File, key: _File) -> Callable[[], None]:
        """Checks these as a start would, in any thread. Gives the function that puts them in force.

        Requests in flight and open connections go on as they began.
        """
        gate, guard, tls = self._gate, Guard(settings), _tls_context(cert, key)
        if self._public_host:
            _require_protection(gate._open_roles(guard), settings.access, self._public_host)
        # A start on loopback would allow this. But a proxy may be in front, and the settings may
        # have been read while they were half written.
        if opened := sorted(gate._roles & guard.open_roles - gate._guard.open_roles):
            raise InvalidRequest(
                f"it would take no token to {' or '.join(opened)}, and a reload never opens a "
                "server up. Put the token back, or restart"
            )
        for name, door in self.settings.doors.items():
            if door.secrets and not settings.doors.get(name, door).secrets:
                raise InvalidRequest(
                    f"the door of {name} would take no secret, and a reload never opens a "
                    "server up. Put its sender back, or restart"
                )

        def switch_over() -> None:
            if self.settings.access.operate_token and not settings.access.operate_token:
                log.warning("there is no operate token any more, so nobody can use its routes")
            gate._switch_to(settings, guard)
            self._acceptor.tls = tls

        return switch_over


@asynccontextmanager
async def serving(
    app: web.Application, host: str, port: int, tls_cert: _File, tls_key: _File
) -> AsyncIterator[Listener]:
    """`listen`, for the commands, which also reload."""
    if GATE not in app:
        raise InvalidRequest("listen serves an application from create_app or from a Gate")
    gate = app[GATE]
    checked_integer("port", port, high=65535)
    tls = _tls_context(tls_cert, tls_key)
    addresses = await _resolve(host)
    public_host = None if all(map(_is_loopback, addresses)) else host
    if public_host:
        _require_protection(gate._open_roles(), gate.settings.access, host)

    runner = web.AppRunner(app, shutdown_timeout=_GRACE_SECONDS)
    await runner.setup()
    try:
        assert runner.server is not None
        try:
            listeners = _bind(addresses, port)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise InvalidRequest(f"cannot listen on {host} port {port}: {cause}") from error
        acceptor = Acceptor(listeners, runner.server, Lane(app), gate.settings, tls)
        try:
            name = f"[{host}]" if ":" in host else host
            url = f"{'https' if tls else 'http'}://{name}:{listeners[0].getsockname()[1]}"
            yield Listener(url, gate, acceptor, public_host)
        finally:
            acceptor.close()
            await gate._finish_uploads(_GRACE_SECONDS)
            await acceptor.wait_closed()
    finally:
        await runner.cleanup()


def _bind(addresses: list[str], port: int) -> list[socket.socket]:
    listeners: list[socket.socket] = []
    with ExitStack() as on_failure:
        for address in addresses:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            try:
                listener = socket.create_server(
                    (address, port), family=family, backlog=_BACKLOG_CONNECTIONS
                )
            except OSError as error:
                # A name such as localhost has an IPv6 address even where IPv6 is turned off.
                absent = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if absent and (listeners or address != addresses[-1]):
                    continue
                raise
            listener.setblocking(False)
            listeners.append(on_failure.enter_context(listener))
        on_failure.pop_all()
    return listeners


async def _resolve(host: str) -> list[str]:
    """The name is resolved only once, so that the addresses checked are the ones bound."""
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"cannot listen on {host!r}: {error}") from error
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _require_protection(roles: list[Role], access: Access, host: str) -> None:
    if not roles:
        return
    exposure = f"anyone who can reach {host} could {' and '.join(roles)}"
    if access.allow_unprotected:
        log.warning("%s, as allow_unprotected permits", exposure)
        return
    wanted = ["ingest_token (or a webhook secret)"] if "ingest" in roles else []
    if roles != ["ingest"]:
        wanted.append("operate_token")
    raise InvalidRequest(
        f"{exposure}: set {' and '.join(wanted)}, or allow_unprotected if the network is trusted"
    )


def _tls_context(cert: _File, key: _File) -> ssl.SSLContext | None:
    if cert is None:
        if key is not None:
            raise InvalidRequest("tls_key needs tls_cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would stop to ask for one on the terminal.
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise InvalidRequest(
            f"cannot use {cert} and {key or 'the key in it'} as a PEM certificate and its "
            f"unencrypted key: {error.strerror}"
        ) from error
    return context
