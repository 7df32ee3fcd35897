"""A stop mirrors everything, or says what it left."""

import shutil
import sys
import threading
import time

import pytest

from ars_adapter import ArsStore, restore
from ars_adapter.model.errors import ObjectsUnreachable
from tests.ars.harness import BY, DAY, contents, whole_log
from tests.ars.serving import ArsServer, serving

# Objects take 0.2 s each, one at a time, and the process's own deadline is 1.5 s.
SLOW_MIRROR = """
import time
from ars_adapter.alarm import mirror
from ars_adapter.cli import main, running

upload = mirror.Mirror._upload_body
mirror.Mirror._upload_body = lambda *arguments: (time.sleep(0.2), upload(*arguments))
mirror._UPLOADS_AT_ONCE, running._STOP_SECONDS = 1, 1.5
main()
"""


async def past_the_first_pass(client):
    await client.note()
    while not await client.metric("ars_last_alarm_success_timestamp_seconds", account="acme"):
        pass


def test_stopping_outlasts_its_deadline_while_the_mirror_makes_progress(data, location, tmp_path):
    command = (sys.executable, "-c", SLOW_MIRROR)
    with ArsServer(data, location, "--alarm-interval", "1h", command=command) as server:
        for number in range(11):
            assert server.call("ars_task_run", prompt=f"Go {number}", provenance=BY).status == 200
        assert server.stop() == 0
    restore(tmp_path / "new.db", account="acme", objects=location)
    assert contents(tmp_path / "new.db") == contents(data / "acme.db")


def test_a_stop_that_leaves_changes_behind_fails_and_names_them(data, location):
    data.mkdir()
    with ArsStore.open(data / "acme.db", account="acme", objects=location) as store:
        store.log.append(type="note", data=0, provenance=BY)
        store.alarm()
    shutil.rmtree(location)
    with ArsServer(data, location) as server:
        assert server.call("ars_log_append", type="note", data=0, provenance=BY).status == 200
        assert server.stop() == 1
        assert "account acme: 1 changes are not mirrored" in server.log


async def test_stopping_tries_again_after_an_upload_fails(data, bucket, restored):
    def fail_once(operation, key):
        if operation == "create":
            bucket.before = lambda operation, key: None
            raise ObjectsUnreachable(key, "a passing fault")

    async with serving(data, bucket, alarm_interval_seconds=DAY) as client:
        await past_the_first_pass(client)
        await client.note()
        bucket.before = fail_once
    assert client.accounts.unmirrored() == {}
    assert len(whole_log(restored())) == 2


@pytest.mark.parametrize("notes", [0, 2])
async def test_a_silent_bucket_does_not_keep_a_server_from_stopping(data, bucket, notes):
    release = threading.Event()
    settings = {"alarm_interval_seconds": DAY, "stop_patience_seconds": 0.2}
    try:
        async with serving(data, bucket, **settings) as client:
            await past_the_first_pass(client)
            bucket.before = lambda operation, key: release.wait(60)
            for _ in range(notes):
                await client.note()
            began = time.monotonic()
        assert time.monotonic() - began < 30
        assert client.accounts.unmirrored() == ({"acme": notes} if notes else {})
    finally:
        release.set()
