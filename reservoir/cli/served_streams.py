"""What a server does for its streams: make them, give each its forwarder, and warn of neglect."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

from reservoir import AsyncReservoir, InvalidRequest, StorageFailed, StreamSnapshot
from reservoir.api.asynchronous import engine_of
from reservoir.cli.kit.terminal import counted
from reservoir.cli.server_plan import Plan
from reservoir.engine import streams
from reservoir.forward.fleet import Fleet
from reservoir.http import Door
from reservoir.http.acceptor import max_connections

log = logging.getLogger("reservoir.serve")

RETRY_SECONDS = 1.0
WARN_EVERY_SECONDS = 600.0


class ServedStreams:
    def __init__(self, buffer: AsyncReservoir, plan: Plan) -> None:
        self.plan = plan
        self.fleet = Fleet(buffer)
        self._buffer = buffer
        self._engine = engine_of(buffer)
        self._announced: Mapping[str, Door] = {}
        self._storing = asyncio.Lock()  # so that an old plan is never stored over a new one
        self._served = asyncio.Event()

    async def store(self, plan: Plan) -> None:
        """Stores its limits and streams, and makes it the plan. If it raises, neither is done."""
        async with self._storing:
            self._engine.streams_awaiting_room = await asyncio.to_thread(self._declare, plan)
            self.plan = plan

    def serve(self, url: str) -> None:
        """Has the forwarders follow the plan, and logs what has become of the doors."""
        terms, destinations = self._engine.store.terms, {}
        for name, destination in self.plan.destinations.items():
            # A copy's events passed its original's door, and are signed with that one's secrets.
            original = (terms[name].own if name in terms else self.plan.changes[name]).copy_of
            destinations[name] = destination.signing_as(self.plan.doors.get(original or name))
        self.fleet.direct(destinations)
        sends = sum(each.forwarding.concurrency for each in destinations.values())
        if sends > max_connections():
            log.warning(
                "the forwarders may need %d connections, and there are file descriptors for %d. "
                "Raise the limit on open files (ulimit -n), or lower forward_concurrency",
                *(sends, max_connections()),
            )
        self._announce_doors(url)
        self._served.set()

    async def tend(self) -> NoReturn:
        """Begins afresh with each plan."""
        while True:
            self._served.clear()
            with suppress(StorageFailed):  # the posture has logged it
                for warning in self._neglect((await self._buffer.snapshot()).streams):
                    log.warning("%s", warning)
            with suppress(TimeoutError):
                async with asyncio.timeout(WARN_EVERY_SECONDS):
                    while self._engine.streams_awaiting_room and not self._served.is_set():
                        await asyncio.sleep(RETRY_SECONDS)
                        await self._make_the_rest()
                    await self._served.wait()

    def _declare(self, plan: Plan) -> set[str]:
        """On a full disk it leaves out the new streams, so that the rest can drain. Gives those."""
        engine, changes, file = self._engine, plan.changes, plan.stored
        terms = engine.look(lambda view: view.books.terms)
        for name in plan.doors.keys() & terms.keys():
            if original := terms[name].own.changed(changes[name]).copy_of:
                raise InvalidRequest(f"{name} is a copy of {original}, so it can have no door")
        try:
            streams.declare(engine, changes, file=file)
        except StorageFailed as error:
            new = changes.keys() - terms.keys()
            if error.reason != "storage_full" or not new:
                raise
            rest = {n: c for n, c in changes.items() if n not in new and c.copy_of not in new}
            streams.declare(engine, rest, file=file)
            log.warning("no room yet to make %s: %s", ", ".join(sorted(new)), error.detail)
            return new
        return set()

    async def _make_the_rest(self) -> None:
        async with self._storing:
            waiting = self._engine.streams_awaiting_room
            # Only what was left out: an operator may have changed the others in the meantime.
            rest = {n: c for n, c in self.plan.changes.items() if waiting & {n, c.copy_of}}
            if rest:
                with suppress(StorageFailed):
                    await asyncio.to_thread(streams.declare, self._engine, rest)
                    self._engine.streams_awaiting_room = set()
                    log.info("made %s, now that there is room", ", ".join(sorted(waiting)))

    def _announce_doors(self, url: str) -> None:
        before, self._announced = self._announced, self.plan.doors
        for name in sorted(before.keys() - self.plan.doors.keys()):
            log.info("the door of %s is gone, and its stream keeps its events", name)
        for name, door in self.plan.doors.items():
            if door != before.get(name):
                message = "the door of %s takes the sender %s at %s/in/%s"
                log.info(message, name, door.sender, url, name)
            if name not in self.plan.destinations:
                log.warning("[streams.%s] has no forward_to: its events wait to be claimed", name)

    def _neglect(self, found: Mapping[str, StreamSnapshot]) -> Iterator[str]:
        for name, stream in found.items():
            is_named = name in self.plan.changes
            held = counted(stream.pending_rows + stream.dead_letter_rows, "undelivered event")
            is_stuck = (stream.oldest_pending_seconds or 0) > WARN_EVERY_SECONDS
            is_forwarded = name in self.plan.destinations
            if stream.copy_of and not is_forwarded and (is_stuck or not is_named):
                yield (
                    f"the stream {name} has {held} and no forwarder. It is a copy of "
                    f"{stream.copy_of}, which it will shut once it is full: drain it, drop it, or "
                    'detach it with copy_of = "off"'
                )
            elif not is_named and (stream.pending_rows or stream.dead_letter_rows):
                yield (
                    f"the stream {name} has {held}, and the settings do not name it: add "
                    f"[streams.{name}] to the --config file, or run "
                    f"`reservoir streams drop {name} --discard`"
                )
