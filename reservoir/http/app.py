"""Builds the application: every route, behind one gate."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from aiohttp import web
from prometheus_client import CollectorRegistry

from reservoir.api.asynchronous import AsyncReservoir, engine_of
from reservoir.engine.engine import Engine
from reservoir.http.gate import Gate
from reservoir.http.routes import dashboard, openapi
from reservoir.http.routes.consume import ConsumeRoutes
from reservoir.http.routes.doors import DoorRoutes
from reservoir.http.routes.events import EventRoutes
from reservoir.http.routes.ingest import IngestRoutes
from reservoir.http.routes.operate import OperateRoutes
from reservoir.http.routes.steer import SteerRoutes
from reservoir.http.settings import HttpSettings
from reservoir.metrics import ReservoirCollector
from reservoir.model.errors import ReservoirError, StorageFailed

log = logging.getLogger("reservoir.http")

_RETRY_SECONDS = 1.0


def create_app(
    buffer: AsyncReservoir,
    settings: HttpSettings | None = None,
    *,
    registry: CollectorRegistry | None = None,
) -> web.Application:
    """An application to pass to `listen`, or to mount with `add_subapp`.

    `/metrics` serves `registry`, to which the reservoir's metrics are added. Closing the buffer
    is left to the caller, once the server has stopped.
    """
    registry = registry or CollectorRegistry()
    registry.register(ReservoirCollector(buffer))
    gate = Gate(settings)
    registry.register(gate.collector("reservoir"))
    doors = DoorRoutes(buffer, gate)
    api = [
        *IngestRoutes(buffer, gate).routes(),
        *ConsumeRoutes(buffer, gate).routes(),
        *EventRoutes(buffer, gate).routes(),
        *SteerRoutes(buffer, gate).routes(),
        *OperateRoutes(buffer, registry).routes(),
        doors.listing(),
    ]
    app = gate.app([*api, openapi.route(api), *doors.routes(), *dashboard.routes()])
    app.cleanup_ctx.append(partial(_streams_of_doors, engine_of(buffer), gate, doors))
    return app


async def _streams_of_doors(
    engine: Engine, gate: Gate, doors: DoorRoutes, _: web.Application
) -> AsyncIterator[None]:
    """On a full disk the application starts without its new streams, so that the rest can drain."""
    # Any that await room already are left to `reservoir serve`, which knows their other settings.
    waiting = await doors.make_streams(gate.settings.doors.keys() - engine.streams_awaiting_room)
    if not waiting:
        yield
        return
    log.warning("no room yet to make %s", ", ".join(sorted(waiting)))
    engine.streams_awaiting_room |= waiting
    making = asyncio.create_task(_make_once_there_is_room(doors, waiting))
    making.add_done_callback(lambda _: engine.streams_awaiting_room.difference_update(waiting))
    yield
    making.cancel()
    await asyncio.wait([making])


async def _make_once_there_is_room(doors: DoorRoutes, waiting: set[str]) -> None:
    names = ", ".join(sorted(waiting))
    try:
        while waiting:
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(StorageFailed):  # the posture has logged it
                waiting = await doors.make_streams(waiting)
    except ReservoirError as error:
        log.error("gave up making %s: %s", names, error)
    else:
        log.info("made %s, now that there is room", names)
