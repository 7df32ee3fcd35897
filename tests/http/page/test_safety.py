"""Where the page may be served, and what it keeps from whom."""

from aiohttp import web
from aiohttp.test_utils import TestServer

from reservoir.http import Access, HttpSettings, create_app
from tests.http.page.tab import bury, in_the_browsers_loop

pytestmark = in_the_browsers_loop

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></td>&amp;'


async def test_under_a_prefix_it_works_and_asks_for_nothing_outside(stack, open_buffer, tab):
    buffer = await open_buffer()
    await bury(buffer, [b"a letter"])
    host = web.Application()
    host.add_subapp("/buffer", create_app(buffer))
    url = str((await stack.enter_async_context(TestServer(host))).make_url("/buffer"))

    await tab.page.goto(url)
    await tab("#list a").click()
    await tab.shows("#event .body", "a letter")
    await tab.button("Redrive", "#event").click()
    await tab.notifies("good", "redriven")
    assert {request.url[: len(url)] for request in tab.requests} == {url}
    assert tab.logged == []


async def test_an_events_text_stays_text(server, tab):
    await server.buffer.append(MARKUP.encode(), key=MARKUP, headers={"X-Note": MARKUP})
    await server.buffer.dead_letter(await server.buffer.claim(1), error=MARKUP)
    await tab.open(server.url, "event=1")
    parts = (".facts", ".headers", ".failure", ".body", "#findings", "#list .name", ".preview")
    for part in parts:
        await tab.shows(part, MARKUP)
    assert await tab.page.evaluate("!window.ran && !document.body.querySelector('img, script')")
    # Even a slip in the page's own code could not make markup of it.
    slip = "() => { try { document.body.innerHTML = '<b>' } catch { return 'refused' } }"
    assert await tab.page.evaluate(slip) == "refused"


async def test_it_asks_for_the_token_and_forgets_the_data_with_it(serve, tab):
    server = await serve(HttpSettings(access=Access(operate_token="sesame")))
    await bury(server.buffer, [b"private"], error="private")
    await tab.open(server.url, "contains=private&event=1")
    await tab.shows("#verdict", "Locked")
    for token, answer in (("barley", "Token not accepted"), ("sesame", "1 dead letter")):
        await tab("#token").fill(token)
        await tab("#token").press("Enter")
        await tab.shows("#verdict", answer)
    await tab.shows("#event .body", "private")
    assert not any("sesame" in request.url for request in tab.requests)

    await tab.button("Close").click()
    await tab("#forget").click()
    await tab.shows("#verdict", "Locked")
    assert "private" not in await tab.page.content() + tab.page.url
    assert await tab("[name=text]").input_value() == ""
    assert await tab.page.evaluate("sessionStorage.length") == 0


async def test_a_token_that_stops_working_takes_the_data_with_it(serve, tab):
    server = await serve(HttpSettings(access=Access(operate_token="sesame")))
    await bury(server.buffer, [b"x"], error="private")
    await tab.open(server.url)
    await tab("#token").fill("sesame")
    await tab("#token").press("Enter")
    await tab.shows("#verdict", "private")
    await tab.page.evaluate("sessionStorage.setItem('reservoir-token', 'outdated')")
    await tab.later(1)
    await tab.shows("#verdict", "Token not accepted")
    assert "private" not in await tab.page.content()


async def test_a_page_from_another_origin_can_read_and_change_nothing(stack, server, tab):
    async def blank(request):
        return web.Response(text="<p>elsewhere", content_type="text/html")

    other = web.Application()
    other.router.add_get("/", blank)
    site = await stack.enter_async_context(TestServer(other))
    await bury(server.buffer, [b"kept"])
    await tab.page.goto(str(site.make_url("/")))

    post = "{method: 'POST', mode: 'no-cors', body: '{\"all\": true}'}"
    for path in ("/v1/events", "/v1/dead-letters/purge"):
        sent = f"fetch('{server.url}{path}', {post}).then(reply => reply.type)"
        assert await tab.page.evaluate(sent) == "opaque"
    read = f"fetch('{server.url}/v1/events').then(() => 'read', () => 'blocked')"
    assert await tab.page.evaluate(read) == "blocked"
    assert await server.stored() == [b"kept"]
