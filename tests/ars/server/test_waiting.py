"""What waits in a server, for a slot, for news or for the bucket, and what it may hold up."""

import asyncio
import threading
from contextlib import contextmanager

from ars_adapter.server.slots import Slots
from reservoir.files import size_of
from tests.ars.harness import BY, DAY, refused
from tests.ars.serving import serving

SEAT = {"role": "r", "class": "seat", "provenance": BY}


@contextmanager
def hanging(bucket):
    release = threading.Event()
    bucket.before = lambda operation, key: release.wait(60)
    try:
        yield
    finally:
        release.set()


async def until_sessions_ended(client, count, account="acme"):
    """A gauge is read, since a call would wake the account."""
    async with asyncio.timeout(30):
        while await client.metric("ars_resident_rows", account=account, table="sessions") != count:
            await asyncio.sleep(0.02)


async def test_a_stuck_pass_is_reported_and_holds_up_no_expiry(data, bucket, clock, caplog):
    settings = {"clock": clock, "stuck_seconds": 0.2, "max_open_accounts": 1}
    async with serving(data, bucket, **settings) as client:
        for account in ("other", "acme"):
            await client.ok("ars_session_checkin", account, **SEAT)
        with hanging(bucket):
            await client.until("ars_alarm_failing", 1)
            clock.advance(901)
            await until_sessions_ended(client, 1)
            await until_sessions_ended(client, 1, "other")
        await client.until("ars_alarm_failing", 0)
    assert "account acme: the alarm is stuck" in caplog.text


async def test_a_pass_that_dies_of_a_panic_is_reported_and_tried_again(data, bucket):
    class Panic(BaseException):
        pass

    def panic(operation, key):
        raise Panic

    async with serving(data, bucket) as client:
        await client.note()
        bucket.before = panic
        await client.until("ars_alarm_failing", 1)
        await client.note()
        bucket.before = lambda operation, key: None
        await client.until("ars_mirror_watermark", 2)
        await client.until("ars_alarm_failing", 0)


async def test_a_resting_account_holds_little_disk_and_is_woken_for_its_expiry(data, bucket, clock):
    def held_bytes():
        return sum(map(size_of, data.glob("acme.db*")))

    async with serving(data, bucket, clock=clock, max_open_accounts=1, rest_seconds=DAY) as client:
        await client.ok("ars_session_checkin", **SEAT)
        await client.note("other")
        async with asyncio.timeout(30):
            while held_bytes() > 2_200_000:
                await asyncio.sleep(0.02)
        clock.advance(901)
        await until_sessions_ended(client, 1)
        await client.until("ars_mirror_lag_events", 0)
        assert (await client.note()).status == 200


async def test_more_busy_accounts_than_may_be_open_are_all_served(data, bucket):
    async with serving(data, bucket, max_open_accounts=2, alarm_interval_seconds=DAY) as client:
        replies = await asyncio.gather(*(client.note(f"a{number % 6}") for number in range(24)))
    assert [reply.status for reply in replies] == [200] * 24
    assert client.accounts.unmirrored() == {}


async def test_a_busy_account_cannot_keep_its_slot_from_one_that_waits():
    slots, order = Slots(1, 30), []

    async def call(account):
        async with slots.held(account):
            order.append(account)

    async with slots.held("busy"):
        calls = [asyncio.create_task(call(name)) for name in ("gone", "quiet", "busy", "quiet")]
        await asyncio.sleep(0)
        calls.pop(0).cancel()
    await asyncio.gather(*calls)
    assert order == ["quiet", "quiet", "busy"]
    assert not any(map(slots.is_wanted_by, ("gone", "quiet", "busy")))


async def test_the_wait_for_a_slot_has_a_bound():
    slots = Slots(1, 0.01)
    async with slots.held("busy"):
        with refused("overloaded", "max_open_accounts"):
            async with slots.held("late"):
                pass
    assert not slots.is_wanted_by("late")


async def test_readers_that_wait_for_the_log_hold_nothing_up_and_hear_of_each_entry(
    data, bucket, clock
):
    def follow(after_seq):
        return asyncio.create_task(client.ok("ars_log_read", after_seq=after_seq, wait_seconds=60))

    async with serving(data, bucket, clock=clock, max_open_accounts=1) as client:
        await client.ok("ars_session_checkin", **SEAT)
        end = (await client.ok("ars_log_read"))["next_after_seq"]
        readers = [follow(end) for _ in range(30)]
        assert (await client.note("other")).status == 200
        await client.until("ars_account_open", 0)
        assert not any(reader.done() for reader in readers)
        await client.note()
        async with asyncio.timeout(30):
            assert {page["next_after_seq"] for page in await asyncio.gather(*readers)} == {end + 1}
            reader = follow(end + 1)
            assert not (await asyncio.wait([reader], timeout=0.05))[0]
            clock.advance(901)
            assert "lost" in (await reader)["entries"][0]["type"]


async def test_a_wait_for_the_log_ends_empty_at_its_time_or_at_a_stop(data, bucket):
    nothing = {"entries": [], "next_after_seq": 1}
    async with serving(data, bucket) as client, asyncio.timeout(30):
        await client.note()
        assert await client.ok("ars_log_read", after_seq=1, wait_seconds=0.05) == nothing
        assert await client.metric("ars_tool_duration_seconds_count", kind="read") == 0
        for wrong in (-1, 1e9, "1", None):
            assert (await client.call("ars_log_read", {"wait_seconds": wrong})).status == 400
        assert (await client.call("ars_log_read", {"wait_seconds": 60}, "nobody")).status == 404
        reader = asyncio.create_task(client.ok("ars_log_read", after_seq=1, wait_seconds=60))
        assert not (await asyncio.wait([reader], timeout=0.05))[0]
        client.accounts.stop()
        assert await reader == nothing
