"""Twenty agents work a board over MCP, while its account moves from one server to another."""

import asyncio
import itertools
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, ExitStack

import pytest

from ars_adapter import ArsStore
from tests.ars.mcp_client import over_http, sdk
from tests.ars.serving import COMMAND, ArsServer
from tests.support.server import environment

TOKEN = "acme-only"
# What each agent does once it holds an item. Half of each kind that goes wrong does so on the old
# server, and half on the new.
HABITS = ["works"] * 12 + ["dies", "dies", "dies while writing", "stalls"] * 2
SHORT_LEASE_SECONDS = 0.3
WORK_SECONDS = 0.4


class Refused(Exception):
    pass


class Fleet:
    def __init__(self, old, new):
        self.urls = {"old": old.url, "new": new.url}
        self.moved = asyncio.Event()
        self.planned = asyncio.Event()
        self.acknowledged = defaultdict(list)  # by tool: the server, the arguments and the reply
        self.mishaps = Counter()

    def replies(self, tool):
        return [reply for _, _, reply in self.acknowledged[tool]]

    def leases(self):
        return [reply["lease"] for reply in self.replies("board_claim_next") if reply["lease"]]

    def newest_lease(self, item_id):
        return [lease["lease_id"] for lease in self.leases() if lease["item_id"] == item_id][-1]

    def completions(self, server=None):
        upserts = self.acknowledged["board_upsert"]
        return [
            item for at, _, item in upserts if item["status"] == "done" and server in (None, at)
        ]


class Agent(AsyncExitStack):
    """It stays with the old server until that says it is fenced."""

    def __init__(self, fleet, name):
        super().__init__()
        self.fleet, self.name, self._keys = fleet, name, itertools.count()

    async def connect(self, server):
        self.server = server
        client = over_http(self.fleet.urls[server], token=TOKEN, validate_tool_results=False)
        self.client = await self.enter_async_context(client)

    async def write(self, tool, **arguments):
        key = f"{self.name}-{next(self._keys)}"
        arguments |= {"provenance": {"actor": self.name}, "idempotency_key": key}
        while (result := await self.client.call_tool(tool, arguments)).is_error:
            if not (result.structured_content.get("fenced") and self.server == "old"):
                raise Refused(result.structured_content)
            await self.fleet.moved.wait()
            await self.connect("new")
        self.fleet.acknowledged[tool].append((self.server, arguments, result.structured_content))
        return result.structured_content


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


async def plan(fleet):
    """Adds items all through the hand-over, so that it never meets an idle fleet."""
    async with Agent(fleet, "planner") as planner:
        await planner.connect("old")
        for number in itertools.count():
            await planner.write("board_upsert", id=f"item-{number}", title="Do it", status="todo")
            if len(fleet.completions("new")) >= 20 and fleet.mishaps.total() == 8:
                break
            await until(lambda number=number: number - len(fleet.completions()) < 20)
    fleet.planned.set()


async def work(fleet, number, habit):
    async with Agent(fleet, f"agent-{number}") as agent:
        await agent.connect("old")
        session = await agent.write("ars_session_checkin", role="builder", **{"class": "flight"})
        mine = {"session_id": session["session_id"]}
        while not (fleet.planned.is_set() and await is_all_done(agent)):
            goes_wrong = habit != "works" and (number < 16 or agent.server == "new")
            ttl_seconds = SHORT_LEASE_SECONDS if goes_wrong else 100
            got = await agent.write(
                "board_claim_next", **mine, status="todo", ttl_seconds=ttl_seconds
            )
            if (item := got["item"]) is None:
                await asyncio.sleep(WORK_SECONDS)
                continue
            lease = {"lease_id": got["lease"]["lease_id"]}
            done = {"id": item["id"], "title": "Do it", "status": "done", "notes": agent.name}
            if goes_wrong:
                await go_wrong(agent, habit, done | lease)
                fleet.mishaps[habit] += 1
                return
            await asyncio.sleep(WORK_SECONDS)
            await agent.write("ars_log_append", type="worked", data=item["id"])
            await agent.write("board_upsert", **done, **lease)
            await agent.write("ars_lease_release", **lease)
        await agent.write("ars_session_checkout", **mine)


