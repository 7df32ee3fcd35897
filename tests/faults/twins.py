"""Two handles on one file and the model beside them: each call is made on both, and compared."""

from contextlib import ExitStack, nullcontext
from copy import deepcopy
from dataclasses import fields
from math import inf

from reservoir import CapacityRefused, Limits, Reservoir, ReservoirError, Retention, StorageFailed
from tests.faults.contents import (
    assert_books_are_the_files,
    failure_of,
    found_at,
    recounted,
    verified,
)
from tests.faults.disk import REASONS, Fault
from tests.faults.model import Model
from tests.faults.model_room import QUOTAS, Refusal
from tests.support import FakeClock


def as_options(settings):
    """Limits and ages from one dict, as the keywords of `open` and `stream`."""
    return {
        option: kind(**{f.name: settings[f.name] for f in fields(kind) if f.name in settings})
        for option, kind in (("limits", Limits), ("retention", Retention))
    }


def outcome_of(call, *arguments, **keywords):
    try:
        return call(*arguments, **keywords)
    except StorageFailed:
        raise
    except ReservoirError as error:
        return Refusal(error.reason, error.stream if isinstance(error, CapacityRefused) else None)


class Twins:
    def __init__(self, disk, settings):
        self.disk, self.path, self.clock = disk, disk.new_path(), FakeClock()
        self.stack = ExitStack()
        self.model = Model(settings)
        self.in_doubt = None  # what the model would be if a commit whose sync failed has lasted
        self.next_fault = None
        self.failures = set()  # which a handle may report until one of its commits succeeds
        self.open(settings)

    def open(self, settings):
        self.stack.close()
        self.failures.clear()
        options = as_options(settings) | {"clock": self.clock, "auto_maintain": False}
        self.buffers = [
            self.stack.enter_context(Reservoir.open(self.path, **options)) for _ in range(2)
        ]

    def reopen(self, settings):
        self.open(settings)
        self.in_doubt = None
        self.model.settings |= settings

    def crash(self, leave):
        """`leave` lays out the files of a moment, as the crash leaves them."""
        old_path, self.path = self.path, leave(self.disk.moment(self.path))
        # Counted, since the commit in doubt may have changed only a latch or the end of a lease.
        if found_at(self.path, self.clock, _commits) > _commits(self.buffers[0]):
            assert self.in_doubt, "a commit that was said to have failed has lasted"
            self.model = self.in_doubt
        self.reopen({})
        self.disk.discard(old_path)
        verified(self.buffers[0])
        self.model.refused = {}  # it is kept in memory

    def time_passes(self, seconds):
        self.clock.advance(seconds)
        for model in filter(None, (self.model, self.in_doubt)):
            model.now += seconds

    def compare(self, real, modelled, key=(None, None)):
        self._call_both(real, modelled, key)
        if not self.buffers[0].snapshot().headroom_intact:  # a disk that seemed full has cost it
            self.maintain(self.buffers[0], was_full=True)

    def maintain(self, buffer, *, was_full=False):
        may_seem_full = self.next_fault and self.next_fault[0] == "full"
        with self._take_fault():
            failure_of(buffer.maintain)
        while buffer.maintain():  # it is several commits, so let it finish
            pass
        kept = {event.seq for event in recounted(buffer)}
        self.model.give_way(kept, disk_is_full=was_full or may_seem_full)
        self.model.maintain()
        assert self.model.too_many_delivered() == []
        self._check_postures(buffer, excuses=())

    def check(self):
        found = _in_file(self.buffers[0])
        self.model.give_way({seq for seq, *_ in found["events"]})
        assert found == _in_model(self.model)
        for buffer in self.buffers:
            self._check_postures(buffer, self.failures)

    def _check_postures(self, buffer, excuses):
        model = self.model
        for name, said in buffer.snapshot().streams.items():
            stream, posture = model.streams[name], model.posture(name)
            if posture or said.limiting not in excuses:
                shown = said.limiting, said.limiting_stream
                assert shown == (posture or (None, None)), f"{name} in {model}"
            rooms = [max(model.room(stream, figure), 0) for figure in QUOTAS]
            assert [said.quota_rows, said.quota_bytes] == [None if r == inf else r for r in rooms]
            assert [said.floor_rows, said.floor_bytes] == [model.floor(stream, f) for f in QUOTAS]

    def _take_fault(self):
        fault, self.next_fault = self.next_fault, None
        return Fault(self.disk, *fault[:2], lasting=fault[2]) if fault else nullcontext()

    def _call_both(self, real, modelled, key):
        """If storage fails, the model stays as it was."""
        changed, commits = deepcopy(self.model), _commits(self.buffers[0])
        expected = modelled(changed)
        try:
            with self._take_fault() as fault:
                actual = outcome_of(real)
        except StorageFailed as error:
            assert fault
            assert fault.struck
            self._failed(error.reason, changed)
            if _commits(self.buffers[0]) != commits:
                # A failed transaction's refusals are latched in a commit of their own.
                self.in_doubt = None
                for refusal in (each for each in expected if isinstance(each, Refusal)):
                    self.model.latch(refusal)
            return
        if actual != expected and self.model.may_forget(*key):
            changed = deepcopy(self.model)
            del changed.streams[key[0]].keys[key[1]]
            expected = modelled(changed)
        assert actual == expected, f"after {self.model}"
        if fault and fault.struck and _commits(self.buffers[0]) == commits:
            # A refused transaction raises its refusal, even if its latch could not be stored.
            assert isinstance(actual, Refusal)
            self._failed(REASONS[fault.kind], changed)
        else:
            self.model = changed

    def _failed(self, reason, changed):
        self.failures.add(reason)
        self.model.refused |= changed.refused
        for name in (self.model.refused.keys() & changed.streams) - changed.refused.keys():
            del self.model.refused[name]
        if reason == "outcome_unknown":
            self.in_doubt = changed
        for buffer in self.buffers:
            assert_books_are_the_files(buffer)


def _commits(buffer):
    with buffer._engine.store.read() as view:
        return view.ledger.commits


def _in_file(buffer):
    snapshot = buffer.snapshot()
    events, streams = recounted(buffer, snapshot), snapshot.streams
    return {
        "events": [(e.seq, e.stream, e.state, e.attempts, e.size, e.body) for e in events],
        "streams": {
            name: (stream.copy_of, stream.total_accepted, stream.total_acknowledged)
            for name, stream in streams.items()
        },
    }


def _in_model(model):
    return {
        "events": model.visible(),
        "streams": {n: (s.copy_of, s.accepted, s.acknowledged) for n, s in model.streams.items()},
    }
