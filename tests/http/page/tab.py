"""What the page's tests share."""

import pytest
from playwright.async_api import expect

in_the_browsers_loop = pytest.mark.asyncio(loop_scope="session")
expect.set_options(timeout=20_000)

PHONE = {"width": 390, "height": 844}


class Tab:
    def __init__(self, page):
        self.page = page
        self.requests = []
        self.logged = []

    def __call__(self, selector):
        return self.page.locator(selector)

    async def open(self, url, fragment=""):
        await self.page.goto(f"{url}/#{fragment}")

    async def later(self, seconds=3):
        """Moves the page's clock on, which makes it ask the server again."""
        await self.page.clock.fast_forward(1000 * seconds)

    async def shows(self, selector, *texts):
        for text in texts:
            await expect(self(selector)).to_contain_text(text, use_inner_text=True)

    async def answers(self, tone, *texts):
        """The answer at the top has that tone, and those words."""
        await self.shows("#verdict", *texts)
        await expect(self("#verdict")).to_have_attribute("data-tone", tone)

    async def notifies(self, tone, *texts):
        await self.shows(".notice", *texts)
        await expect(self(".notice")).to_have_attribute("data-tone", tone)

    async def lists(self, seqs):
        await expect(self("#list:not([inert]) .seq")).to_have_text([str(seq) for seq in seqs])

    def button(self, name, within="body"):
        return self(within).get_by_role("button", name=name)

    async def agree(self, question):
        await self.shows("#question", question)
        await self("#agree").click()


async def bury(stream, bodies, error="bad"):
    await stream.append_many(bodies)
    await stream.dead_letter(await stream.claim(len(bodies)), error=error)


async def deliver(stream, bodies):
    await stream.append_many(bodies)
    await stream.ack(await stream.claim(len(bodies)))
