"""Random histories of two handles on one file, with faults and crashes, against the model.

SIMULATION_SCALE=100 runs a hundred times as many, and HYPOTHESIS_SEED chooses other histories.
"""

import os

import pytest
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

from tests.faults.contents import assert_books_are_the_files, drain, verified
from tests.faults.model_room import QUOTAS
from tests.faults.twins import Twins, as_options, outcome_of
from tests.support import noise

DAY = 86_400
SCALE = int(os.environ.get("SIMULATION_SCALE", "1"))

# The file has all of these, and a stream may name any for itself.
SETTINGS = {
    "max_event_bytes": [None, None, 3_000, 101],
    "max_pending_rows": [None, 30, 20, 12, 6, 3, 0],
    "max_pending_bytes": [None, 20_000, 9_000, 3_100, 202],
    "resume_ratio": [1, 0.5, 0.25],
    "max_dead_letter_rows": [None, 4, 1],
    "max_dead_letter_bytes": [None, 3_000, 100],
    "pending": [None, 40],
    "delivered": [None, 20, 0],
    "dead_letter": [None, 40],
    "keys": [None, 20],
    "max_delivered_bytes": [None, 3_200, 4],
    "max_keys": [None, 4, 1],
}
SHARES = [None, 0, 0.25, 0.5, 0.85]
NAMES = ["default", "a", "b", "c"]
BODIES = [b"a", b"a", b"b" * 100, b"c" * 101, b"compressed" * 300, noise(3_000), b""]

handles = st.integers(0, 1)
keys = st.sampled_from([None, None, "k", "l", "m"])
seconds = st.sampled_from([10, 0, 30])
# Hypothesis chooses the calls. It favours the first of several values, so this chooses the rest.
some = st.randoms(use_true_random=True)
faults = st.one_of(
    st.tuples(st.sampled_from(["write", "full"]), st.integers(1, 14), st.booleans()),
    st.tuples(st.just("sync"), st.integers(1, 2), st.booleans()),
)


def a_few_settings(random):
    return {name: random.choice(SETTINGS[name]) for name in random.sample(list(SETTINGS), 2)}


def a_batch(random):
    return random.choices(BODIES, k=random.randint(1, 4))


def numbered(receipts):
    return [(receipt.seq, receipt.duplicate) for receipt in receipts]


