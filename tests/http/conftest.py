import asyncio
import itertools
import logging
from contextlib import AsyncExitStack

import pytest

from reservoir import AsyncReservoir, Limits
from reservoir.http import HttpSettings, create_app, listen
from reservoir.http.lane import Lane
from reservoir.http.routes.intake import Intake
from tests.http.client import Client
from tests.support.server import make_certificate


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def open_buffer(stack, tmp_path, clock):
    numbers = itertools.count()

    async def open_buffer(**limits):
        path = tmp_path / f"{next(numbers)}.db"
        buffer = await AsyncReservoir.open(path, limits=Limits(**limits), clock=clock)
        stack.push_async_callback(buffer.close)
        return buffer

    return open_buffer


@pytest.fixture
def serve(stack, open_buffer):
    """A real server on a real file: `await serve(settings, **limits)` gives its client."""

    async def serve(settings: HttpSettings | None = None, **limits):
        buffer = await open_buffer(**limits)
        url = await stack.enter_async_context(listen(create_app(buffer, settings), port=0))
        return await stack.enter_async_context(Client(url, buffer))

    return serve


@pytest.fixture
async def server(serve):
    return await serve()


@pytest.fixture
def door(serve):
    """A server with one door, at /in/a: `await door(Door(...), **limits)` gives its client."""
    return lambda door, **limits: serve(HttpSettings(doors={"a": door}), **limits)


@pytest.fixture(params=["lane", "no lane"])
def both_ways(request, monkeypatch):
    """For tests of the routes that append. Without the fast lane, aiohttp handles every request."""
    if request.param == "no lane":
        monkeypatch.setattr(Lane, "take", lambda *_: None)


def hold_appends(monkeypatch):
    """Holds appends up, as a slow disk would. Gives the event that lets them go on."""
    go_on, store = asyncio.Event(), Intake.store

    async def held(*args):
        await go_on.wait()
        return await store(*args)

    monkeypatch.setattr(Intake, "store", lambda *args: asyncio.create_task(held(*args)))
    return go_on


@pytest.fixture
def certificate(tmp_path):
    return make_certificate(tmp_path)


@pytest.fixture(autouse=True)
def no_tracebacks(caplog):
    """Whatever a client does, the server logs no exception for it."""
    yield
    logged = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert not [record for record in logged if record.name.startswith(("aiohttp", "asyncio"))]
