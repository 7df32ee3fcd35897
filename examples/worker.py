"""Ships the orders that either app has taken. Run as many as you like, in either way:

python worker.py
reservoir work worker:ship --db orders.db --max-failures 5
"""

import logging
import sys
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

from reservoir import Event, Reservoir


@dataclass
class Order:
    id: UUID
    total: Decimal


def ship(event: Event) -> None:
    order = event.json(type=Order)
    sys.stdout.write(f"shipped {order.id} for {order.total}\n")  # one write, for many threads
    sys.stdout.flush()


if __name__ == "__main__":
    logging.basicConfig()
    with Reservoir.open("orders.db") as buffer:
        buffer.consume(ship, max_failures=5)
