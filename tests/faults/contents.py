"""Filling a reservoir and seeing what it holds, through its public methods."""

from reservoir import NewEvent, Reservoir, StorageFailed

_COUNTED_IN = {
    "pending": ("pending", "replaying"),
    "replaying": ("replaying",),
    "delivered": ("delivered",),
    "dead_letter": ("dead_letter",),
}


def recounted(buffer):
    """Every event, having checked that the gauges equal a recount of them."""
    events, snapshot = buffer.events(limit=10**9), buffer.snapshot()
    for name, states in _COUNTED_IN.items():
        sizes = [event.size for event in events if event.state in states]
        gauges = getattr(snapshot, f"{name}_rows"), getattr(snapshot, f"{name}_bytes")
        assert gauges == (len(sizes), sum(sizes)), name
    return events


def verified(buffer):
    """Every event of a file that is sound, and whose ledger has never needed mending."""
    assert buffer.check() == []
    assert buffer.snapshot().ledger_repairs == 0
    return recounted(buffer)


def summary(events):
    return [(event.seq, event.state, event.attempts, event.key, event.body) for event in events]


def found_at(path, clock):
    """Read-only, so that nothing can be mended on the way."""
    with Reservoir.open(path, read_only=True, clock=clock) as buffer:
        return summary(verified(buffer))


def after_crashes(disk, path, clock):
    """What a kill would leave now, and what a power cut would."""
    moment = disk.moment(path)
    for crashed in (moment.after_kill(), moment.after_power_cut()):
        yield found_at(crashed, clock)
        disk.discard(crashed)


def failure_of(operation, *arguments, **keywords):
    try:
        operation(*arguments, **keywords)
    except StorageFailed as error:
        return error.reason
    return None


def prepared(disk, clock, **options):
    """The files of a closed reservoir with events in all four states, and the claimed ones."""
    path = disk.new_path()
    with Reservoir.open(path, clock=clock, auto_maintain=False, **options) as buffer:
        claimed = fill_all_four_states(buffer)
    return disk.moment(path), claimed


def fill_all_four_states(buffer):
    """Two events in each, and one more that waits to be retried. Returns the two claimed."""
    buffer.append_many([NewEvent(b"old %d " % n * 40, key=f"old-{n}") for n in range(9)])
    events = buffer.claim(7, lease_seconds=60)
    buffer.ack(events[:2])
    buffer.dead_letter(events[2:4], error="rejected")
    buffer.retry(events[4:5], delay_seconds=60)
    return events[5:]


def drain(buffer):
    """Claim and acknowledge everything that is due. Returns those events."""
    drained = []
    while events := buffer.claim(1_000):
        assert buffer.ack(events) == len(events)
        drained += events
    return drained
