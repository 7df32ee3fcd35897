"""What the forwarder needs from a downstream, and the ways in which a send can fail."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from reservoir.model.events import Event

MAX_ERROR_CHARACTERS = 400
# A busy connection is never idle, so only its age makes it follow a name that has moved in DNS.
CONNECTION_LIFE_SECONDS = 30.0

_URL = re.compile(r"(://)(?:[^\s/]*@)?([^\s/?#'\"]*)[^\s'\"]*")


class Kind(StrEnum):
    REJECTED = "rejected"  # the downstream will never take this event
    OUTAGE = "outage"  # it is unreachable or asks for a pause, which is no event's fault
    FAILED = "failed"  # either of those: only other events can tell
    DROPPED = "dropped"  # the same, but the connection broke, so the event may have killed it


class Failure(NamedTuple):
    kind: Kind
    error: str  # logged and stored, so anything from outside has been through `presentable`
    retry_after_seconds: float = 0.0


class Sink(ABC):
    """A downstream. It is opened and closed by the one forwarder that runs it."""

    name: str  # for logs, so without credentials
    batch_events = 1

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
    """Someone else's words as one short line, without `secrets` or more of a URL than its host."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    line = " ".join(_URL.sub(r"\1\2", text).split())[:MAX_ERROR_CHARACTERS]
    return "".join(character if character.isprintable() else "?" for character in line)


def describe(error: BaseException, secrets: Iterable[str] = ()) -> str:
    return presentable(f"{type(error).__name__}: {error}", secrets).removesuffix(":")
