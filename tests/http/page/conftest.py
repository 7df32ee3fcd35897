"""One browser tab serves every test, which is much quicker, so they share its event loop."""

from contextlib import AsyncExitStack

import pytest_asyncio
from playwright.async_api import async_playwright

from tests.http.page.tab import Tab
from tests.support import program

# The browser reaches nothing but loopback, whatever it would like to update.
_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def page():
    chromium = program("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=_FLAGS) as browser,
    ):
        page = await browser.new_page(timezone_id="Asia/Kolkata")
        page.set_default_timeout(20_000)
        await page.clock.install()
        yield page


@pytest_asyncio.fixture(loop_scope="session")
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest_asyncio.fixture(loop_scope="session")
async def server(serve):
    return await serve()


@pytest_asyncio.fixture(loop_scope="session")
async def tab(page, stack):
    """It leaves the page before the servers stop. No test may end with an error in its code."""
    tab, errors = Tab(page), []
    listeners = {
        "request": lambda request: tab.requests.append(request),
        "console": lambda message: tab.logged.append(message.text),
        "pageerror": lambda error: errors.append(error.stack),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    await page.set_viewport_size({"width": 1000, "height": 700})
    yield tab
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    await page.unroute_all()
    await page.mouse.move(0, 0)
    await page.evaluate("() => { try { sessionStorage.clear() } catch {} }")
    await page.goto("about:blank")
    assert errors == []
