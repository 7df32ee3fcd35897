"""Whatever happens, a restore gives a whole commit, and after a clean alarm the latest one.

klappy://canon/constraints/ars-bounded-storage#P5
"""

import os
import shutil
from contextlib import suppress
from copy import deepcopy
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from ars_adapter import restore
from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import ObjectsUnreachable
from reservoir import CapacityRefused, ReservoirError
from tests.ars.harness import (
    BY,
    DAY,
    Bucket,
    check_in,
    contents,
    every,
    fill_log,
    populate,
    refused,
    whole_log,
)
from tests.ars.machine import Rig

NAMES = st.sampled_from("abc")
VALUES = st.sampled_from([None, 2**70, "é\n\0", {"a": [0.1]}]) | st.builds(lambda: "x" * 70_000)
RECENT = st.integers(1, 3)
KEYS = st.none() | st.sampled_from(["k1", "k2", "k3"])


def call_of(tool, **arguments):
    return st.tuples(st.just(tool), st.fixed_dictionaries(arguments), KEYS)


# An id is drawn as "the nth most recent one that the store gave out".
CALLS = st.one_of(
    call_of("ars_session_checkin", role=NAMES, item_id=NAMES, **{"class": st.just("seat")}),
    call_of("ars_session_heartbeat", session_id=RECENT),
    call_of("ars_session_checkout", session_id=RECENT, debrief=VALUES),
    call_of("ars_lease_claim", session_id=RECENT, item_id=NAMES),
    call_of("ars_lease_renew", lease_id=RECENT),
    call_of("ars_lease_release", lease_id=RECENT),
    call_of("ars_task_run", prompt=NAMES),
    call_of("ars_task_complete", run_id=RECENT, status=st.just("failed"), result=VALUES),
    call_of("ars_log_append", type=st.just("note"), data=VALUES),
    call_of("board_upsert", id=NAMES, title=NAMES),
    call_of("workstream_upsert", id=NAMES, title=NAMES),
    call_of("member_upsert", id=NAMES, data=VALUES),
    call_of("member_remove", id=NAMES),
    call_of("driver_flight_upsert", id=NAMES, data=VALUES),
    call_of("driver_flight_remove", id=NAMES),
    call_of("driver_kv_upsert", key=NAMES, value=VALUES),
    call_of("driver_kv_remove", key=NAMES),
)


@pytest.fixture(autouse=True)
def one_call_at_a_time(monkeypatch):
    """Make the alarm sequential, so that "the nth step" is the same step on every run."""
    monkeypatch.setattr("ars_adapter.alarm.passes._LONGEST_PAUSE_SECONDS", 0)  # No backoff.
    for module in ("mirror", "snapshots", "collection"):
        target = f"ars_adapter.alarm.{module}.in_parallel"
        monkeypatch.setattr(target, lambda call, items, width=1: map(call, items))


class Model:
    """What callers were told, in plain dictionaries."""

    def __init__(self):
        self.ids = {"session_id": [], "lease_id": [], "run_id": []}
        self.values, self.notes, self.prompts, self.results = {}, {}, {}, {}

    def resolve(self, arguments):
        return {
            name: (self.ids[name][-value:] or ["none"])[0] if name in self.ids else value
            for name, value in arguments.items()
        }

    def note(self, tool, arguments, reply):
        for name, ids in self.ids.items():
            if reply.get(name) and reply[name] not in ids:
                ids.append(reply[name])
        match tool:
            case "driver_kv_upsert":
                self.values[arguments["key"]] = arguments["value"]
            case "driver_kv_remove":
                del self.values[arguments["key"]]
            case "ars_log_append":
                self.notes[reply["seq"]] = arguments["data"]
            case "ars_task_run":
                self.prompts[reply["run_id"]] = arguments["prompt"]
            case "ars_task_complete":
                self.results[arguments["run_id"]] = arguments["result"]

    def assert_matches(self, ars):
        log = whole_log(ars, limit=7)
        assert [entry["seq"] for entry in log] == list(range(1, len(log) + 1))
        assert {one["seq"]: one["data"] for one in log if one["type"] == "note"} == self.notes
        assert {one["key"]: one["value"] for one in every(ars.driver_kv.list)} == self.values
        for name, noun in zip(self.ids, (ars.sessions, ars.leases, ars.runs), strict=True):
            assert [one[name] for one in every(noun.list, limit=2)] == self.ids[name]
        for run_id, prompt in self.prompts.items():
            assert ars.runs.seed(run_id=run_id)["prompt"] == prompt
            assert ars.runs.result(run_id=run_id)["result"] == self.results.get(run_id)


