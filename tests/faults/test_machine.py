"""Random histories of two handles on one file, with faults and crashes, against the model.

SIMULATION_SCALE=100 runs a hundred times as many, and HYPOTHESIS_SEED chooses other histories.
"""

import os
from contextlib import ExitStack, nullcontext
from copy import deepcopy

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from reservoir import Limits, Reservoir, ReservoirError, Retention, StorageFailed
from tests.faults.contents import drain, failure_of, recounted, verified
from tests.faults.disk import Fault
from tests.faults.model import UNSETTLED, Model
from tests.support import FakeClock

DAY = 86_400

LIMITS = {
    "max_event_bytes": st.sampled_from([None, 3_000, 101]),
    "max_pending_rows": st.sampled_from([None, 12, 6, 3, 0]),
    "max_pending_bytes": st.sampled_from([None, 9_000, 3_100, 202]),
    "max_dead_letter_rows": st.sampled_from([None, 3, 1]),
    "max_dead_letter_bytes": st.sampled_from([None, 3_000, 100]),
}
RETENTION = {
    "pending": st.sampled_from([None, 40]),
    "delivered": st.sampled_from([None, 20, 0]),
    "dead_letter": st.sampled_from([None, 40]),
    "keys": st.sampled_from([None, 20]),
}

handles = st.integers(0, 1)
bodies = st.sampled_from([b"a", b"b" * 100, b"c" * 101, b"d" * 3_000, b""])
batches = st.lists(bodies, min_size=1, max_size=4)
keys = st.sampled_from([None, None, "k", "l", "m"])
seconds = st.sampled_from([10, 0, 30])
some = st.randoms(use_true_random=True)
faults = st.one_of(
    st.none(),
    st.tuples(st.sampled_from(["write", "full"]), st.integers(1, 14), st.booleans()),
    st.tuples(st.just("sync"), st.integers(1, 2), st.booleans()),
)


def outcome_of(call):
    try:
        return call()
    except StorageFailed:
        raise
    except ReservoirError as refusal:
        return refusal.reason


def numbered(receipts):
    return [(receipt.seq, receipt.duplicate) for receipt in receipts]


