"""Counts an event's failures towards `max_failures`.

The count stands at the front of the event's stored error, as in `(failures: 2) KeyError: 'sku'`.
So it lasts through restarts, is shared by all the workers on a file, and costs no write of its
own. Each later error is stored behind it, and a redrive clears both.
"""

import re

from reservoir.model.events import Event

# Existing databases hold this text, so it cannot be reworded.
_COUNT = re.compile(r"\(failures: (\d{1,18})\) ")


def count(event: Event) -> int:
    found = _COUNT.match(event.error) if event.error else None
    return int(found[1]) if found else 0


def with_count(error: str, failures: int) -> str:
    return f"(failures: {failures}) {error}" if failures else error


def without_count(event: Event) -> str:
    return _COUNT.sub("", event.error or "", count=1)