class Machine(RuleBasedStateMachine):
    def __init__(self, folder, seen):
        super().__init__()
        self.seen = seen
        self.rig = Rig(folder)
        self.rig.open(self.rig.new_path())
        self.hung = []
        self.model = Model()
        self.models = {0: Model()}  # By the number of the commit from which each held.

    @initialize(calls=st.lists(CALLS, min_size=4, max_size=8))
    def begin(self, calls):
        self.use_tools(calls)

    @rule(calls=st.lists(CALLS, min_size=3, max_size=10))
    def use_tools(self, calls):
        rig = self.rig
        for tool, drawn, key in calls:
            arguments, before = self.model.resolve(drawn), rig.commits[-1]
            try:
                reply = rig.ars.call(tool, {**arguments, "provenance": BY, "idempotency_key": key})
            except ReservoirError as error:
                expected = ("conflict", "not_found", "idempotency_conflict", "pending_rows")
                assert error.reason in expected
                assert contents(rig.ars) == before
                self.seen.add("refusal" if isinstance(error, CapacityRefused) else error.reason)
                continue
            if rig.commits[-1] != before:  # Otherwise it was a repeat.
                self.model.note(tool, arguments, reply)
                self.models[len(rig.commits) - 1] = deepcopy(self.model)

    @rule(seconds=st.sampled_from([1, 1000, DAY, 31 * DAY, -DAY]))
    def move_the_clock(self, seconds):
        (self.rig.clock.advance if seconds > 0 else self.rig.clock.jump_wall)(seconds)

    @rule()
    def clean_alarm(self):
        self.rig.assert_clean_alarm_saves_everything()
        self.model.assert_matches(self.rig.ars)

    @rule(at_call=st.integers(0, 12) | st.integers(0, 80), lands=st.booleans(), lasts=st.booleans())
    def alarm_while_the_bucket_fails(self, at_call, lands, lasts):
        """A call that `lands` takes effect, and only its answer is lost."""
        bucket, hook, calls = self.rig.bucket, "after" if lands else "before", count()
        usual = getattr(bucket, hook)

        def fail(operation, key):
            if next(calls) == at_call:
                bucket.down = lasts
                self.seen.add("bucket failure")
                raise ObjectsUnreachable(key, "planted")

        setattr(bucket, hook, fail)
        try:
            self.rig.ars.alarm()
        except ReservoirError as error:
            assert error.reason == "storage_io"
        setattr(bucket, hook, usual)
        bucket.down = False
        self.rig.assert_restores_to_some_commit()

    @rule(at_step=st.integers(1, 8) | st.integers(1, 45))
    def crash_during_an_alarm(self, at_step):
        if self.rig.crash_alarm(at_step):
            self.seen.add("crash")
        self.rig.assert_restores_to_some_commit()
        self.model.assert_matches(self.rig.ars)

    @rule(at_call=st.integers(0, 3), calls=st.lists(CALLS, min_size=1, max_size=3))
    def a_request_hangs(self, at_call, calls):
        bucket, creates, hung = self.rig.bucket, count(), []

        def hang(key, data):
            if isinstance(data, bytes) and next(creates) == at_call:
                hung.append((key, data))
                raise ObjectsUnreachable(key, "no answer")
            return Bucket.create(bucket, key, data)

        bucket.create = hang
        with suppress(ObjectsUnreachable):
            self.rig.ars.alarm()
        del bucket.create
        self.use_tools(calls)
        self.hung += hung

    @precondition(lambda self: self.hung)
    @rule()
    def the_hung_requests_land(self):
        with alarm_path():
            while self.hung:
                self.rig.bucket.real.create(*self.hung.pop())
        self.seen.add("late request")
        self.rig.assert_restores_to_some_commit()

    @rule(calls=st.lists(CALLS, min_size=1, max_size=4), entries=st.integers(0, 9))
    def a_copy_of_the_disk_runs_too(self, calls, entries):
        rig = self.rig
        with rig.twin() as twin:
            with suppress(CapacityRefused):
                fill_log(twin, entries, "the twin's")
            before = contents(rig.ars)
            self.use_tools(calls)
            self.clean_alarm()
            if contents(rig.ars) != before:
                with refused("conflict"):
                    twin.alarm()
                self.seen.add("copied disk")
        rig.assert_restores_to_some_commit()

    @rule()
    def hand_over(self):
        if self.rig.ars._account.last_seq():
            self.rig.ars.hand_over()
            self.rig.safe = len(self.rig.commits) - 1
            self.lose_the_machine()
            self.seen.add("hand-over")

    @rule()
    def lose_the_machine(self):
        rig, path = self.rig, self.rig.new_path()
        if not (rig.folder / "objects/epochs").exists():
            return
        rig.abandon()
        rig.dead = False
        restore(path, account="acme", objects=rig.bucket)
        at = rig.commits.index(contents(path), rig.safe)
        self.models = {number: model for number, model in self.models.items() if number <= at}
        self.model = deepcopy(self.models[max(self.models)])
        del rig.commits[at + 1 :]
        rig.open(path)
        self.model.assert_matches(rig.ars)
        self.seen.add("restore")

    def teardown(self):
        try:
            self.clean_alarm()
            assert self.rig.ars.verify().problems == []
            self.seen |= {key.split("/")[0] for key in self.rig.bucket.written()}
            self.seen |= {operation for operation, _ in self.rig.bucket.calls}
        finally:
            self.rig.abandon()
            shutil.rmtree(self.rig.folder)


