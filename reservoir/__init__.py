"""A durable, bounded event buffer on local disk.

Accepted means synced. A full reservoir refuses new work, with a reason, and still drains.
"""

import logging

from reservoir.api.async_queue import AsyncStream
from reservoir.api.async_transaction import AsyncReader, AsyncTransaction
from reservoir.api.asynchronous import AsyncReservoir
from reservoir.api.blocking import Reservoir
from reservoir.api.consuming import ConsumeOptions
from reservoir.api.queue import Stream
from reservoir.api.transaction import Reader, Transaction
from reservoir.model.errors import (
    BodyMismatch,
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    InvalidRequest,
    LeaseLost,
    ReservoirClosed,
    ReservoirError,
    StorageFailed,
    Unfinished,
)
from reservoir.model.events import Event, Imported, NewEvent, Origin, Receipt, Replayed
from reservoir.model.limits import Limits, Retention
from reservoir.model.problems import ErrorResponse
from reservoir.model.search import Filters
from reservoir.model.snapshot import Delivery, Snapshot, StreamSnapshot
from reservoir.storage.clock import Clock
from reservoir.storage.sqlite.callers_sql import Rows

__all__ = [
    "AsyncReader",
    "AsyncReservoir",
    "AsyncStream",
    "AsyncTransaction",
    "BodyMismatch",
    "CapacityRefused",
    "Clock",
    "ConsumeOptions",
    "Delivery",
    "ErrorResponse",
    "Event",
    "EventTooLarge",
    "Filters",
    "Imported",
    "InvalidEvent",
    "InvalidRequest",
    "LeaseLost",
    "Limits",
    "NewEvent",
    "Origin",
    "Reader",
    "Receipt",
    "Replayed",
    "Reservoir",
    "ReservoirClosed",
    "ReservoirError",
    "Retention",
    "Rows",
    "Snapshot",
    "StorageFailed",
    "Stream",
    "StreamSnapshot",
    "Transaction",
    "Unfinished",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
