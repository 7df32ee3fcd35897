"""One browser serves every test, so they share its event loop, and each has a tab of its own."""

from contextlib import AsyncExitStack

import pytest_asyncio
from playwright.async_api import async_playwright

from tests.http.page.tab import Tab
from tests.support import program

# The browser reaches nothing but loopback, whatever it would like to update.
_OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browser():
    chromium = program("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=[_OFFLINE]) as browser,
        await browser.new_context(timezone_id="Asia/Kolkata") as context,
    ):
        context.set_default_timeout(20_000)
        await context.clock.install()
        yield context


@pytest_asyncio.fixture(loop_scope="session")
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest_asyncio.fixture(loop_scope="session")
async def server(serve):
    return await serve()


@pytest_asyncio.fixture(loop_scope="session")
async def tab(browser, stack):
    """It closes before the servers do. No test may end with an error in the page's code."""
    async with await browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield Tab(page)
        assert errors == []
