"""A NATS JetStream subject as the downstream. Needs the `nats` extra."""

import asyncio
import re
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from reservoir.errors import InvalidRequest
from reservoir.events import Event
from reservoir.forward.sink import Failure, Kind, Sink, describe, unsendable_header

if TYPE_CHECKING:
    from nats.aio.client import Client

CONNECT_SECONDS = 5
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
                "forwarding to NATS needs the nats extra: pip install 'nats-py>=2.10'"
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
        self._client: Client | None = None
        self._closed = asyncio.Event()
        self._connecting = asyncio.Lock()

    def __repr__(self) -> str:
        return f"<NatsSink {self.name}>"

    async def send(self, events: list[Event]) -> Failure | None:
        from nats.errors import Error
        from nats.js.errors import APIError, NoStreamResponseError

        [event] = events
        if failure := unsendable_header(event):
            return failure
        # Headers named Nats-* are commands to the stream: Nats-Rollup would empty it.
        headers = {
            name: value
            for name, value in event.headers.items()
            if not name.lower().startswith("nats-") and name.lower() != "content-type"
        }
        headers |= {"Content-Type": event.content_type, "Nats-Msg-Id": event.id}
        try:
            client = await self._connected()
            # The client counts only the body. The server counts headers too, and hangs up.
            if (size := _message_bytes(event.body, headers)) > client.max_payload:
                error = f"{size} bytes with headers; the server takes {client.max_payload}"
                return Failure(Kind.REJECTED, error)
            return await self._publish(client, event.body, headers)
        except NoStreamResponseError:
            return Failure(Kind.OUTAGE, f"no stream takes the subject {self._subject}")
        except APIError as error:
            kind = Kind.REJECTED if error.err_code in _TOO_LARGE_FOR_STREAM else Kind.OUTAGE
            return Failure(kind, describe(error, self._secrets))
        except (Error, OSError) as error:
            return Failure(Kind.OUTAGE, describe(error, self._secrets))

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            with suppress(OSError):  # it flushes first, and the server may be gone
                await client.close()
        # Both belong to the event loop that used them.
        self._closed, self._connecting = asyncio.Event(), asyncio.Lock()

    async def _publish(
        self, client: "Client", body: bytes, headers: dict[str, str]
    ) -> Failure | None:
        publish = client.jetstream().publish(
            self._subject, body, timeout=NO_TIMEOUT_SECONDS, headers=headers
        )
        ack, closed = asyncio.create_task(publish), asyncio.create_task(self._closed.wait())
        try:
            # The client would go on waiting for an ack on a connection that has gone.
            await asyncio.wait((ack, closed), return_when=asyncio.FIRST_COMPLETED)
            if not ack.done():
                return Failure(Kind.OUTAGE, "the connection closed before the stream's ack")
            ack.result()
            return None
        finally:
            ack.cancel()
            closed.cancel()

    async def _connected(self) -> "Client":
        from nats.aio.client import Client

        async with self._connecting:
            if self._client and self._client.is_connected:
                return self._client
            if self._client:
                with suppress(OSError):
                    await self._client.close()
            client = self._client = Client()
            closed = self._closed = asyncio.Event()

            async def on_closed() -> None:
                closed.set()

            async def on_error(_: Exception) -> None:
                """The default logs a traceback each time; the send reports the failure."""

            # The forwarder decides when to try again, so the client must not queue and reconnect.
            await client.connect(
                self._server,
                allow_reconnect=False,
                connect_timeout=CONNECT_SECONDS,
                ping_interval=20,
                user=self._user if self._password else None,
                password=self._password or None,
                token=None if self._password else self._user or None,
                closed_cb=on_closed,
                error_cb=on_error,
            )
            return client


def _message_bytes(body: bytes, headers: dict[str, str]) -> int:
    lines = ("NATS/1.0", *(f"{name}: {value.strip()}" for name, value in headers.items()), "")
    return len(body) + sum(len(line.encode()) + 2 for line in lines)