def test_a_restore_always_gives_a_whole_commit(tmp_path_factory):
    seen = set()
    run_state_machine_as_test(
        lambda: Machine(tmp_path_factory.mktemp("machine"), seen),
        settings=settings(
            max_examples=12 * int(os.environ.get("SIMULATION_SCALE", "1")),
            stateful_step_count=16,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen >= {"crash", "bucket failure", "restore", "log", "snapshots", "delete"}
    assert seen >= {"copied disk", "hand-over", "late request"}


def test_a_crash_at_every_step_of_an_alarm_loses_nothing(tmp_path):
    """Run a pass that has every kind of work to do, and restore from the state after each step."""
    rig = Rig(tmp_path)
    rig.open(rig.new_path())
    populate(rig.ars, "a")
    rig.assert_clean_alarm_saves_everything()
    rig.clock.advance(1)
    check_in(rig.ars, "last")
    rig.ars.alarm(full=True)
    run_id = populate(rig.ars, "b")
    rig.clock.advance(31 * DAY)
    wrecks = []

    def keep_the_wreck():
        folder = tmp_path / f"wreck-{len(wrecks)}"
        ignore = shutil.ignore_patterns(".incoming")
        shutil.copytree(
            tmp_path / "objects", folder / "objects", ignore=ignore, copy_function=os.link
        )
        wrecks.append((rig.image(folder / "wreck.db"), rig.commits[:]))

    rig.on_step = keep_the_wreck
    report = rig.ars.alarm()
    assert all(vars(report).values())
    log = whole_log(rig.ars)
    rig.abandon()
    for path, commits in wrecks:
        heir = Rig(path.parent, rig.clock)
        heir.commits, heir.safe = commits, rig.safe
        heir.assert_restores_to_some_commit()
        heir.open(path)
        heir.assert_clean_alarm_saves_everything()
        assert whole_log(heir.ars) == log
        assert heir.ars.runs.result(run_id=run_id)["result"] == {"summary": "result b"}
        heir.abandon()
    assert len(wrecks) > 40
