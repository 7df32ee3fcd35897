"""A NATS JetStream subject as the downstream. Needs the `nats` extra."""

import asyncio
import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from reservoir.errors import InvalidRequest
from reservoir.events import Event
from reservoir.forward.sink import Failure, Kind, Sink, describe

CONNECT_SECONDS = 5
PING_SECONDS = 20
NO_TIMEOUT_SECONDS = 1e9  # the forwarder has its own

_SUBJECT = re.compile(r"[^\s.*>]+(\.[^\s.*>]+)*")
_TOO_LARGE_FOR_STREAM = (10054, 10097)  # JetStream's err_code for the message, and its headers


class NatsSink(Sink):
    """Publishes each event to `nats://host:port/subject`, and waits for the stream's ack.

    Credentials go before the host, as `user:password@` or `token@`. `tls://` requires TLS.
    """

    def __init__(self, url: str) -> None:
        try:
            import nats  # noqa: F401
        except ImportError:
            raise InvalidRequest(
                "forwarding to NATS needs the nats extra: install ingress-reservoir[nats]"
            ) from None
        try:
            parts = urlsplit(url.strip())
            port = parts.port or 4222
        except ValueError:
            parts = urlsplit("")
        self._subject = unquote(parts.path.removeprefix("/"))
        has_server = parts.scheme in ("nats", "tls") and parts.hostname
        if not has_server or parts.query or not _SUBJECT.fullmatch(self._subject):
            # Without the URL, which may hold a password.
            raise InvalidRequest("a NATS URL is nats://host:port/subject, with no wildcards")
        host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
        self._server = f"{parts.scheme}://{host}:{port}"
        self.name = f"{self._server}/{self._subject}"
        self._user, self._password = unquote(parts.username or ""), unquote(parts.password or "")
        self._secrets = [self._password or self._user]
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()

    def __repr__(self) -> str:
        return f"<NatsSink {self.name}>"

    async def send(self, events: list[Event]) -> Failure | None:
        from nats.errors import Error
        from nats.js.errors import APIError, NoStreamResponseError

        [event] = events
        # Headers named Nats-* are commands to the stream: Nats-Rollup would empty it.
        headers = {
            name: value
            for name, value in event.headers.items()
            if not name.lower().startswith("nats-") and name.lower() != "content-type"
        }
        headers |= {"Content-Type": event.content_type, "Nats-Msg-Id": event.id}
        try:
            connection = await self._connected()
            # The client counts only the body. The server counts headers too, and hangs up.
            size, limit = _message_bytes(event.body, headers), connection.client.max_payload
            if size > limit:
                return Failure(
                    Kind.REJECTED, f"{size} bytes with headers; the server takes {limit}"
                )
            await connection.publish(self._subject, event.body, headers)
        except NoStreamResponseError:
            return Failure(Kind.OUTAGE, f"no stream takes the subject {self._subject}")
        except APIError as error:
            kind = Kind.REJECTED if error.err_code in _TOO_LARGE_FOR_STREAM else Kind.OUTAGE
            return Failure(kind, describe(error, self._secrets))
        except (Error, OSError) as error:
            return Failure(Kind.OUTAGE, describe(error, self._secrets))
        return None

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        self._connecting = asyncio.Lock()  # the old one belongs to the event loop that used it
        if connection:
            await connection.close()

    async def _connected(self) -> "_Connection":
        async with self._connecting:
            if self._connection and self._connection.works():
                return self._connection
            if self._connection:
                await self._connection.close()
            connection = self._connection = _Connection()
            await connection.open(self._server, self._user, self._password)
            return connection


class _Connection:
    """Ends at its first error. The forwarder decides when to try again, not the client."""

    def __init__(self) -> None:
        from nats.aio.client import Client

        self.client = Client()
        self._ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    def works(self) -> bool:
        return self.client.is_connected and not self._ended.done()

    async def open(self, server: str, user: str, password: str) -> None:
        from nats.errors import NoServersError

        try:
            await self.client.connect(
                server,
                allow_reconnect=False,
                # Even so, the first connection would be tried for two minutes; zero is for ever.
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_SECONDS,
                ping_interval=PING_SECONDS,
                user=user if password else None,
                password=password or None,
                token=None if password else user or None,
                closed_cb=self._end,
                error_cb=self._end,
            )
        except NoServersError:
            raise self._ended.result() from None

    async def publish(self, subject: str, body: bytes, headers: dict[str, str]) -> None:
        """Return only on the stream's ack."""
        ack = asyncio.create_task(
            self.client.jetstream().publish(subject, body, NO_TIMEOUT_SECONDS, headers=headers)
        )
        try:
            # The client would go on waiting for an ack that can no longer come.
            await asyncio.wait((ack, self._ended), return_when=asyncio.FIRST_COMPLETED)
            if not ack.done():
                raise self._ended.result()
            ack.result()
        finally:
            ack.cancel()

    async def close(self) -> None:
        await self._end()
        with suppress(OSError):  # it flushes first, and the server may be gone
            await self.client.close()

    async def _end(self, error: Exception | None = None) -> None:
        if not self._ended.done():
            self._ended.set_result(error or ConnectionError("closed before the stream's ack"))


def _message_bytes(body: bytes, headers: dict[str, str]) -> int:
    lines = ("NATS/1.0", *(f"{name}: {value.strip()}" for name, value in headers.items()), "")
    return len(body) + sum(len(line.encode()) + 2 for line in lines)
