"""What an operator's work takes in a large file, and what it costs a sender meanwhile."""

import statistics
import threading
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.at_scale import BODY, ROOMY
from benchmarks.measuring import p99, print_table, require, timed
from benchmarks.processes import reservoir_server
from reservoir import NewEvent, Reservoir

STEP = 5_000
MOVED = 100_000


def among(folder: Path, events: int, rounds: int) -> None:
    path = folder / "searched.db"
    with Reservoir.open(path, limits=ROOMY) as buffer:
        for first in range(1, events + 1, STEP):
            buffer.append_many(NewEvent(BODY, key=f"order-{n}") for n in range(first, first + STEP))
        while buffer.snapshot().delivered_rows < MOVED:
            buffer.ack(buffer.claim(STEP))
        _lookups(buffer, path, Random(0).sample(range(1, events + 1), rounds))
        with Reservoir.open(folder / "imported.db", limits=ROOMY) as other:
            _long_work(buffer, other, events)


def _lookups(buffer: Reservoir, path: Path, seqs: list[int]) -> None:
    ids = {event.seq: event.id for event in buffer.find(seqs=seqs)}

    def row(name: str, find: Callable[[int], list[int]]) -> list[str]:
        def once(seq: int) -> None:
            require(find(seq) == [seq], "a lookup finds its event and no other")

        taken = [1000 * timed(once, seq) for seq in seqs]
        return [name, f"{statistics.median(taken):.2f}", f"{max(taken):.2f}"]

    def found(**filters: Any) -> list[int]:
        return [event.seq for event in buffer.find(**filters)]

    rows = [
        row("By key", lambda seq: found(key=f"order-{seq}")),
        row("By id", lambda seq: found(id=ids[seq])),
        row("By seq", lambda seq: found(seqs=[seq])),
    ]
    with reservoir_server(path) as server:

        def over_http(seq: int) -> list[int]:
            return [event["seq"] for event in server.get(f"/v1/search?key=order-{seq}")["events"]]

        rows.append(row("By key, over HTTP", over_http))
    print_table("Finding one event (target: under 50 ms)", ["Lookup", "Median, ms", "Worst"], rows)


def _long_work(buffer: Reservoir, other: Reservoir, events: int) -> None:
    lines = list(islice(buffer.export_events(state="pending"), MOVED))
    end = events + 1

    def scan() -> int:
        found = [event.seq for event in buffer.find(contains=f"order-{events}", before=end)]
        require(found == [events], "the scan finds the last event")
        return events

    rows = [
        _beside_a_sender("Nothing", buffer, lambda: time.sleep(2) or 0, 0),
        _beside_a_sender("A search by text", buffer, scan, events),
        _beside_a_sender(
            "Export", buffer, lambda: len(list(buffer.export_events(before=end))), events
        ),
        _beside_a_sender("Replay", buffer, lambda: buffer.replay().count, MOVED),
        _beside_a_sender("Import", other, lambda: other.import_events(lines).count, MOVED),
    ]
    head = ["Work", "Events a second", "An append meanwhile, median ms", "p99", "Worst"]
    print_table("Long work, beside a sender in the same process", head, rows)


def _beside_a_sender(name: str, buffer: Reservoir, work: Callable[[], int], due: int) -> list[str]:
    appends: list[float] = []
    finished = threading.Event()

    def send() -> None:
        while not finished.wait(0.005):
            appends.append(1000 * timed(buffer.append, BODY))

    (sender := threading.Thread(target=send)).start()
    try:
        seconds = timed(lambda: require(work() == due, f"{name} covers {due} events"))
    finally:
        finished.set()
        sender.join()
    waits = statistics.median(appends), p99(appends), max(appends)
    return [name, f"{due / seconds:,.0f}" if due else "", *(f"{ms:.1f}" for ms in waits)]
