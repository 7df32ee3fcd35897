"""Finding events, opening them, and acting on them."""

import re

from playwright.async_api import expect

from reservoir import Limits
from tests.http.page.tab import PHONE, bury, deliver, in_the_browsers_loop

pytestmark = in_the_browsers_loop


async def seqs_of(stream, state):
    return [event.seq for event in await stream.events(state=state)]


async def test_events_are_found_by_text_key_id_time_and_seq(monkeypatch, server, clock, tab):
    await server.buffer.append(b"a needle", key="k&1")
    clock.advance(3600)
    orders = await server.buffer.stream("orders")
    await orders.append_many([b"hay"] * 30)
    monkeypatch.setattr("reservoir.storage.queue.search.WINDOW_SEQS", 5)
    monkeypatch.setattr("reservoir.http.routes.events._MAX_READS", 2)
    assert (await server.get("/v1/search?contains=needle&newest_first=1")).json["events"] == []

    async def search(by, text):
        await tab("[name=by]").select_option(by)
        await tab("[name=text]").fill(text)
        await tab("[name=text]").press("Enter")

    await tab.open(server.url, "contains=needle")
    await tab.lists([1])
    await tab.shows("#list", "a needle", "k&1", "2027-01-15 13:30:00 UTC+5:30")
    await search("Id", (await orders.events(limit=1))[0].id)
    await tab.lists([2])
    await search("Key", "k&1")
    await tab.lists([1])
    await tab("[name=stream]").select_option("orders")
    await tab.shows("#list-status", "No event matches")

    await tab.open(server.url)
    await expect(tab("[name=text]")).to_have_value("")
    await tab("[name=until]").fill("2027-01-15T14:00")
    await search("Seq", "7")
    await tab.shows("#event", "Event 7", "hay")
    await tab.lists([1])
    await tab.open(server.url, "event=99999")
    await tab.shows("#event", "No event has that seq")


async def test_on_a_phone_pages_turn_both_ways_and_nothing_moves_under_the_finger(server, tab):
    await bury(server.buffer, [b"x"] * 32, error="a long error " * 300)
    await tab.page.set_viewport_size(PHONE)
    await tab.open(server.url, "state=dead_letter")
    await tab.lists(range(32, 17, -1))
    assert (await tab("#list li").first.bounding_box())["height"] < 100
    assert (await tab("#verdict").bounding_box())["height"] < 400
    assert await tab.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    await tab("#next-page").evaluate("button => button.scrollIntoView({block: 'end'})")
    place = await tab("#next-page").bounding_box()
    for seqs in (range(17, 2, -1), [2, 1], [2, 1]):
        await tab.page.mouse.click(place["x"] + 20, place["y"] + 20)
        await tab.lists(seqs)
        assert await tab("#next-page").bounding_box() == place
    await expect(tab("#next-page")).to_be_focused()
    for seqs in (range(17, 2, -1), range(32, 17, -1)):
        await tab("#previous-page").click()
        await tab.lists(seqs)
    await expect(tab("#previous-page")).to_be_disabled()

    await tab("[name=order]").select_option("oldest")
    await tab.lists(range(1, 16))
    await tab("#next-page").click()
    await tab.lists(range(16, 31))


async def test_a_link_opens_an_event_whole_and_as_wide_as_a_phone(server, tab):
    text, binary = b"long " * 10_000 + b"end", b"\xff\x00PNG" + bytes(range(256)) * 257
    await server.buffer.append(text, key="order-1", headers={"X-Trace": "abc"})
    await server.buffer.dead_letter(await server.buffer.claim(1), error="went wrong")
    await server.buffer.append_many([binary, b'{"n":12345678901234567890,"s":"a, {b}","e":[]}'])
    [event] = await server.buffer.events(limit=1)
    await tab.page.set_viewport_size(PHONE)
    await tab.open(server.url, "event=1")
    await tab.shows(
        "#event", "order-1", event.id, re.compile(r"X-Trace\s+abc"), "went wrong", "long end"
    )
    body = tab("#event .body pre")
    assert await body.text_content() == text.decode()
    assert (await body.bounding_box())["width"] > 340
    await tab.page.keyboard.press("End")
    await expect(tab("#event .facts")).not_to_be_in_viewport()

    await tab.open(server.url, "event=2")
    await tab.button("Show it").click()
    await tab.shows("#event .body", "000000  ff 00 50 4e 47", "fd fe ff")
    async with tab.page.expect_download() as download:
        await tab.button("Download").click()
    assert (await (await download.value).path()).read_bytes() == binary

    await tab.open(server.url, "event=3")
    await tab.shows("#event .body", "1234")
    indented = '{\n  "n": 12345678901234567890,\n  "s": "a, {b}",\n  "e": []\n}'
    assert await body.text_content() == indented


