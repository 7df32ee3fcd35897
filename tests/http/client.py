"""A client that holds every reply to the OpenAPI description, and one that writes raw bytes."""

import asyncio
import json
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from tests.http.schema import check_reply

JSON = {"Content-Type": "application/json"}
LINES = {"Content-Type": "application/x-ndjson"}
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
GZIP = {"Content-Encoding": "gzip"}


class Reply(NamedTuple):
    status: int
    headers: CIMultiDict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json.get("reason")

    @property
    def detail(self):
        return self.json["detail"]


class Client:
    def __init__(self, url, buffer=None):
        self.url = url
        self.buffer = buffer
        self._connections = []

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(skip_auto_headers=["Content-Type"])
        async with self._session.get(f"{self.url}/openapi.json") as reply:
            self.description = await reply.json() if reply.ok else {"paths": {}}
        return self

    async def __aexit__(self, *_):
        await self._session.close()
        for connection in self._connections:
            connection.close()

    async def request(self, method, path, body=None, headers=None):
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        url = URL(self.url + path, encoded=True)
        async with self._session.request(method, url, data=body, headers=headers) as response:
            reply = Reply(response.status, response.headers, await response.read())
        check_reply(self.description, method, path, reply)
        return reply

    async def get(self, path, headers=None):
        return await self.request("GET", path, None, headers)

    async def post(self, path, body=None, headers=None):
        return await self.request("POST", path, body, headers)

    async def append(self, body=b"x", headers=None):
        return await self.post("/v1/events", body, headers)

    async def batch(self, body, headers=LINES):
        return await self.post("/v1/events/batch", body, headers)

    async def claim(self, **asked):
        return (await self.post("/v1/claims", asked)).json

    async def settle(self, claim, verb, **asked):
        return await self.post(f"/v1/claims/{claim['token']}/{verb}", asked)

    async def stored(self, state=None):
        return [event.body for event in await self.buffer.events(state=state, limit=10_000)]

    async def at_door(self):
        return await (await self.buffer.stream("a", create=False)).events()

    async def connect(self):
        url = URL(self.url)
        self._connections.append(Connection(*await asyncio.open_connection(url.host, url.port)))
        return self._connections[-1]

    async def begin(self, *headers, length, sent=b"", path="/v1/events"):
        """Sends a request's headers, and as much of its body as `sent`."""
        connection = await self.connect()
        start = f"POST {URL(self.url + path).path} HTTP/1.1".encode()
        size = b"Transfer-Encoding: chunked" if length is None else b"Content-Length: %d" % length
        await connection.send(b"\r\n".join([start, b"Host: localhost", size, *headers, b"", sent]))
        return connection

    async def catch_up(self):
        """Returns once the server has handled what was sent before."""
        for _ in range(2):
            await self.get("/healthz")


class Connection:
    def __init__(self, reader, writer):
        self.reader = reader
        self._writer = writer

    async def send(self, data):
        self._writer.write(data)
        await self._writer.drain()

    async def reply(self):
        async with asyncio.timeout(10):
            start, *lines = (
                (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            )
            headers = CIMultiDict(line.split(": ", 1) for line in lines)
            body = await self.reader.readexactly(int(headers.get("Content-Length", 0)))
        return Reply(int(start.split()[1]), headers, body)

    async def rest(self):
        """All that arrives until the server ends the connection."""
        data = bytearray()
        with suppress(ConnectionResetError):
            async with asyncio.timeout(10):
                while chunk := await self.reader.read(1 << 20):
                    data += chunk
        return bytes(data)

    def half_close(self):
        self._writer.write_eof()

    def close(self):
        self._writer.close()