class Machine(RuleBasedStateMachine):
    def __init__(self, disk):
        super().__init__()
        self.disk, self.path, self.clock = disk, disk.new_path(), FakeClock()
        self.stack = ExitStack()
        self.claims = []
        self.in_doubt = []  # what the model would be if a commit whose sync failed has lasted
        self.next_fault = None
        self.failures = set()  # which a handle may report until one of its commits succeeds

    def open(self, limits=None, retention=None):
        self.stack.close()
        self.failures.clear()
        options = {
            "limits": Limits(**limits or {}),
            "retention": Retention(**retention or {}),
            "clock": self.clock,
            "auto_maintain": False,
        }
        self.buffers = [
            self.stack.enter_context(Reservoir.open(self.path, **options)) for _ in range(2)
        ]

    def take_fault(self):
        fault, self.next_fault = self.next_fault, None
        return Fault(self.disk, *fault[:2], lasting=fault[2]) if fault else nullcontext()

    def compare(self, real, modelled, key=None):
        self.call_both(real, modelled, key)
        if not self.buffers[0].snapshot().headroom_intact:  # a disk that seemed full has cost it
            self.maintain(0)

    def call_both(self, real, modelled, key):
        """Make one call on both. If storage fails, the model stays as it was."""
        changed = deepcopy(self.model)
        expected = modelled(changed)
        try:
            with self.take_fault() as fault:
                actual = outcome_of(real)
        except StorageFailed as error:
            assert fault
            assert fault.struck
            self.failures.add(error.reason)
            self.model.refused, self.model.refused_at = changed.refused, changed.refused_at
            if error.reason == "outcome_unknown":
                self.in_doubt.append(changed)
            return
        if actual != expected and self.model.may_forget(key):
            changed = deepcopy(self.model)
            del changed.keys[key]
            expected = modelled(changed)
        assert actual == expected
        if changed.rows != self.model.rows:
            self.in_doubt.clear()
        self.model = changed

    @initialize(limits=st.fixed_dictionaries(LIMITS), retention=st.fixed_dictionaries(RETENTION))
    def create(self, limits, retention):
        self.model = Model(limits, retention)
        self.open(limits, retention)

    @rule(handle=handles, body=bodies, key=keys)
    def append(self, handle, body, key):
        self.compare(
            lambda: numbered([self.buffers[handle].append(body, key=key)]),
            lambda model: model.append([body], key, len(key or "")),
            key,
        )

    @rule(handle=handles, batch=batches, key=keys)
    def append_many(self, handle, batch, key):
        self.compare(
            lambda: numbered(self.buffers[handle].append_many(batch, key=key)),
            lambda model: model.append(batch, key),
            key,
        )

    @precondition(lambda self: self.model.rows)
    @rule(handle=handles, limit=st.integers(1, 5), lease=seconds, skip=st.integers(-1, 2))
    def claim(self, handle, limit, lease, skip):
        ordered, after = skip < 0, min(self.model.rows) + skip if skip > 0 else 0
        number, events = len(self.claims), []
        self.claims.append(events)

        def real():
            buffer = self.buffers[handle]
            events.extend(
                buffer.claim(limit, lease_seconds=lease + 1, ordered=ordered, after=after)
            )
            return [event.seq for event in events]

        self.compare(real, lambda model: model.claim(number, limit, lease + 1, ordered, after))

    def claimed(self, random):
        """One of the latest claims, and some of its events."""
        number = random.choice([n for n, events in enumerate(self.claims) if events][-3:])
        events = random.sample(self.claims[number], random.randint(1, len(self.claims[number])))
        return number, events, [event.seq for event in events]

    @precondition(lambda self: any(self.claims))
    @rule(handle=handles, how=st.sampled_from(["ack", "dead_letter"]), random=some)
    def settle(self, handle, how, random):
        number, events, seqs = self.claimed(random)
        self.compare(
            lambda: getattr(self.buffers[handle], how)(events),
            lambda model: model.settle(how, number, seqs),
        )

    @precondition(lambda self: any(self.claims))
    @rule(handle=handles, extend=st.booleans(), seconds=seconds, random=some)
    def postpone(self, handle, extend, seconds, random):
        (number, events, seqs), buffer = self.claimed(random), self.buffers[handle]
        if extend:
            self.compare(
                lambda: buffer.extend(events, lease_seconds=seconds + 1),
                lambda model: model.settle("extend", number, seqs, seconds + 1),
            )
        else:
            self.compare(
                lambda: buffer.retry(events, delay_seconds=seconds),
                lambda model: model.settle("retry", number, seqs, seconds),
            )

    @precondition(lambda self: any(self.claims))
    @rule(handle=handles, batch=batches, random=some)
    def ack_and_append_in_one_transaction(self, handle, batch, random):
        number, events, seqs = self.claimed(random)

        def real():
            with self.buffers[handle].transaction() as tx:
                tx.ack(events)
                return numbered(tx.append_many(batch))

        def modelled(model):
            rows = deepcopy(model.rows)
            acked = model.settle("ack", number, seqs)
            outcome = acked if acked == "lease_lost" else model.append(batch)
            if isinstance(outcome, str):
                model.rows = rows
            return outcome

        self.compare(real, modelled)

    @precondition(lambda self: any(r.state == "dead_letter" for r in self.model.rows.values()))
    @rule(handle=handles, how=st.sampled_from(["redrive", "purge"]), all=st.booleans(), random=some)
    def remedy(self, handle, how, all, random):
        seqs = None if all else [seq for seq in self.model.rows if random.random() < 0.7]
        self.compare(
            lambda: getattr(self.buffers[handle], how)(seqs, all=all),
            lambda model: getattr(model, how)(seqs),
        )

    @rule(handle=handles)
    def maintain(self, handle):
        may_seem_full = self.next_fault and self.next_fault[0] == "full"
        with self.take_fault():
            failure_of(self.buffers[handle].maintain)
        if may_seem_full:  # then delivered events give way, whatever their age
            kept = {event.seq for event in self.buffers[handle].events(state="delivered")}
            for seq, row in list(self.model.rows.items()):
                if row.state == "delivered" and seq not in kept:
                    del self.model.rows[seq]
        while self.buffers[handle].maintain():  # it is several commits, so let it finish
            pass
        self.model.maintain()
        assert self.buffers[handle].snapshot().limiting == self.model.posture()

    @rule(seconds=st.sampled_from([11, 1, 9, 20, 40]), jump=st.sampled_from([0, DAY, -DAY]))
    def time_passes(self, seconds, jump):
        self.clock.advance(seconds)
        self.clock.jump_wall(jump)
        for model in (self.model, *self.in_doubt):
            model.now += seconds

    @precondition(lambda self: not self.next_fault)
    @rule(fault=faults)
    def the_disk_is_about_to_fail(self, fault):
        self.next_fault = fault

    @rule(
        limits=st.fixed_dictionaries({}, optional=LIMITS),
        retention=st.fixed_dictionaries({}, optional=RETENTION),
    )
    def reopen(self, limits, retention):
        self.open(limits, retention)
        self.in_doubt.clear()
        self.model.limits |= limits
        self.model.retention |= retention

    @precondition(lambda self: self.model.rows)
    @rule(power_cut=st.booleans(), random=some)
    def crash(self, power_cut, random):
        moment, old_path = self.disk.moment(self.path), self.path
        self.path = moment.after_power_cut(random) if power_cut else moment.after_kill()
        self.open()
        self.disk.discard(old_path)
        found = visible(verified(self.buffers[0]))
        self.model = next((m for m in self.in_doubt if m.visible() == found), self.model)
        self.model.refused = []  # it is kept in memory
        self.in_doubt.clear()

    @invariant()
    def the_posture_is_what_producers_were_told(self):
        for buffer in self.buffers:
            said, expected = buffer.snapshot().limiting, self.model.posture()
            assert said == expected or (expected is None and said in self.failures)

    @invariant()
    def the_file_holds_what_the_model_does(self):
        assert visible(recounted(self.buffers[0])) == self.model.visible()

    def teardown(self):
        with self.stack:
            self.everything_drains()
        self.disk.discard(self.path)

    def everything_drains(self):
        self.open({"max_pending_rows": None, "max_pending_bytes": None})
        self.clock.advance(60)
        buffer, rows = self.buffers[0], self.model.rows.items()
        buffer.redrive(all=True)
        owed = [(seq, r.body) for seq, r in rows if r.state in (*UNSETTLED, "dead_letter")]
        assert [(event.seq, event.body) for event in drain(buffer)] == owed
        assert {event.state for event in verified(buffer)} <= {"delivered"}
        assert buffer.snapshot().admitting


def visible(events):
    return [(event.seq, event.state, event.attempts, event.size, event.body) for event in events]


def test_any_history_matches_the_model_and_drains_once_faults_stop(disk):
    @seed(int(os.environ.get("HYPOTHESIS_SEED", "0")))
    def machine():
        return Machine(disk)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=20 * int(os.environ.get("SIMULATION_SCALE", "1")),
            stateful_step_count=60,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # shrinking a failure would take many minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