class Machine(RuleBasedStateMachine):
    def __init__(self, disk):
        super().__init__()
        self.disk, self.twins, self.claims = disk, None, []

    def streams_with(self, *states):
        streams = self.twins.model.streams.values()
        return [s for s in streams if any(row.state in states for row in s.rows.values())]

    def stream(self, handle, name):
        return self.twins.buffers[handle].stream(name, create=False)

    def a_name(self, random):
        """Usually a stream that takes appends, and sometimes a copy, or one that is missing."""
        originals = [n for n, stream in self.twins.model.streams.items() if not stream.copy_of]
        return random.choice(originals if random.random() < 0.9 else NAMES)

    @initialize(random=some)
    def create(self, random):
        chosen = {name: random.choice(values) for name, values in SETTINGS.items()}
        self.twins = Twins(self.disk, chosen | {"min_share": random.choice(SHARES[:3])})
        for name in NAMES[1 : random.randint(1, 4)]:
            self.declare(0, name, random)

    @rule(handle=handles, name=st.sampled_from(NAMES[::-1]), random=some)
    def declare(self, handle, name, random):
        own = a_few_settings(random) if random.random() < 0.6 else {}
        if random.random() < 0.4:
            own["min_share"] = random.choice(SHARES)
        copy_of = random.choice([None, None, None, "off", "default", *NAMES[:3]])
        options = as_options(own) | {"compression": random.choice([None, "off", "zstd"])}

        def real():
            self.twins.buffers[handle].stream(name, copy_of=copy_of, **options)

        self.twins.compare(real, lambda model: model.declare(name, own, copy_of))

    @rule(handle=handles, random=some)
    def drop(self, handle, random):
        name, discard = random.choice(NAMES), random.random() < 0.5
        self.twins.compare(
            lambda: self.twins.buffers[handle].drop_stream(name, discard=discard),
            lambda model: model.drop(name, discard),
        )

    @rule(handle=handles, key=keys, random=some)
    def append(self, handle, key, random):
        name, body = self.a_name(random), random.choice(BODIES)
        self.twins.compare(
            lambda: numbered([self.stream(handle, name).append(body, key=key)]),
            lambda model: model.append(name, [body], key, len(key or "")),
            (name, key),
        )

    @rule(handle=handles, key=keys, random=some)
    def append_many(self, handle, key, random):
        name, batch = self.a_name(random), a_batch(random)
        self.twins.compare(
            lambda: numbered(self.stream(handle, name).append_many(batch, key=key)),
            lambda model: model.append(name, batch, key),
            (name, key),
        )

    @precondition(lambda self: self.streams_with("pending", "replaying"))
    @rule(handle=handles, limit=st.integers(1, 5), lease=seconds, random=some)
    def claim_from_every_stream(self, handle, limit, lease, random):
        for stream in self.streams_with("pending", "replaying"):
            self.claim(handle, stream, limit, lease + 1, skip=random.randint(-1, 2))

    def claim(self, handle, stream, limit, lease, skip):
        ordered, after = skip < 0, min(stream.rows) + skip if skip > 0 else 0
        number, events = len(self.claims), []
        self.claims.append(events)

        def real():
            queue = self.stream(handle, stream.name)
            events.extend(queue.claim(limit, lease_seconds=lease, ordered=ordered, after=after))
            return [event.seq for event in events]

        self.twins.compare(
            real, lambda model: model.claim(stream.name, number, limit, lease, ordered, after)
        )
        self.twins.check()

    def claimed(self, random):
        """Some events of one or two recent claims, and their leases as the model has them."""
        latest = [number for number, events in enumerate(self.claims) if events][-5:]
        events, leases = [], []
        for number in set(random.choices(latest, k=2)) if latest else ():
            chosen = random.sample(self.claims[number], random.randint(1, len(self.claims[number])))
            events += chosen
            leases += [(event.stream, number, event.seq) for event in chosen]
        return events, leases

    @precondition(lambda self: any(self.claims))
    @rule(handle=handles, how=st.sampled_from(["ack", "dead_letter"]), random=some)
    def settle(self, handle, how, random):
        events, leases = self.claimed(random)
        self.twins.compare(
            lambda: getattr(self.twins.buffers[handle], how)(events),
            lambda model: model.settle(how, leases),
        )

    @precondition(lambda self: any(self.claims))
    @rule(handle=handles, extend=st.booleans(), seconds=seconds, random=some)
    def postpone(self, handle, extend, seconds, random):
        (events, leases), buffer = self.claimed(random), self.twins.buffers[handle]
        if extend:
            self.twins.compare(
                lambda: buffer.extend(events, lease_seconds=seconds + 1),
                lambda model: model.settle("extend", leases, seconds + 1),
            )
        else:
            self.twins.compare(
                lambda: buffer.retry(events, delay_seconds=seconds),
                lambda model: model.settle("retry", leases, seconds),
            )

    @rule(handle=handles, despite_refusals=st.booleans(), random=some)
    def ack_and_append_in_one_transaction(self, handle, despite_refusals, random):
        events, leases = self.claimed(random)
        batches = {self.a_name(random): a_batch(random) for _ in range(random.randint(1, 3))}

        def real():
            with self.twins.buffers[handle].transaction() as tx:

                def append(name):
                    return numbered(tx.append_many(batches[name], stream=name))

                tx.ack(events)
                return [outcome_of(append, n) if despite_refusals else append(n) for n in batches]

        self.twins.compare(
            real,
            lambda model: model.transaction(leases, batches, despite_refusals=despite_refusals),
        )

    @precondition(lambda self: self.streams_with("dead_letter"))
    @rule(handle=handles, how=st.sampled_from(["redrive", "purge"]), all=st.booleans(), random=some)
    def remedy(self, handle, how, all, random):
        """The seqs are those of any stream, and only the chosen one's may be touched."""
        name, visible = (
            random.choice(self.streams_with("dead_letter")).name,
            self.twins.model.visible(),
        )
        seqs = None if all else [seq for seq, *_ in visible if random.random() < 0.7]
        self.twins.compare(
            lambda: getattr(self.stream(handle, name), how)(seqs, all=all),
            lambda model: getattr(model, how)(name, seqs),
        )

    @rule(handle=handles, flow=st.sampled_from(["ingress", "delivery"]), random=some)
    def pause_or_resume(self, handle, flow, random):
        name, is_paused = random.choice([None, None, *NAMES]), random.random() < 0.4
        buffer = self.twins.buffers[handle]
        self.twins.compare(
            lambda: (buffer.pause if is_paused else buffer.resume)(flow, stream=name),
            lambda model: model.pause(flow, name, is_paused),
        )

    @precondition(lambda self: self.streams_with("delivered"))
    @rule(handle=handles, random=some)
    def replay(self, handle, random):
        stream = random.choice(self.streams_with("delivered"))
        seq = random.choice(list(stream.rows))
        self.twins.compare(
            lambda: self.twins.buffers[handle].replay(seqs=[seq]).count,
            lambda model: model.replay(stream.name, seq),
        )

    @rule(handle=handles)
    def maintain(self, handle):
        self.twins.maintain(buffer := self.twins.buffers[handle])
        assert_books_are_the_files(buffer)

    @rule(seconds=st.sampled_from([11, 1, 9, 20, 40]), jump=st.sampled_from([0, DAY, -DAY]))
    def time_passes(self, seconds, jump):
        self.twins.time_passes(seconds)
        self.twins.clock.jump_wall(jump)

    @precondition(lambda self: not self.twins.next_fault)
    @rule(fault=faults)
    def the_disk_is_about_to_fail(self, fault):
        self.twins.next_fault = fault

    @rule(random=some)
    def reopen(self, random):
        self.twins.reopen(a_few_settings(random))

    @precondition(lambda self: self.twins.model.next_seq > 1)
    @rule(power_cut=st.booleans(), random=some)
    def crash(self, power_cut, random):
        self.twins.crash(lambda at: at.after_power_cut(random) if power_cut else at.after_kill())

    @invariant()
    def the_file_and_the_postures_are_the_models(self):
        self.twins.check()

    def teardown(self):
        if twins := self.twins:
            with twins.stack:
                self.everything_drains()
            self.disk.discard(twins.path)

    def everything_drains(self):
        twins, unlimited = self.twins, {f"max_{quota}": None for quota in QUOTAS}
        twins.open(unlimited)
        twins.clock.advance(60)
        buffer = twins.buffers[0]
        buffer.resume("ingress"), buffer.resume("delivery")
        for name, stream in twins.model.streams.items():
            queue = buffer.stream(name, **as_options(unlimited))
            queue.redrive(all=True)
            owed = [(seq, row.body) for seq, row in stream.rows.items() if row.state != "delivered"]
            assert [(event.seq, event.body) for event in drain(queue)] == owed
        while buffer.maintain():
            pass
        assert {event.state for event in verified(buffer)} <= {"delivered"}
        snapshot = buffer.snapshot()
        assert all(stream.admitting for stream in snapshot.streams.values())
        for figures in (snapshot, *snapshot.streams.values()):
            assert (
                figures.retention.max_keys is None or figures.key_rows <= figures.retention.max_keys
            )


@pytest.mark.timeout(120 * SCALE)
def test_any_history_matches_the_model_and_drains_once_faults_stop(disk):
    @seed(int(os.environ.get("HYPOTHESIS_SEED", "0")))
    def machine():
        return Machine(disk)

    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=8 * SCALE,
            stateful_step_count=60,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # shrinking a failure would take many minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
