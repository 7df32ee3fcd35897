"""What a server does without being asked: alarms, verifies, and opening and closing accounts."""

import asyncio
import shutil
import threading

from ars_adapter import ArsStore, restore
from ars_adapter.server.accounts import Accounts
from ars_adapter.server.settings import ServerSettings
from reservoir import Limits
from tests.ars.harness import BY, DAY, contents, count, refused, whole_log
from tests.ars.serving import ArsServer, serving
from tests.support.server import wait_for


async def test_a_write_is_mirrored_unasked_and_an_idle_account_writes_no_object(
    data, bucket, clock, restored
):
    async with serving(data, bucket, clock=clock) as client:
        await client.note()
        await client.until("ars_last_alarm_success_timestamp_seconds", clock.time())
        await client.until("ars_last_full_snapshot_timestamp_seconds", clock.time())
        written = bucket.written()
        clock.advance(3600)
        await client.until("ars_last_alarm_success_timestamp_seconds", clock.time())
        assert bucket.written() == written
    assert contents(restored()) == contents(data / "acme.db")


async def test_stopping_mirrors_what_the_last_alarm_did_not(data, bucket, clock, restored):
    async with serving(data, bucket, clock=clock, alarm_interval_seconds=DAY) as client:
        await client.note()
        await client.until("ars_last_alarm_success_timestamp_seconds", clock.time())
        await client.note()
        assert await client.metric("ars_mirror_lag_events", account="acme") == 1
    assert len(whole_log(restored())) == 2


async def test_while_the_bucket_is_down_writes_go_on_to_the_quota_and_then_resume_unaided(
    data, bucket, clock, restored, caplog
):
    async with serving(data, bucket, clock=clock, limits=Limits(max_pending_rows=3)) as client:
        bucket.down = True
        assert ((await client.note()).status, list(data.iterdir())) == (503, [])  # Is it new?
        bucket.down = False
        await client.note()
        await client.until("ars_mirror_lag_events", 0)
        bucket.down = True
        assert [(await client.note()).status for _ in range(3)] == [200] * 3
        refusal = await client.note()
        assert (refusal.status, refusal.json()["reason"]) == (503, "pending_rows")
        clock.advance(600)
        await client.until("ars_alarm_failing", 1)
        assert await client.metric("ars_mirror_lag_seconds", account="acme") == 600
        assert await client.metric("ars_mirror_quota_utilization", account="acme") == 1
        assert await client.metric("ars_admission_open", account="acme") == 0
        attempts = len(bucket.calls)
        await asyncio.to_thread(wait_for, lambda: len(bucket.calls) > attempts + 1, "more passes")

        bucket.down = False
        await client.until("ars_alarm_failing", 0)
        assert (await client.note()).json() == {"seq": 5}
    assert len(whole_log(restored())) == 5
    assert caplog.text.count("the alarm failed") == 1


async def test_a_hung_upload_holds_up_no_write_no_scrape_and_no_other_account(data, bucket):
    hanging, release = threading.Event(), threading.Event()

    def hang(operation, key):
        if operation == "create" and "/acme/" in key:
            hanging.set()
            release.wait(60)

    bucket.before = hang
    async with serving(data, bucket) as client:
        try:
            await client.note()
            assert await asyncio.to_thread(hanging.wait, 30)
            assert (await client.note()).status == 200
            await client.note("other")
            await client.until("ars_mirror_watermark", 1, "other")
            assert await client.metric("ars_mirror_lag_events", account="acme") == 2
        finally:
            release.set()


async def test_accounts_that_were_there_at_the_start_or_appear_later_are_mirrored(
    data, bucket, open_store
):
    def write_behind_the_server(account):
        with open_store(account, account=account) as store:
            store.log.append(type="note", data=None, provenance=BY)

    write_behind_the_server("early")
    (data / "Not an account.db").touch()
    async with serving(data, bucket) as client:
        write_behind_the_server("late")
        await client.until("ars_mirror_watermark", 1, "early")
        await client.until("ars_mirror_watermark", 1, "late")
        assert await client.metric("ars_accounts") == 2


async def test_a_damaged_database_is_reported_and_left_alone_while_others_are_served(data, bucket):
    data.mkdir()
    (data / "broken.db").write_bytes(b"not a database" * 1000)
    async with serving(data, bucket) as client:
        assert (await client.note("broken")).json()["reason"] == "storage_corrupt"
        assert (await client.note()).status == 200
        await client.until("ars_account_up", 0, "broken")
    assert (data / "broken.db").read_bytes() == b"not a database" * 1000


async def test_accounts_past_the_open_limit_are_closed_and_still_mirrored(data, bucket):
    async with serving(data, bucket, max_open_accounts=1, max_accounts=2) as client:
        for account in ("one", "two", "one", "two"):
            assert (await client.note(account)).status == 200
        await client.until("ars_mirror_watermark", 2, "one")
        await client.until("ars_mirror_watermark", 2, "two")
        await client.until("ars_account_open", 0, "one")
        refusal = await client.note("three")
        assert (refusal.status, refusal.json()["limit"]) == (409, 2)
    assert not (data / "three.db").exists()


