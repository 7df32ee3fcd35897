"""What the forwarder needs from a downstream, and the ways in which a send can fail."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from reservoir.model.events import Event

MAX_ERROR_CHARACTERS = 400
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


class Sink(ABC):
    """A downstream. It is opened and closed by the one forwarder that runs it."""

    name: str  # for logs, so without credentials
    batch_events = 1

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def group(self, events: list[Event]) -> list[list[Event]]:
        """Divide events into sends, keeping their order."""
        return [[event] for event in events]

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
    line = " ".join(_URL.sub(r"\1\2", text).split())[:MAX_ERROR_CHARACTERS]
    return "".join(character if character.isprintable() else "?" for character in line)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    return presentable(f"{type(error).__name__}: {error}", secrets).removesuffix(":")