async def go_wrong(agent, habit, completion):
    """The agent says no more after this, so only time frees its item."""
    if habit == "dies while writing":
        arguments = completion | {"provenance": {"actor": agent.name}}
        writing = asyncio.create_task(agent.client.call_tool("board_upsert", arguments))
        await asyncio.wait([writing], timeout=0.005)
        writing.cancel()
    elif habit == "stalls":
        await until(lambda: agent.fleet.newest_lease(completion["id"]) != completion["lease_id"])
        with pytest.raises(Refused, match=r"conflict.*expired"):
            await agent.write("board_upsert", **completion)


async def is_all_done(agent):
    left = await agent.client.call_tool("board_list", {"status": "todo"})
    return not left.structured_content["items"]


async def move(fleet, folder, objects, new):
    async def ars(command, data):
        flags = "--account", "acme", "--data", folder / data, "--objects", objects
        process = await asyncio.create_subprocess_exec(*COMMAND, command, *flags, env=environment())
        assert await process.wait() == 0

    def is_ready():
        return (
            new.get("/v1/accounts/acme/readyz", {"Authorization": f"Bearer {TOKEN}"}).status == 200
        )

    await until(lambda: len(fleet.completions()) >= 10 and fleet.mishaps.total() == 4)
    await ars("hand-over", "old")
    assert not is_ready()
    await ars("restore", "new")
    await until(is_ready)
    fleet.moved.set()


def listed(store, tool, key):
    page = {"next_cursor": None}
    records = {}
    while not records or page["next_cursor"]:
        page = store.call(tool, {"cursor": page["next_cursor"]})
        assert page["items"]
        records |= {record[key]: record for record in page["items"]}
    return records


def whole_log(store):
    entries = {}
    while page := store.call("ars_log_read", {"after_seq": max(entries, default=0)})["entries"]:
        entries |= {entry["seq"]: entry for entry in page}
    return entries


async def test_a_hand_over_under_a_crashing_fleet_loses_no_write_and_does_no_item_twice(
    tmp_path, s3_url
):
    sdk()
    settings = {"ARS_ACCOUNT_TOKEN": f"acme:{TOKEN}", "ARS_ALARM_INTERVAL": "500ms"}
    with ExitStack() as stack:
        old, new = (
            stack.enter_context(ArsServer(tmp_path / name, s3_url, env=settings))
            for name in ("old", "new")
        )
        fleet = Fleet(old, new)
        async with asyncio.timeout(90), asyncio.TaskGroup() as tasks:
            tasks.create_task(plan(fleet))
            tasks.create_task(move(fleet, tmp_path, s3_url, new))
            for number, habit in enumerate(HABITS):
                tasks.create_task(work(fleet, number, habit))
        assert old.get("/readyz").json()["fenced"]
        assert (old.stop(), new.stop()) == (0, 0), old.log + new.log

    with ArsStore.open(tmp_path / "new" / "acme.db", account="acme", objects=s3_url) as store:
        items = listed(store, "board_list", "id")
        sessions = listed(store, "ars_session_list", "session_id")
        leases = listed(store, "ars_lease_list", "lease_id")
        log = whole_log(store)
        assert store.verify().ok

    # Each item was written exactly twice: once by the planner, and once as done.
    upserts = Counter(e["data"]["id"] for e in log.values() if e["type"] == "board-item-upserted")
    assert upserts == dict.fromkeys(items, 2)
    assert {item["status"] for item in items.values()} == {"done"}
    assert items.keys() == {item["id"] for item in fleet.replies("board_upsert")}
    for item in fleet.completions():
        assert items[item["id"]] == item

    for _, sent, reply in fleet.acknowledged["ars_log_append"]:
        entry = log[reply["seq"]]
        assert (entry["type"], entry["data"]) == ("worked", sent["data"])
    for claim in fleet.leases():
        assert leases[claim["lease_id"]]["item_id"] == claim["item_id"]
    for lease in fleet.replies("ars_lease_release"):
        assert leases[lease["lease_id"]] == lease
    assert sessions.keys() == {
        reply["session_id"] for reply in fleet.replies("ars_session_checkin")
    }
    assert Counter(each["status"] for each in sessions.values()) == {"closed": 12, "open": 8}
