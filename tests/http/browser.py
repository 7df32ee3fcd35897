"""Just enough of the DevTools protocol to use a page in headless Chromium."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp

from tests.support import program

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --remote-debugging-port=0"
)
# The browser reaches nothing but loopback, whatever it would like to update.
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium(profile):
    """Gives the address of a running browser's DevTools."""
    command = [program("chromium"), *_FLAGS.split(), _OFFLINE, f"--user-data-dir={profile}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            line = next(line for line in process.stderr if "DevTools listening on" in line)
            yield f"http://{line.split('/')[2]}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@asynccontextmanager
async def new_tab(devtools):
    async with aiohttp.ClientSession() as session:
        async with session.put(f"{devtools}/json/new") as reply:
            target = await reply.json()
        async with session.ws_connect(target["webSocketDebuggerUrl"], max_msg_size=0) as socket:
            tab = Tab(socket)
            for domain in ("Runtime", "Log", "Network"):
                await tab.send(f"{domain}.enable")
            yield tab
        async with session.get(f"{devtools}/json/close/{target['id']}"):
            pass


class Tab:
    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)
        self._events = []

    async def send(self, method, **params):
        id = next(self._ids)
        await self._socket.send_json({"id": id, "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=60)).get("id") != id:
            self._events.append(message)
        return message["result"]

    def events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    async def open(self, url):
        await self.send("Page.navigate", url=url)

    async def evaluate(self, expression):
        result = await self.send(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    async def text(self, selector):
        """What a person can see of the elements."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return await self.evaluate(
            f"{found}.filter(e => e.checkVisibility()).map(e => e.innerText).join('\\n')"
        )

    async def shows(self, selector, text):
        for _ in range(600):
            if text in (seen := await self.text(selector)):
                return
            await asyncio.sleep(0.05)
        raise AssertionError(f"{selector} shows {seen!r}, not {text!r}")

    async def click(self, selector):
        assert await self.text(selector), f"{selector} is not to be seen"
        await self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    async def type(self, selector, text):
        await self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        await self.send("Input.insertText", text=text)
