"""A NATS JetStream subject as the downstream. Needs the `nats` extra."""

import asyncio
import re
import secrets
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import msgspec

from reservoir.forward.sinks.base import (
    CONNECTION_LIFE_SECONDS,
    Failure,
    FailureKind,
    Sink,
    describe,
    presentable,
)
from reservoir.model.errors import InvalidRequest
from reservoir.model.events import Event

CONNECT_SECONDS = 5
PING_SECONDS = 20
CHECK_SECONDS = 0.25  # how often a publish looks whether the client has closed
NO_TIMEOUT_SECONDS = 1e9  # the client demands a timeout, but the forwarder applies its own

_SUBJECT = re.compile(r"[^\s.*>]+(\.[^\s.*>]+)*")
_TOO_LARGE_FOR_STREAM = (10054, 10097)  # JetStream's err_codes for the body and the headers
_ID_IN_PROCESS = 10158  # its err_code for an id whose message is not stored yet


class _Refusal(msgspec.Struct):
    err_code: int = 0
    description: str = ""


class _Ack(msgspec.Struct):
    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    error: _Refusal | None = None

    def knows_only_the_id(self) -> bool:
        """Whether the stream has the id but no message for it. Versions say so differently."""
        if self.error:
            return self.error.err_code == _ID_IN_PROCESS
        return self.duplicate and self.seq == 0


class NatsSink(Sink):
    """Publishes each event to `nats://host:port/subject`, and waits for the stream's ack.

    Credentials go before the host, as `user:password@` or `token@`. `tls://` requires TLS.
    """

    def __init__(self, url: str) -> None:
        try:
            import nats.aio.client
        except ImportError:
            raise InvalidRequest(
                "forwarding to NATS needs the nats extra: install ingress-reservoir[nats]"
            ) from None
        url = url.strip()
        try:
            parts = urlsplit(url, allow_fragments=False)  # a subject may hold "#"
            port = 4222 if parts.port is None else parts.port
            self._subject = unquote(parts.path.removeprefix("/"), errors="strict")
            has_server = parts.scheme in ("nats", "tls") and parts.hostname and port
            valid = bool(has_server and _SUBJECT.fullmatch(self._subject))
        except ValueError:
            valid = False
        if not valid or "?" in url or not url.isprintable():
            # The message leaves out the URL, which may hold a password.
            raise InvalidRequest("a NATS URL is nats://host:port/subject, with no wildcards")
        # The extra asks for a newer client, but an older one may have been installed without it.
        client_version = [int(n) for n in re.findall(r"\d+", nats.aio.client.__version__)]
        if parts.scheme == "tls" and client_version < [2, 17]:
            raise InvalidRequest("tls:// needs nats-py 2.17 or later: older ones may send in clear")
        host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
        self._server = f"{parts.scheme}://{host}:{port}"
        self.name = f"{self._server}/{self._subject}"
        self._user = unquote(parts.username or "")
        self._password = None if parts.password is None else unquote(parts.password)
        self._secrets = [self._password or self._user]
        self._connections: list[_NatsConnection] = []  # only the last takes new sends
        self._connecting = asyncio.Lock()

    async def send(self, events: list[Event]) -> Failure | None:
        from nats.errors import Error, NoRespondersError

        [event] = events
        # A replicated stream can remember the id of a message that it refused, and then calls each
        # retry a duplicate until its window has passed. Only another id gets the event in.
        message_ids = (event.id, f"{event.id}+{secrets.token_hex(4)}")
        try:
            for message_id in message_ids:
                connection, headers = await self._connected(), _headers(event, message_id)
                # The client counts only the body. The server counts headers too, and hangs up.
                size, limit = _message_bytes(event.body, headers), connection.client.max_payload
                if size > limit:
                    return Failure(
                        FailureKind.REJECTED, f"{size} bytes with headers; the server takes {limit}"
                    )
                ack = await connection.publish(self._subject, event.body, headers)
                if not ack.knows_only_the_id():
                    break
        except NoRespondersError:
            return Failure(FailureKind.OUTAGE, f"no stream takes the subject {self._subject}")
        except (msgspec.DecodeError, UnicodeDecodeError):
            return Failure(FailureKind.OUTAGE, "the reply is not a stream's ack")
        except (Error, OSError) as error:
            return Failure(FailureKind.OUTAGE, describe(error, self._secrets))
        if refusal := ack.error:
            too_large = refusal.err_code in _TOO_LARGE_FOR_STREAM
            kind = FailureKind.REJECTED if too_large else FailureKind.OUTAGE
            text = f"JetStream error {refusal.err_code}: {refusal.description}"
            return Failure(kind, presentable(text, self._secrets))
        if not ack.stream or ack.seq < 1:
            return Failure(FailureKind.OUTAGE, "the ack does not say where the event was stored")
        return None

    async def close(self) -> None:
        connections, self._connections = self._connections, []
        self._connecting = asyncio.Lock()  # the old one belongs to the event loop that used it
        for connection in connections:
            await connection.close()

    async def _connected(self) -> "_NatsConnection":
        async with self._connecting:
            for old in self._connections[:]:
                if not old.takes_more() and not old.awaited_acks:
                    await old.close()
                    self._connections.remove(old)
            if not self._connections or not self._connections[-1].takes_more():
                self._connections.append(_NatsConnection())
                await self._connections[-1].open(self._server, self._user, self._password)
            return self._connections[-1]


