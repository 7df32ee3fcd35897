"""A group of requests as one transaction, with an outcome for each: its result, or an exception."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import groupby
from typing import Any

from reservoir.engine.posture import Posture
from reservoir.engine.tally import Tally
from reservoir.engine.waiting import Listeners
from reservoir.model.batches import Batch
from reservoir.model.errors import (
    CapacityRefused,
    LeaseLost,
    ReservoirClosed,
    ReservoirError,
    StorageFailed,
)
from reservoir.storage.context import Write
from reservoir.storage.queue import ingest
from reservoir.storage.queue.claims import Settling
from reservoir.storage.store import Store

Request = Batch | Callable[[Write], Any]
"""Events to append, or work that drains. Work that raises a refusal leaves the file sound."""

# Trying the members of a group one by one would only repeat the wait, or risk a second copy.
_NOT_WORTH_SPLITTING = ("storage_busy", "outcome_unknown")
_NO_ROOM = (CapacityRefused, StorageFailed)


class Writer:
    """For whoever has the turn."""

    def __init__(self, store: Store, posture: Posture, tally: Tally, listeners: Listeners) -> None:
        self._store = store
        self._posture = posture
        self._tally = tally
        self._listeners = listeners

    def commit(self, requests: Sequence[Any]) -> list[Any]:
        """If the group fails, each member is tried alone, so that none suffers for another."""
        store, first = self._store, requests[0]
        if store.closed:
            return [ReservoirClosed() for _ in requests]
        appends = list(map(type, requests)).count(Batch)
        try:
            if appends == len(requests) and not self._posture.damage():
                outcomes, write = store.write(ingest.append, requests, draining=False)
            elif len(requests) == 1 and not appends and not _is_large(first):
                outcomes, write = store.drain(self._run, requests)
            else:
                outcomes, write = store.write(self._run, requests, draining=appends < len(requests))
        except Exception as error:
            if store.commit_has_begun and not isinstance(error, ReservoirError):
                raise  # a caller's interrupt: the group may be on disk, and must not be tried again
            reason = getattr(error, "reason", None)
            if len(requests) > 1 and reason not in _NOT_WORTH_SPLITTING:
                return [self.commit((request,))[0] for request in requests]
            if reason == "storage_full" and _is_large(first):
                return [self._in_parts(first)]
            return [self.told(error) for _ in requests]
        self.committed(write)
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, _NO_ROOM) and type(request) is Batch:
                self.refused(outcome)
        return outcomes

    def committed(self, write: Write) -> None:
        self._tally.committed(write)
        if write.changed:
            if self._posture.failure:
                self._posture.recovered()
            elif (
                other := self._store.peers.failure(write.now)
            ) and other.reason != "storage_corrupt":
                self._store.peers.forget_failure()  # another process's, which may have gone
            self._listeners.notify()

    def refused(self, refusal: ReservoirError) -> None:
        """Admission has said that there is no room now."""
        if isinstance(refusal, StorageFailed):
            self._tally.failed(refusal)
        self._posture.refused(refusal)

    def told(self, error: Exception) -> Exception:
        """Count a failure, and give its caller a copy of its own to raise."""
        if isinstance(error, StorageFailed):
            self._posture.failed(error)
        if not isinstance(error, ReservoirError):
            return error
        told = copy(error)
        told.__cause__ = error.__cause__
        return told

    def _run(self, write: Write, requests: Sequence[Any]) -> list[Any]:
        outcomes: list[Any] = []
        for kind, alike in groupby(requests, type):
            if kind is not Batch:
                outcomes += [_outcome(work, write) for work in alike]
            elif damage := self._posture.damage():
                outcomes += [copy(damage) for _ in alike]
            else:
                outcomes += ingest.append(write, list(alike))
        return outcomes

    def _in_parts(self, settling: Settling) -> int | Exception:
        settled, lost = 0, []
        for part in settling.parts():
            (outcome,) = self.commit((part,))
            if isinstance(outcome, LeaseLost):
                lost += outcome.seqs
            elif isinstance(outcome, Exception):
                return outcome
            else:
                settled += outcome
        return LeaseLost(lost) if lost else settled


def result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        try:
            raise outcome
        finally:
            del outcome  # or it and this frame would keep each other, and the bodies, alive
    return outcome


def _is_large(request: Request) -> bool:
    """Then it is better done in parts than given the headroom."""
    return isinstance(request, Settling) and request.is_large()


def _outcome(work: Callable[[Write], Any], write: Write) -> Any:
    try:
        return work(write)
    except StorageFailed:
        raise
    except ReservoirError as refusal:
        return refusal
