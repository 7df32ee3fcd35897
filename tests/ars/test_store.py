"""Opening, closing and killing a store."""

import signal
import subprocess
import sys

import pytest

from ars_adapter import ArsStore
from reservoir import Reservoir, ReservoirClosed
from tests.ars.harness import BY, check_in, contents, count, fill_log, populate, refused, whole_log

WORKER = """
import sys, threading
from ars_adapter import ArsStore, ResidentWindow

window = ResidentWindow(max_rows=8)
ars = ArsStore.open(sys.argv[1], account="acme", objects=sys.argv[2], retention=window)

def alarms():
    while True:
        ars.alarm(full=True)

threading.Thread(target=alarms, daemon=True).start()
for n in range(100_000):
    print(ars.runs.run(prompt=str(n), provenance={"actor": "worker"})["run_id"], flush=True)
"""


def test_a_store_works_with_a_file_url_and_the_real_clock(tmp_path):
    objects = (tmp_path / "backups").as_uri()
    with ArsStore.open(tmp_path / "acme.db", account="acme", objects=objects) as ars:
        populate(ars)
        assert ars.alarm().took_snapshot
        assert ars.verify().ok


def test_what_was_not_mirrored_at_close_is_mirrored_after_the_next_open(ars, open_store, restored):
    populate(ars)
    ars.close()
    ars.close()
    with pytest.raises(ReservoirClosed):
        check_in(ars)
    again = open_store()
    again.alarm()
    assert contents(restored()) == contents(again)


def test_every_answered_write_survives_a_kill(tmp_path, location, open_store, restored):
    command = [sys.executable, "-c", WORKER, tmp_path / "data/acme.db", location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            answered = [worker.stdout.readline().strip()]
            while answered[-1] and not any(location.glob("log/acme/segments/*")):
                answered.append(worker.stdout.readline().strip())
        finally:
            worker.kill()
    assert worker.returncode == -signal.SIGKILL
    ars = open_store()
    assert ars.verify().problems == []
    logged = [entry["data"]["run_id"] for entry in whole_log(restored())]
    assert logged[: len(answered)] == answered
    assert count(ars, "runs") == count(ars, "seeds") == len(logged)


def test_a_database_belongs_to_one_account(ars, open_store):
    with refused("conflict", "belongs to account acme"):
        open_store(account="other")


def test_accounts_that_share_objects_do_not_see_each_other(ars, open_store, restored):
    neighbour = open_store("neighbour", account="acme-2")
    for store, tag in ((ars, "a"), (neighbour, "b")):
        populate(store, tag)
        store.alarm()
    assert contents(restored()) == contents(ars) != contents(neighbour)
    assert neighbour.verify().ok


def test_a_missing_database_is_not_made_unless_wanted(open_store, tmp_path):
    with refused("not_found"):
        open_store(create=False)
    assert list((tmp_path / "data").iterdir()) == []


def test_an_ordinary_reservoir_is_not_taken_over(open_store, tmp_path):
    with Reservoir.open(tmp_path / "data/acme.db") as buffer:
        buffer.append(b"event")
    with refused("conflict"):
        open_store()


def test_other_programs_can_look_at_the_outbox_but_not_drain_it(ars, tmp_path):
    fill_log(ars, 2)
    with Reservoir.open(tmp_path / "data/acme.db") as buffer:
        assert buffer.snapshot().pending_rows == 2
        with refused("forbidden"):
            buffer.claim()


def test_the_status_touches_no_object(ars, bucket, clock):
    ars.log.append(type="t", data=1, provenance=BY)
    ars.alarm()
    bucket.down = True
    status = ars.status().as_dict()
    assert status["last_alarm_success_at"] == status["last_full_snapshot_at"] == clock.time()
    assert (status["account"], status["epoch"], status["watermark"]) == ("acme", 1, 1)
