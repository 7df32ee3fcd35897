"""Is everything arriving, and if not, why, since when, and what is to be done?"""

import asyncio
import re
import time

from playwright.async_api import expect

from reservoir import Limits
from reservoir.api.asynchronous import engine_of
from reservoir.forward import BadEvent, Forwarder, ForwardSettings, Outage
from reservoir.http import Door
from reservoir.model.errors import StorageFailed
from tests.http.page.tab import deliver, in_the_browsers_loop

pytestmark = in_the_browsers_loop

# When the tests' clock starts, in the browser's zone.
START = "2027-01-15 13:30:00 UTC+5:30"
ARRIVING = "Everything is arriving"


async def test_an_empty_page_says_how_to_send_an_event_and_then_follows_it(disk, server, tab):
    await tab.open(server.url)
    await tab.answers("water", "no event has come yet", START)
    await tab.shows("#first-event", f"curl {server.url}/v1/events")
    free = tab.page.get_by_role("meter", name="Disk free")
    await expect(free).to_have_attribute("aria-valuenow", "10")

    await deliver(server.buffer, [b"x"] * 30)
    await tab.later(1)
    await tab.answers("good", ARRIVING)
    await expect(tab("#first-event")).to_be_hidden()
    await tab.shows("#streams .flow", re.compile(r"^[1-9][\d.]* in\s+[1-9][\d.]* out$"))


async def test_a_dead_or_rejecting_downstream_is_never_green(stack, server, clock, tab):
    answer = Outage("connection refused")

    async def downstream(event):
        if answer:
            raise answer

    settings = ForwardSettings(backoff_seconds=0.01, max_backoff_seconds=0.01, max_rejections=1)
    forwarder = Forwarder(server.buffer, downstream, settings)
    running = asyncio.create_task(forwarder.run())
    stack.push_async_callback(asyncio.wait_for, running, 10)
    stack.callback(forwarder.stop)

    async def reaches(state):
        while True:
            now = (await server.buffer.snapshot()).streams["default"]
            if now.delivery and now.delivery.state == state:
                return now.delivery
            clock.advance(0.01 if now.delivery and now.delivery.last_error else 0)
            await asyncio.sleep(0.01)

    await server.buffer.append_many([b"x"] * 6)
    delivery = await reaches("failing")
    await tab.open(server.url)
    await tab.answers("bad", "is failing", "connection refused", f"Since {START}", "Bring the")
    await tab.shows("#streams .delivery", "Failing for", delivery.to, "connection refused")

    answer = BadEvent("no such customer")
    await reaches("rejecting")
    await tab.later()
    await tab.answers("bad", "is being rejected", "no such customer")

    answer = None
    await reaches("flowing")
    await server.buffer.purge(all=True)
    await tab.later()
    await tab.answers("good", ARRIVING)


async def test_a_refusing_stream_shows_the_limit_that_refuses_and_where_it_reopens(server, tab):
    limits = Limits(max_pending_rows=11, max_pending_bytes=4096, resume_ratio=0.5)
    orders = await server.buffer.stream("orders", limits=limits)
    await orders.append_many([b"x" * 300] * 10)
    assert (await server.post("/v1/streams/orders/events", b"x" * 1500)).status == 503
    await tab.open(server.url)
    action = (await orders.snapshot()).action
    await tab.answers("bad", "refused in orders", "pending_bytes", f"Since {START}", action)
    # More of its row quota is used, but that is not the one that refuses.
    await tab.shows("tr[data-key=orders]", "byte quota", "73% of 4 KiB", "Reopens at 2 KiB")
    await tab.shows("tr[data-key=default]", "Accepting")

    await orders.ack(await orders.claim(10))
    await tab.later()
    await tab.answers("good", ARRIVING)

    assert (await server.post("/v1/streams/orders/events", b"x" * 5000)).status == 413
    await tab.later()
    await tab.answers("warn", "Some events were refused in orders", "1 for event_too_large")
    await tab.later(61)
    await tab.answers("good", ARRIVING)


