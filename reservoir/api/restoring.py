"""Replaying and importing. Each is a series of short commits, and yields how far it has come.

Whoever runs one can therefore stop between two commits, and knows exactly what has been done.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

from msgspec import structs

from reservoir.api import finding
from reservoir.api.operations import error_text
from reservoir.engine import streams
from reservoir.engine.engine import Engine
from reservoir.engine.waiting import Patience
from reservoir.model import admission, batches, stored_event
from reservoir.model.errors import InvalidEvent, InvalidRequest, ReservoirError, Unfinished
from reservoir.model.events import STATES, Event, Imported, Replayed, is_damaged, time_text
from reservoir.model.json_records import Malformed, Record
from reservoir.model.limits import MIB
from reservoir.model.record_stream import MAX_RECORD_BYTES, read_records
from reservoir.model.search import Filters, Search
from reservoir.model.stored_event import StoredEvent
from reservoir.model.streams import StreamChange
from reservoir.model.usage import DELIVERED, PENDING, REPLAYING
from reservoir.storage.context import View
from reservoir.storage.queue import arrivals
from reservoir.storage.queue.arrivals import Arrival, Past

Done = TypeVar("Done", Replayed, Imported)

# A step is small: each event takes several statements, and live senders wait for its commit.
STEP_EVENTS = 100
STEP_BYTES = 4 * MIB


def to_the_end(steps: Iterator[Done]) -> Done:
    return deque(steps, maxlen=1)[0]


def replay(engine: Engine, filters: Filters, wait_seconds: float) -> Iterator[Replayed]:
    search = Search.of(filters, engine.clock.time())
    if len(search.states) < len(STATES) and search.states != {DELIVERED}:
        raise InvalidRequest("only delivered events are replayed; a dead letter is redriven")
    search = replace(search, states=frozenset([DELIVERED]))
    return _saying_how_far(engine, _warning_of_doubles(_replay(engine, search, wait_seconds)))


def shortfall(done: Replayed, filters: Filters) -> ReservoirError | None:
    """Why a replay that ran to its end is still not all that was asked for."""
    problems = []
    if done.removed_until:
        when = time_text(done.removed_until)
        problems.append(f"the oldest asked for are no longer kept (those accepted up to {when})")
    if done.damaged:
        problems.append(f"{done.damaged} were left out as damaged")
    # The seqs up to `after` are not missing: an earlier replay, which stopped there, took them.
    seqs = {seq for seq in filters.get("seqs") or () if seq > (filters.get("after") or 0)}
    named = len(seqs) or bool(filters.get("key") or filters.get("id"))
    if (missing := named - done.count - done.damaged) > 0:
        problems.append(f"{missing} of those named are not delivered events that are still kept")
    if not problems:
        return None
    error = ReservoirError("not_found", "; ".join(problems))
    error.action = "To keep more, raise delivered_retention and max_delivered_bytes."
    return error


def import_events(
    engine: Engine,
    chunks: Iterable[bytes],
    trust: bool,
    wait_seconds: float,
    *,
    create: bool = True,
) -> Iterator[Imported]:
    """With `create`, it makes the streams that are missing."""
    return _saying_how_far(engine, _import(engine, chunks, trust is True, create, wait_seconds))


def _saying_how_far(engine: Engine, steps: Iterator[Done]) -> Iterator[Done]:
    engine.store.check_writable()
    if engine.store.settings.owner is not None:
        raise InvalidRequest("an outbox holds only what its owner appends, in that order")
    done = None
    try:
        for done in steps:
            yield done
    except ReservoirError as error:
        if done and done.count:
            raise Unfinished(error, done) from error
        raise


def _warning_of_doubles(steps: Iterator[Replayed]) -> Iterator[Replayed]:
    """After a failed sync, "retry with the same key" is wrong: a replay would be stored twice."""
    try:
        yield from steps
    except ReservoirError as error:
        if error.reason == "outcome_unknown":
            error.action = (
                f"Check the disk. Up to {STEP_EVENTS} more may be stored: look with "
                "`reservoir events list --newest-first` before you go on, or accept the doubles."
            )
        raise


def _replay(engine: Engine, search: Search, wait_seconds: float) -> Iterator[Replayed]:
    # The replays will be delivered too, so a replay that goes on later must end where this does.
    before = min(search.before, finding.newest_seq(engine) + 1)
    done = Replayed(after=search.after, before=before)
    # By stream: nothing that was accepted after this time should have been removed yet.
    wanted_from: dict[str, float] = {}
    for page in finding.pages(engine, replace(search, before=before), STEP_EVENTS):
        if removed := engine.look(partial(_removed_until, search, wanted_from)):
            done = replace(done, removed_until=max(removed, done.removed_until or 0))
        sound = [event for event in page.events if not is_damaged(event)]
        done = replace(done, damaged=done.damaged + len(page.events) - len(sound))
        wanted_from.update((event.stream, event.accepted_at) for event in sound)
        seqs = iter([event.seq for event in sound])
        for stored in _admit(engine, [_arrival(engine, event) for event in sound], wait_seconds):
            after = max((next(seqs) for _ in stored), default=done.after)
            yield (done := replace(done, count=done.count + len(stored), after=after))
        yield (done := replace(done, after=page.reached))


def _removed_until(search: Search, wanted_from: dict[str, float], view: View) -> float:
    """Zero, unless retention may have taken an event of the times that were asked for."""
    if search.since is None and search.until is None:
        return 0
    chosen = (s for s in view.books.streams.values() if search.stream in (None, s.name))
    missed = (s for s in chosen if s.removed_until >= wanted_from.get(s.name, search.since or 0))
    return max((stream.removed_until for stream in missed), default=0)


def _import(
    engine: Engine, chunks: Iterable[bytes], trust: bool, create: bool, wait_seconds: float
) -> Iterator[Imported]:
    yield (done := Imported())
    for group in _groups(engine, chunks, trust):
        if create:
            streams.declare(engine, {arrival.stream: StreamChange() for arrival, _ in group})
        unmarked = iter([lost_its_mark for _, lost_its_mark in group])
        for stored in _admit(engine, [arrival for arrival, _ in group], wait_seconds):
            count, lost = sum(stored), sum(next(unmarked) & is_new for is_new in stored)
            known = len(stored) - count
            yield (done := Imported(done.count + count, done.known + known, done.unmarked + lost))


def _groups(
    engine: Engine, chunks: Iterable[bytes], trust: bool
) -> Iterator[list[tuple[Arrival, bool]]]:
    """The events of each step, and for each whether it has lost the mark of a proof."""
    limits = [terms.limits.max_event_bytes for terms in engine.store.terms.values()]
    largest = max(admission.LARGEST_EVENT_BYTES if limit is None else limit for limit in limits)
    max_bytes = min(6 * largest + MIB, MAX_RECORD_BYTES)  # JSON may spell a byte as \u0000
    group: list[tuple[Arrival, bool]] = []
    size = 0
    try:
        for record in chain.from_iterable(read_records(chunks, "auto", max_bytes)):
            group.append(_from_record(engine, record, trust))
            size += len(record.body or b"")
            if len(group) == STEP_EVENTS or size >= STEP_BYTES:
                yield group
                group, size = [], 0
    except Malformed as error:
        yield group  # all that comes before the fault is stored
        raise InvalidEvent("invalid_event", str(error)) from None
    yield group


def _from_record(engine: Engine, record: Record, trust: bool) -> tuple[Arrival, bool]:
    if record.body is None:
        raise Malformed(f"line {record.line} is larger than max_event_bytes allows")
    try:
        event, body = stored_event.from_line(record.body)
        if loses_mark := bool(event.origin and event.origin.proof and not trust):
            event.origin = event.origin and structs.replace(event.origin, proof=None)
        state = STATES.index(event.state)
        state = PENDING if state == REPLAYING else state  # its lease was in the other file
        past = Past(event.id, event.accepted_at, state, event.attempts, error_text(event.error))
        return _arrival(engine, event, body, past), loses_mark
    except (ValueError, InvalidEvent) as error:
        why = error.detail if isinstance(error, ReservoirError) else error
        raise Malformed(f"line {record.line} is not an exported event: {why}") from None


def _arrival(
    engine: Engine, event: Event | StoredEvent, body: bytes = b"", past: Past | None = None
) -> Arrival:
    body = event.body if isinstance(event, Event) else body
    described = event.key, event.content_type, event.headers, event.origin
    batch = batches.whole(event.stream, body, *described, past.id if past else None)
    if batch.may_compress:
        engine.writer.compress(batch)
    return Arrival(event.stream, batch.rows[0], batch.keys[0] if batch.keys else None, past)


def _admit(engine: Engine, waiting: Sequence[Arrival], wait_seconds: float) -> Iterator[list[bool]]:
    """After each commit, yields for each of its events whether it was new, or had a known id.

    `wait_seconds` is how long to wait for room, and starts again whenever an event gets in.
    """
    patience = Patience(wait_seconds)
    while waiting:
        if damage := engine.posture.damage():
            raise copy(damage)
        work = partial(arrivals.admit, arrivals=waiting[:STEP_EVENTS])
        stored, refusal = engine.commit_alone(work, draining=False)
        yield stored
        if stored:
            waiting, patience = waiting[len(stored) :], Patience(wait_seconds)
        if refusal:
            if not (pause_seconds := patience.pause_after(refusal)):
                raise refusal
            time.sleep(pause_seconds)
