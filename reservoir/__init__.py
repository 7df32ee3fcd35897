"""A durable, bounded event buffer on local disk.

Accepted means synced. A full reservoir refuses new work, with a reason, and still drains.
"""

import logging

from reservoir.aio import AsyncReader, AsyncReservoir, AsyncTransaction
from reservoir.core import Reservoir
from reservoir.errors import (
    CapacityRefused,
    EventTooLarge,
    InvalidEvent,
    InvalidRequest,
    LeaseLost,
    ReservoirClosed,
    ReservoirError,
    StorageFailed,
)
from reservoir.events import Event, NewEvent, Receipt
from reservoir.limits import Limits, Retention
from reservoir.snapshot import Snapshot
from reservoir.storage.clock import Clock
from reservoir.storage.guest import Rows
from reservoir.transaction import Reader, Transaction

__all__ = [
    "AsyncReader",
    "AsyncReservoir",
    "AsyncTransaction",
    "CapacityRefused",
    "Clock",
    "Event",
    "EventTooLarge",
    "InvalidEvent",
    "InvalidRequest",
    "LeaseLost",
    "Limits",
    "NewEvent",
    "Reader",
    "Receipt",
    "Reservoir",
    "ReservoirClosed",
    "ReservoirError",
    "Retention",
    "Rows",
    "Snapshot",
    "StorageFailed",
    "Transaction",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