class _NatsConnection:
    """A connection that ends at its first error. The forwarder decides when to try again."""

    def __init__(self) -> None:
        from nats.aio.client import Client

        self.client = Client()
        self.awaited_acks = 0
        self._loop = asyncio.get_running_loop()
        self._retires_at = self._loop.time() + CONNECTION_LIFE_SECONDS
        self._ended: asyncio.Future[Exception] = self._loop.create_future()

    def takes_more(self) -> bool:
        works = self.client.is_connected and not self._ended.done()
        return works and self._loop.time() < self._retires_at

    async def open(self, server: str, user: str, password: str | None) -> None:
        from nats.errors import NoServersError

        try:
            await self.client.connect(
                server,
                allow_reconnect=False,
                # By default the first connection is still retried for two minutes. 0 is no limit.
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_SECONDS,
                ping_interval=PING_SECONDS,
                user=None if password is None else user,
                password=password,
                token=(user or None) if password is None else None,
                closed_cb=self._end,
                error_cb=self._end,
            )
        except NoServersError:
            raise self._ended.result() from None

    async def publish(self, subject: str, body: bytes, headers: dict[str, str]) -> _Ack:
        self.awaited_acks += 1
        reply = asyncio.create_task(
            self.client.request(subject, body, NO_TIMEOUT_SECONDS, headers=headers)
        )
        try:
            # Watch the connection too: the client goes on waiting for an ack after it has ended.
            while not reply.done():
                if self._ended.done():
                    raise self._ended.result()
                await asyncio.wait(
                    (reply, self._ended), timeout=CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if self.client.is_closed:  # it calls no callback if its last flush fails
                    await self._end(self.client.last_error)
            return msgspec.json.decode(reply.result().data, type=_Ack)
        finally:
            self.awaited_acks -= 1
            reply.cancel()

    async def close(self) -> None:
        await self._end()
        with suppress(OSError):  # it flushes first, and the server may be gone
            await self.client.close()

    async def _end(self, error: Exception | None = None) -> None:
        if not self._ended.done():
            self._ended.set_result(error or ConnectionError("closed before the stream's ack"))


def _headers(event: Event, message_id: str) -> dict[str, str]:
    """Leaves out kept headers named Nats-*, which are commands: Nats-Rollup empties a stream."""
    kept = {
        name: value
        for name, value in event.headers.items()
        if not name.lower().startswith("nats-") and name.lower() != "content-type"
    }
    if origin := event.origin:
        request = {
            "Content-Encoding": origin.encoding,
            "Reservoir-Method": origin.method,
            "Reservoir-Path": origin.path,
            "Reservoir-Query": origin.query,
        }
        kept = {n: value for n, value in kept.items() if not n.lower().startswith("reservoir-")}
        kept |= {name: value for name, value in request.items() if value}
    return {"Nats-Msg-Id": message_id, "Content-Type": event.content_type} | kept


def _message_bytes(body: bytes, headers: dict[str, str]) -> int:
    lines = ("NATS/1.0", *(f"{name}: {value.strip()}" for name, value in headers.items()), "")
    return len(body) + sum(len(line.encode()) + 2 for line in lines)