async def test_a_silent_session_is_lost_without_any_call(data, bucket, clock):
    async with serving(data, bucket, clock=clock) as client:
        await client.ok("ars_session_checkin", role="r", provenance=BY, **{"class": "seat"})
        clock.advance(901)
        await client.until("ars_last_alarm_success_timestamp_seconds", clock.time())
        clock.advance(1)  # The pass that said so may have begun before the clock moved.
        await client.until("ars_last_alarm_success_timestamp_seconds", clock.time())
        assert (await client.ok("ars_session_list"))["items"][0]["status"] == "lost"


async def test_verify_runs_on_schedule_and_fails_until_one_by_hand_succeeds(
    data, bucket, clock, open_store, caplog
):
    async with serving(data, bucket, clock=clock, verify_interval_seconds=7 * DAY) as client:
        await client.ok("ars_task_run", prompt="Go", provenance=BY)
        await client.until("ars_last_verify_success_timestamp_seconds", clock.time())
        [key] = bucket.listed("blobs/acme/")
        bucket.damage(key)
        clock.advance(7 * DAY)
        await client.until("ars_verify_failing", 1)
        assert key in caplog.text

        bucket.plant(key, b"Go")
        clock.advance(60)
        assert open_store().verify().ok
        assert await client.metric("ars_verify_failing", account="acme") == 0


async def test_a_database_deleted_under_the_server_takes_no_writes_until_it_is_restored(
    data, bucket, restored
):
    async with serving(data, bucket) as client:
        await client.note()
        await client.until("ars_mirror_lag_events", 0)
        (data / "acme.db").unlink()
        await client.until("ars_account_up", None)
        refusal = await client.note()
        assert refusal.status == 409
        assert "ars restore" in refusal.json()["detail"]

        await asyncio.to_thread(restore, data / "acme.db", account="acme", objects=bucket)
        assert (await client.note()).json() == {"seq": 2}
    assert len(whole_log(restored())) == 2


async def test_a_server_whose_account_was_restored_elsewhere_only_reads(data, bucket, tmp_path):
    async with serving(data, bucket) as client:
        await client.note()
        await client.until("ars_mirror_lag_events", 0)
        await asyncio.to_thread(restore, tmp_path / "new.db", account="acme", objects=bucket)
        await client.until("ars_fenced", 1)
        assert (await client.note()).status == 409
        assert len((await client.ok("ars_log_read"))["entries"]) == 1


def test_a_kill_loses_no_answered_write_and_a_stop_leaves_none_unmirrored(data, location):
    def note(server):
        headers = {"Authorization": "Bearer s3cret"}
        return server.call("ars_log_append", headers, type="note", data=0, provenance=BY).json()

    flags, env = ("--alarm-interval", "1h", "--resident-rows", 10), {"ARS_OPERATE_TOKEN": "s3cret"}
    with ArsServer(data, location, *flags, env=env) as server:
        assert server.call("board_list").status == 401
        assert [note(server) for _ in range(20)][-1] == {"seq": 20}
    with ArsServer(data, location, *flags, env=env) as server:
        wait_for(lambda: count(data / "acme.db", "log_entries") <= 10, "the first pass")
        assert note(server) == {"seq": 21}
        assert server.stop() == 0
        assert "s3cret" not in server.log

    shutil.rmtree(data)
    restore(data / "acme.db", account="acme", objects=location)
    with ArsStore.open(data / "acme.db", account="acme", objects=location) as store:
        assert len(whole_log(store)) == 21


async def test_a_process_for_one_account_leaves_the_others_alone(data, bucket, open_store):
    for name in ("acme", "other"):
        open_store(name, account=name).log.append(type="note", data=None, provenance=BY)
    async with Accounts(ServerSettings(data=data, objects=bucket), only="acme") as accounts:
        assert len((await accounts.call("acme", "ars_log_read", {}))["entries"]) == 1
        with refused("not_found"):
            await accounts.call("other", "ars_log_read", {})
    assert accounts.unmirrored() == {}
    assert open_store().status().mirror_lag_events == 0
    assert open_store("other", account="other").status().mirror_lag_events == 1


async def test_readiness_names_each_account_that_takes_no_writes_and_why(data, bucket, open_store):
    (data / "broken.db").write_bytes(b"not a database" * 1000)
    async with serving(data, bucket, alarm_interval_seconds=DAY) as client:
        accounts = client.accounts
        for name in ("acme", "full", "well"):
            await client.note(name)
            await client.until("ars_mirror_watermark", 1, name)
        open_store()._account.note(fenced="it was handed over")
        open_store("full", account="full", limits=Limits(max_pending_rows=0))
        assert await accounts.not_ready("acme") == {"acme": "fenced"}
        assert await accounts.not_ready("well") == {}
        expected = {"acme": "fenced", "full": "refusing", "broken": "unreadable"}
        assert await accounts.not_ready() == expected
        accounts.stop()
        assert await accounts.not_ready("well") == {"well": "stopping"}
