"""The most that aiohttp gives: a handler that reads each event, counts it, and answers 202."""

import sys

import uvloop
from aiohttp import web
from xxhash import xxh3_64_intdigest

received = {"events": 0, "checksum": 0}


async def accept(request: web.Request) -> web.Response:
    await request.read()
    received["events"] += 1
    reply = b'{"seq":1,"duplicate":false}'
    return web.Response(body=reply, status=202, content_type="application/json")


async def check(request: web.Request) -> web.Response:
    """For forwarding, where what arrives must be verified."""
    received["checksum"] += xxh3_64_intdigest(await request.read())
    return await accept(request)


async def report(request: web.Request) -> web.Response:
    return web.json_response(received)


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(
        [web.post("/v1/events", accept), web.post("/checked", check), web.get("/healthz", report)]
    )
    port, loop = int(sys.argv[-1]), uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=loop)
