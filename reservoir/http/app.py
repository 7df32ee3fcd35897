"""Builds the application: every route, behind one gate."""

from aiohttp import web
from prometheus_client import CollectorRegistry

from reservoir.api.asynchronous import AsyncReservoir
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
    app.on_startup.append(doors.make_streams)
    return app
