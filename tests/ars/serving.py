"""An ARS server for a test: in its own event loop, or as a real process."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from ars_adapter.server.accounts import Accounts
from ars_adapter.server.http import create_app
from ars_adapter.server.settings import ServerSettings
from reservoir.http import listen
from tests.ars.harness import BY
from tests.support.server import Reply, Server

COMMAND = (sys.executable, "-m", "ars_adapter")


class Client:
    def __init__(self, accounts, url, session):
        self.accounts = accounts
        self.port = urlsplit(url).port
        self.url = url
        self._session = session

    async def request(self, method, path, body=None, token=None, headers=None):
        """The path is sent exactly as it is written."""
        headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        url = URL(self.url + path, encoded=True)
        async with self._session.request(method, url, data=body, headers=headers) as reply:
            return Reply(reply.status, reply.headers, await reply.read())

    async def call(self, tool, arguments=None, account="acme", token=None):
        body = arguments if isinstance(arguments, bytes | None) else json.dumps(arguments).encode()
        return await self.request("POST", f"/v1/accounts/{account}/tools/{tool}", body, token)

    async def ok(self, tool, account="acme", **arguments):
        reply = await self.call(tool, arguments, account)
        assert reply.status == 200, reply.body
        return reply.json()

    async def note(self, account="acme", data=None):
        """The plainest write."""
        arguments = {"type": "note", "data": data, "provenance": BY}
        return await self.call("ars_log_append", arguments, account)

    async def metric(self, name, **labels):
        """The value of the one series with these labels, or None."""
        text = (await self.request("GET", "/metrics")).body.decode()
        families = text_string_to_metric_families(text)
        samples = (sample for family in families for sample in family.samples)
        return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), None)

    async def until(self, name, value, account="acme"):
        """Wait for one of an account's gauges to have this value."""
        deadline = time.monotonic() + 30
        while (found := await self.metric(name, account=account)) != value:
            assert time.monotonic() < deadline, f"{name} is {found}, not {value}"
            await asyncio.sleep(0.02)


@asynccontextmanager
async def serving(data, objects, access=None, **settings):
    settings = {"alarm_interval_seconds": 0.03, "verify_interval_seconds": None, **settings}
    async with (
        Accounts(ServerSettings(data=data, objects=objects, **settings)) as accounts,
        listen(create_app(accounts, access), port=0) as url,
        aiohttp.ClientSession() as session,
    ):
        yield Client(accounts, url, session)


class ArsServer(Server):
    path_flag = "--data"

    def __init__(self, data, objects, *flags, env=None, command=COMMAND):
        super().__init__(data, "--objects", objects, *flags, env=env, command=command)

    def call(self, tool, headers=None, **arguments):
        return self.post(f"/v1/accounts/acme/tools/{tool}", arguments, headers)
