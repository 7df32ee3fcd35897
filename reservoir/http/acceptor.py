"""Accepts connections, and never so many that the process runs out of file descriptors.

At the cap, a new connection waits in the kernel's queue while we close idle or stalled ones or,
if there are none, end the others after their next reply. The event loop's own server cannot do
this: it accepts a whole burst before reporting any, and never reports an unfinished TLS handshake.
"""

import asyncio
import heapq
import logging
import math
import os
import resource
import socket
import ssl
import sys
from contextlib import suppress
from functools import partial

import psutil
from aiohttp import web

from reservoir.http.connection import READ_BYTES, Connection
from reservoir.http.lane import Lane
from reservoir.http.settings import HttpSettings
from reservoir.throttle import Throttle

log = logging.getLogger("reservoir.http")

_ACCEPTS_AT_ONCE = 64
_PAUSE_SECONDS = 0.01
_WARN_EVERY_SECONDS = 60.0
# Finding the idlest connection takes a scan of them all, so each scan closes up to this share.
_SHARE_CLOSED_AT_ONCE = 1 / 32


def max_connections() -> int:
    """Half of the free file descriptors. The other half is for files and for forwarding."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return max(1, (limit - psutil.Process().num_fds()) // 2)


class Acceptor:
    def __init__(
        self,
        listeners: list[socket.socket],
        server: web.Server,
        lane: Lane,
        settings: HttpSettings,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.settings = settings
        self.lane = lane
        self.scratch = memoryview(bytearray(READ_BYTES))
        self.crowded = False
        self._listeners = listeners
        self._server = server
        self.tls = tls
        self._loop = asyncio.get_running_loop()
        self._max_connections = max_connections()
        self._sockets: dict[Connection, socket.socket] = {}
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._throttle = Throttle(_WARN_EVERY_SECONDS)
        self._watch()

    def forget(self, connection: Connection) -> None:
        self._sockets.pop(connection, None)

    def close(self) -> None:
        """Refuses new connections. Those that are established stay open."""
        if self._pause is not None:
            self._pause.cancel()
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
            listener.close()
        for connection in list(self._sockets):
            if self.tls and connection.transport is None:
                self._hang_up(connection)

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._opening)

    def _watch(self) -> None:
        self.crowded = False
        for listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        room = self._max_connections - len(self._sockets)
        if room <= 0:
            self._make_room("half of the file descriptors are connections")
        for _ in range(min(room, _ACCEPTS_AT_ONCE)):
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                # Something else in the process may have taken the descriptors.
                self._make_room(os.strerror(error.errno or 0))
                return
            connection = Connection(self._server, self)
            self._sockets[connection] = client
            task = self._loop.create_task(self._open(connection, client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: Connection, client: socket.socket) -> None:
        connect = partial(self._loop.connect_accepted_socket, lambda: connection, client)
        timeout_seconds = self.settings.read_timeout_seconds if self.tls else None
        try:
            client.setblocking(False)
            await connect(ssl=self.tls, ssl_handshake_timeout=timeout_seconds)
        except OSError:
            # The client left, or failed its handshake.
            client.close()
            self.forget(connection)

    def _make_room(self, cause: str) -> None:
        if self._throttle.allows():
            log.warning(
                "no room for more than %d connections (%s), so idle ones are being closed. "
                "For more, raise the limit on open files (ulimit -n)",
                len(self._sockets),
                cause,
            )
        now = self._loop.time()
        closable = [connection for connection in self._sockets if connection.closable_at() <= now]
        wanted = math.ceil(len(self._sockets) * _SHARE_CLOSED_AT_ONCE)
        for connection in heapq.nsmallest(wanted, closable, key=Connection.closable_at):
            self._hang_up(connection)
        self.crowded = not closable
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._watch)

    def _hang_up(self, connection: Connection) -> None:
        if connection.transport is not None:
            connection.transport.abort()
        else:
            # It is in its TLS handshake, which this makes fail. The client may have left already.
            with suppress(OSError):
                self._sockets[connection].shutdown(socket.SHUT_RDWR)
