"""What the forwarder needs from a downstream, and the ways in which a send can fail."""

import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from reservoir.model.events import Event
from reservoir.model.limits import MIB, checked_integer

MAX_ERROR_CHARACTERS = 400
MAX_TRACEBACK_LINES = 200
# Connections are replaced at this age, or a busy one would never notice a change in DNS.
CONNECTION_LIFE_SECONDS = 30.0

_URL = re.compile(r"(://)(?:[^\s/]*@)?([^\s/?#'\"]*)[^\s'\"]*")


class FailureKind(StrEnum):
    REJECTED = "rejected"  # the downstream will never take this event
    OUTAGE = "outage"  # it is unreachable or asks for a pause, which is no event's fault
    FAILED = "failed"  # the event or the downstream is at fault; other events show which
    DROPPED = "dropped"  # like FAILED, but the connection broke: it may have crashed the server


class Failure(NamedTuple):
    kind: FailureKind
    error: str  # logged and stored, so text from outside must go through `presentable`
    retry_after_seconds: float = 0.0
    raised: BaseException | None = None  # by a user's function, for its traceback


class Sink(ABC):
    """A downstream. It is opened and closed by the one forwarder that runs it."""

    name: str  # for logs, so without credentials
    batch_events = 1
    batch_bytes = MIB

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def _stuck_sends(self) -> int:
        """Those that have timed out but still run, each in the place of a new send."""
        return 0

    def group(self, events: list[Event]) -> list[list[Event]]:
        """Divide events into sends, keeping their order."""
        sends: list[list[Event]] = []
        room_bytes = -1
        for event in events:
            size = self._bytes_in_batch(event) if self.batch_events > 1 else None
            if size is not None and size <= room_bytes and len(sends[-1]) < self.batch_events:
                sends[-1].append(event)
                room_bytes -= size
            else:
                sends.append([event])
                room_bytes = -1 if size is None else self.batch_bytes - size
        return sends

    def _limit_batches(self, batch_events: int, batch_bytes: int) -> None:
        self.batch_events = checked_integer("batch_events", batch_events, 1, 10_000)
        self.batch_bytes = checked_integer("batch_bytes", batch_bytes, 1)

    def _bytes_in_batch(self, event: Event) -> int | None:
        """None if the event must go by itself."""
        return len(event.body)

    @abstractmethod
    async def send(self, events: list[Event]) -> Failure | None:
        """Return None only once the downstream has taken all of `events`."""

    @abstractmethod
    async def close(self) -> None:
        """Let go of connections or threads."""


def presentable(text: str, secrets: Iterable[str] = ()) -> str:
    """Make text safe to log: one short line, with `secrets` masked and URLs cut to their host."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _safe_line(" ".join(text.split()))


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    return presentable(f"{type(error).__name__}: {error}", secrets).removesuffix(":")


def presentable_traceback(error: BaseException) -> str:
    """Indented, so that no line of a message that quotes an event can pass for a log's own."""
    lines = "".join(traceback.format_exception(error)).splitlines()
    return "\n".join(f"  {_safe_line(line)}" for line in lines[-MAX_TRACEBACK_LINES:])


def _safe_line(text: str) -> str:
    line = _URL.sub(r"\1\2", text)[:MAX_ERROR_CHARACTERS]
    return "".join(character if character.isprintable() else "?" for character in line)
