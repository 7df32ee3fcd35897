"""Filling a reservoir and seeing what it holds."""

from reservoir import Limits, NewEvent, Reservoir, StorageFailed
from reservoir.storage.ledger.books import Books

_COUNTED_IN = {
    "pending": ("pending", "replaying"),
    "replaying": ("replaying",),
    "delivered": ("delivered",),
    "dead_letter": ("dead_letter",),
}
_LASTING = (
    *("name", "copy_of", "limits", "key_rows", "total_accepted", "total_acknowledged"),
    *("ingress_paused_at", "delivery_paused_at"),
)


def recounted(buffer, snapshot=None):
    """Every event of every stream, having checked that the gauges equal a recount of them."""
    snapshot, events = snapshot or buffer.snapshot(), []
    for name, figures in snapshot.streams.items():
        own = buffer.stream(name, create=False).events(limit=10**9)
        _check_gauges(figures, own)
        events += own
    _check_gauges(snapshot, events)
    assert len({event.seq for event in events}) == len(events)
    return sorted(events, key=lambda event: event.seq)


def _check_gauges(figures, events):
    for name, states in _COUNTED_IN.items():
        sizes = [event.size for event in events if event.state in states]
        gauges = getattr(figures, f"{name}_rows"), getattr(figures, f"{name}_bytes")
        assert gauges == (len(sizes), sum(sizes)), name


def assert_books_are_the_files(buffer):
    """The writing connection keeps the ledger in memory, where no snapshot shows it."""

    def entries(books):
        streams = {n: (s.number, s.terms, s.figures()) for n, s in books.streams.items()}
        return books.ledger, books.settings, streams, books.pool.taken, books.pool.changed

    with buffer._engine.writer.turn():
        store = buffer._engine.store
        kept, _ = store.write(
            lambda write: (entries(write.books), entries(Books(write.db, write.books.format))),
            draining=False,
        )
    assert kept[0] == kept[1]


def verified(buffer):
    """Every event of a file that is sound, and whose ledger has never needed mending."""
    return recounted(buffer, _sound_snapshot(buffer))


def _sound_snapshot(buffer):
    assert buffer.check() == []
    snapshot = buffer.snapshot()
    assert snapshot.ledger_repairs == 0
    _check_no_table_is_forgotten(buffer)
    return snapshot


def _check_no_table_is_forgotten(buffer):
    """Each table of events is a stream's, or that of a dropped one that is yet to be deleted."""
    with buffer.read() as view:
        tables = [n for (n,) in view.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        owners = 1
        for listing in {"reservoir_streams", "reservoir_dropped"}.intersection(tables):
            owners += len(list(view.execute(f"SELECT number FROM {listing}")))
    assert sum(name.startswith("reservoir_events") for name in tables) == owners


def summary(events):
    return [(e.seq, e.state, e.attempts, e.stream, e.key, e.body) for e in events]


def events_in(buffer):
    return summary(verified(buffer))


def all_in(buffer):
    """The events, and also the streams, with their settings and their lasting totals."""
    snapshot = _sound_snapshot(buffer)
    return summary(recounted(buffer, snapshot)), [
        {name: getattr(stream, name) for name in _LASTING} for stream in snapshot.streams.values()
    ]


def found_at(path, clock, look=events_in):
    """Read-only, so that nothing can be mended on the way."""
    with Reservoir.open(path, read_only=True, clock=clock) as buffer:
        return look(buffer)


def after_crashes(disk, path, clock, look=events_in):
    """What a kill would leave now, and what a power cut would."""

    def found_once(crashed):
        found = found_at(crashed, clock, look)
        disk.discard(crashed)
        return found

    moment = disk.moment(path)
    yield found_once(moment.after_kill())
    # Until the next sync, every power cut leaves the same bytes.
    case = moment.synced(), clock.time(), look
    if case != disk.last_power_cut[0]:
        disk.last_power_cut = case, found_once(moment.after_power_cut())
    yield disk.last_power_cut[1]


def failure_of(operation, *arguments, **keywords):
    try:
        operation(*arguments, **keywords)
    except StorageFailed as error:
        return error.reason
    return None


def prepared(disk, clock, fill=None, **options):
    """The files of a closed reservoir with events in all four states, and the claimed ones."""
    path = disk.new_path()
    with Reservoir.open(path, clock=clock, auto_maintain=False, **options) as buffer:
        claimed = (fill or fill_all_four_states)(buffer)
    return disk.moment(path), claimed


def fill_all_four_states(buffer):
    """Two events in each, and one more that waits to be retried. Returns the two claimed."""
    buffer.append_many([NewEvent(b"old %d " % n * 40, key=f"old-{n}") for n in range(9)])
    events = buffer.claim(7, lease_seconds=60)
    buffer.ack(events[:2])
    buffer.dead_letter(events[2:4], error="rejected")
    buffer.retry(events[4:5], delay_seconds=60)
    return events[5:]


def fill_three_streams(buffer):
    """All four states in `default`, then `orders` and its copy. Returns some claimed from each."""
    claimed = fill_all_four_states(buffer)
    orders = buffer.stream("orders", limits=Limits(max_pending_rows=50))
    audit = buffer.stream("audit", copy_of="orders")
    orders.append_many([b"order %d " % n * 80 for n in range(3)], key="orders")
    return claimed + orders.claim(lease_seconds=60) + audit.claim(lease_seconds=60)


def admitted(events, stream):
    """What an original and its copy must agree on."""
    return [(event.key, event.body) for event in events if event.stream == stream]


def drain(buffer):
    """Claim and acknowledge everything that is due. Returns those events."""
    drained = []
    while events := buffer.claim(1_000):
        assert buffer.ack(events) == len(events)
        drained += events
    return drained