async def test_a_changing_list_keeps_the_open_body_and_the_focus_but_no_old_error(server, tab):
    buffer = server.buffer
    await bury(buffer, [b"one", b"two"], error="first failure")
    await tab.open(server.url, "state=dead_letter")
    row = tab("#list [data-key='1'] a")
    await row.press("Enter")
    await tab.shows("#event .body", "one")
    await tab("#event .body pre").focus()

    await buffer.redrive([1])
    await buffer.dead_letter(await buffer.claim(1), error="other failure")
    await bury(buffer, [b"more"] * 20)
    await tab.later()
    await tab.shows("#event .failure", "other failure")
    await tab.shows("#list [data-key='1']", "other failure")
    await expect(tab("#event .body pre")).to_be_focused()

    await tab.page.keyboard.press("Escape")
    await buffer.purge([2])
    await tab.later()
    await tab.shows("#list [data-key='2']", "Moved on")
    await expect(row).to_be_focused()

    await tab("[name=text]").focus()
    await tab.later()
    await tab.lists(range(22, 7, -1))


async def test_a_double_click_redrives_one_event_once_and_the_notice_clears(server, tab):
    await bury(server.buffer, [b"one", b"two", b"three"])
    await tab.open(server.url, "state=dead_letter&event=1")
    await tab.button("Redrive", "#event").dblclick()
    await tab.notifies("good", "1 dead letter redriven")
    await tab.shows("#event .state", "Pending")
    posts = [request for request in tab.requests if request.method == "POST"]
    assert (len(posts), await seqs_of(server.buffer, "dead_letter")) == (1, [2, 3])
    await tab.later(9)
    await expect(tab(".notice")).to_have_count(0)

    await tab.open(server.url, "event=2")
    await tab.button("Purge", "#event").click()
    await tab.agree("Purge 1 dead letter in default?")
    await tab.notifies("good", "1 dead letter purged")
    await tab.shows("#event", "no longer kept")
    assert await seqs_of(server.buffer, "dead_letter") == [3]


async def test_redrive_all_asks_first_and_a_part_is_not_called_success(server, tab):
    orders = await server.buffer.stream("orders", limits=Limits(max_pending_rows=3))
    await bury(orders, [b"a", b"b", b"c"])
    await orders.append_many([b"new"] * 2)
    await bury(server.buffer, [b"d"])
    await tab.open(server.url, "state=dead_letter")
    await tab.button("Redrive all").click()
    await tab.page.keyboard.press("Enter")  # the focus is on Cancel
    await tab.button("Redrive all").click()
    assert (await server.buffer.snapshot()).dead_letter_rows == 4
    await tab.agree("Redrive all 4 dead letters in default and orders?")
    await tab.notifies("warn", "Only partly done: 2 redriven", "2 left in orders", "limit of 3")
    await tab.lists([3, 2])

    await tab.button("Redrive all").click()
    await tab.agree("all 2 dead letters in orders")
    await tab.notifies("bad", "The redrive failed")
    await tab.later(61)
    await expect(tab(".notice")).to_have_count(0)

    await tab.open(server.url, "state=dead_letter&contains=b")
    await tab.button("Purge these 1").click()
    await tab.agree("Purge 1 dead letter in orders?")
    await tab.notifies("good", "1 dead letter purged")
    assert await seqs_of(orders, "dead_letter") == [3]


async def test_a_replay_takes_what_the_search_finds_and_says_if_it_stopped(serve, tab):
    server = await serve(max_pending_rows=8)
    await deliver(server.buffer, [b"red 1", b"blue", b"red 2", b"red 3"])
    await tab.open(server.url, "event=2")
    await tab.button("Replay", "#event").click()
    await tab.agree("Replay event 2?")
    await tab.notifies("good", "1 event replayed")

    await server.append(b"new")
    await tab.open(server.url, "state=delivered&contains=red&since=2027-01-15T00:00:00Z")
    await tab.button("Replay all").click()
    await tab.agree(re.compile("every delivered event that this search finds"))
    await tab.notifies("warn", "Only partly done: 2 replayed", "limit of 8")
    assert await server.stored("pending") == [b"blue", b"new", b"red 1", b"red 2"]
