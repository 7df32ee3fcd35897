"""Backlogs whose every event can be recognised, and a consumer that checks them."""

import os
from typing import NamedTuple

import pytest

from reservoir import Limits, NewEvent, Reservoir, ReservoirError
from reservoir.engine.streams import declare
from reservoir.model.streams import StreamChange
from tests.storage.space.tmpfs import MIB
from tests.support import noise

NO_RESERVE = Limits(reserve_bytes=None)
MANY = min(20 * int(os.environ.get("SIMULATION_SCALE", "1")), 256)  # streams
# Bodies are cut from this, each at its own offset, which is much quicker than making them anew.
_NOISE = noise(2 * MIB)


class Backlog(NamedTuple):
    """Its events are shared evenly among its streams, of which some may be copies of `default`."""

    count: int
    size: int
    keyed: bool = False
    streams: int = 1
    copies: int = 0

    def across(self, streams, copies=2):
        return self._replace(count=self.count // streams * streams, streams=streams, copies=copies)

    def body(self, seq):
        share = self.count // self.streams
        is_in_a_copy = share < seq <= share * (1 + self.copies)
        original = (seq - 1) % share + 1 if is_in_a_copy else seq
        return original.to_bytes(8) + _NOISE[original : original + self.size - 8]

    def store(self, buffer):
        names = ["default", *(f"s{number}" for number in range(1, self.streams))]
        copies = dict.fromkeys(names[1 : 1 + self.copies], StreamChange(copy_of="default"))
        declare(buffer._engine, dict.fromkeys(names, StreamChange()) | copies)
        share = self.count // self.streams
        step = share if copies else min(max(MIB // self.size, 1), 5_000)
        for number, name in enumerate(names):
            own = (
                range(0) if name in copies else range(number * share + 1, (number + 1) * share + 1)
            )
            for start in range(0, len(own), step):
                buffer.stream(name).append_many(
                    NewEvent(self.body(seq), key=f"key-{seq}") if self.keyed else self.body(seq)
                    for seq in own[start : start + step]
                )
        return buffer

    def drain(self, buffer, limit=10_000):
        """Claim from every stream at once and acknowledge, until nothing is due.

        Returns the seqs, stream by stream.
        """
        queues = every_stream(buffer)
        seqs = {queue.name: [] for queue in queues}
        while events := [event for queue in queues for event in queue.claim(limit)]:
            assert all(event.body == self.body(event.seq) for event in events)
            assert buffer.ack(events) == len(events)
            for event in events:
                seqs[event.stream].append(event.seq)
        return [seq for own in seqs.values() for seq in own]

    @property
    def seqs(self):
        return list(range(1, self.count + 1))


# Each takes 30 MB or more on disk, against 11 MiB of headroom.
PAGE_SIZED = Backlog(8_000, 3_900)
LARGE = Backlog(40, MIB)
SMALL_WITH_KEYS = Backlog(60_000, 400, keyed=True)
# For what does not depend on the size.
FEW = Backlog(1_500, 3_900)


def opened(disk, limits=NO_RESERVE, **options):
    return Reservoir.open(disk.db, limits=limits, **{"auto_maintain": False, **options})


def every_stream(buffer):
    """In the order in which `Backlog.store` fills them."""
    names = sorted(buffer.snapshot().streams.keys() - {"default"}, key=lambda name: int(name[1:]))
    return [buffer.stream(name) for name in ("default", *names)]


def claims(queues, limit):
    """A claim from each in turn, until none has anything due."""
    while queues:
        busy = []
        for queue in queues:
            if events := queue.claim(limit):
                busy.append(queue)
                yield events
        queues = busy


def refusal(buffer):
    """The reason for which an event is refused, which the snapshot must give too."""
    with pytest.raises(ReservoirError) as refused:
        buffer.append(b"one more")
    assert refused.value.retryable
    assert buffer.snapshot().limiting == refused.value.reason
    return refused.value.reason


def maintain(buffer):
    while buffer.maintain():
        pass


def assert_reopens(buffer):
    maintain(buffer)
    snapshot = buffer.snapshot()
    assert snapshot.admitting
    assert snapshot.headroom_intact
    buffer.append(b"room again")
    assert buffer.check() == []