async def test_a_stream_is_paused_after_a_question_and_a_pause_is_never_green(server, tab):
    orders = await server.buffer.stream("orders")
    await deliver(orders, [b"x"])
    await tab.open(server.url)
    await tab.button("Pause delivery", "tr[data-key=orders]").click()
    await tab.agree("Pause delivery for orders?")
    await tab.answers("warn", "Delivery of orders is paused", f"Since {START}")
    assert not (await server.buffer.snapshot()).delivery_paused_at
    await tab.button("Resume delivery").click()
    await tab.answers("good", ARRIVING)
    # The second half of a slow double click, on what has become "Pause delivery".
    await tab.button("Pause delivery", "tr[data-key=orders]").hover()
    await tab.page.mouse.down(click_count=2)
    await tab.page.mouse.up(click_count=2)
    await expect(tab("#confirm")).to_be_hidden()

    await tab.button("Pause all ingress").click()
    await tab.agree("Pause ingress for every stream?")
    await tab.answers("warn", "Ingress to default and orders is paused")
    assert (await orders.snapshot()).limiting == "paused"
    await tab.button("Resume all ingress").click()
    await tab.answers("good", ARRIVING)


async def test_refused_signatures_are_a_fault_while_they_go_on(door, clock, tab):
    server = await door(Door(sender="github", secrets=["right"]))
    await deliver(await server.buffer.stream("a"), [b"x"])
    await server.post("/in/a", b"{}", {"X-Hub-Signature-256": "sha256=00"})
    clock.jump_wall(time.time() - clock.time())  # a door goes by the system's clock
    await tab.open(server.url)
    await tab.answers("bad", "The door of a is refusing signatures", "does not match", "Last at")

    clock.advance(301)
    await server.buffer.maintain()
    await tab.later()
    await tab.answers("good", ARRIVING)
    await tab.shows("tr[data-key=a]", "1 signature refused, last 5 min ago")


async def test_waiting_events_and_dead_letters_and_failed_storage_are_not_green(server, clock, tab):
    buffer = server.buffer
    await buffer.append_many([b"x"] * 2)
    clock.advance(180)
    await buffer.maintain()
    await tab.open(server.url)
    await tab.answers("bad", "Nothing is draining default", f"since {START}, 3 min ago")
    await tab.shows("#streams", "Oldest 3 min", "Not draining")

    await buffer.ack(await buffer.claim(1))
    await tab.later()
    await tab.answers("good", ARRIVING, "1 event, the oldest for 3 min")

    await buffer.dead_letter(await buffer.claim(1), error="no sku")
    await tab.later()
    await tab.answers("warn", "1 dead letter in default", "no sku", START, "redrive")
    await tab.page.get_by_role("link", name="See the dead letters").click()
    await tab.lists([2])

    # A commit then succeeds, so only the counter is left to show it.
    engine_of(buffer).posture.failed(StorageFailed("storage_io", "the disk failed"))
    await buffer.purge(all=True)
    await tab.later()
    await tab.answers("bad", "Storage has failed", "storage_io")


async def test_a_disk_at_its_reserve_says_how_much_to_free(disk, server, tab):
    disk.free = 100 * 2**20
    await tab.open(server.url)
    await tab.answers("bad", "disk_reserve", "Reopens once 60 MiB more of the disk is free")


async def test_stale_figures_give_their_age_and_leave_a_gap_in_the_plot(server, tab):
    await deliver(server.buffer, [b"x"])
    await tab.open(server.url)
    await tab.answers("good", ARRIVING)

    hanging = asyncio.Queue()
    await tab.page.route("**/v1/capacity", lambda route: hanging.put_nowait(route))
    await tab.later(1)
    request = await hanging.get()
    await tab.later(6)
    await tab.answers("bad", "Cannot tell", "no reply yet", START, re.compile(r"are \d+ s old"))

    await tab.page.route("**/v1/capacity", lambda route: route.fulfill(status=502, body="<h1>"))
    await request.fulfill(status=502, body="<h1>")
    await tab.later(180)
    await tab.answers("bad", "status 502", "Figures are 3 min old")

    await tab.page.unroute_all()
    await tab.later(1)
    await tab.answers("good", ARRIVING)
    assert (await tab("#line").get_attribute("d")).count("M") >= 2
    assert await tab("#gaps").evaluate("gaps => gaps.getBBox().width") > 800

    await server.buffer.close()
    await tab.later(1)
    await tab.answers("bad", "cannot read the reservoir", "closed")
