"""Whether a large backlog makes anything dearer, and what opening one takes."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest

from benchmarks.measuring import fill, json_body, p99, print_table, require, timed
from benchmarks.processes import reservoir_server
from reservoir import Limits, Reservoir
from reservoir.metrics import ReservoirCollector

BODY = json_body(256)
ROOMY = Limits(max_pending_rows=20_000_000, max_pending_bytes=16 * 2**30)


def cost_of_calls(folder: Path, small: int, large: int, rounds: int) -> None:
    taken: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        buffers, registries = {}, {}
        for rows in (small, large):
            buffers[rows] = stack.enter_context(Reservoir.open(folder / f"{rows}.db", limits=ROOMY))
            fill(buffers[rows], [BODY], rows)
            registries[rows] = CollectorRegistry()
            registries[rows].register(ReservoirCollector(buffers[rows]))
        for _ in range(rounds):
            for rows, buffer in buffers.items():
                taken["Append"][rows].append(timed(buffer.append, BODY))
                started, events = time.perf_counter(), buffer.claim()
                taken["Claim"][rows].append(time.perf_counter() - started)
                taken["Ack"][rows].append(timed(buffer.ack, events))
                taken["Snapshot"][rows].append(timed(buffer.snapshot))
                taken["Scrape"][rows].append(timed(generate_latest, registries[rows]))
        for rows, buffer in buffers.items():
            snapshot = buffer.snapshot()
            found = snapshot.pending_rows, snapshot.delivered_rows
            require(found == (rows, rounds), "each round stored one event and settled one")

    def cells(name: str) -> list[str]:
        each = [taken[name][rows] for rows in (small, large)]
        figures = [f"{1e6 * statistics.median(s):,.0f} / {1e6 * p99(s):,.0f}" for s in each]
        return [name, *figures, f"{statistics.median(each[1]) / statistics.median(each[0]):.2f}×"]

    head = ["One call, µs (median / p99)", f"{small:,} pending", f"{large:,} pending", "Ratio"]
    print_table("Cost by backlog (target: within 1.5×)", head, map(cells, taken))


def opening(folder: Path, backlogs: list[int]) -> None:
    path, rows = folder / "opened.db", []
    for backlog in (0, *backlogs):
        with Reservoir.open(path, limits=ROOMY) as buffer:
            fill(buffer, [BODY], backlog - buffer.snapshot().pending_rows)
        started = time.perf_counter()
        with reservoir_server(path) as server:
            seconds = time.perf_counter() - started
            require(server.get("/v1/capacity")["pending_rows"] == backlog, "the backlog is there")
            megabytes = server.peak_memory_bytes() / 1e6
        rows.append([f"{backlog:,}", f"{seconds:.1f}", f"{megabytes:.0f}"])
    head = ["Pending events", "Seconds until it answers", "Peak memory, MB"]
    print_table("Starting the server (target: under 120 MB)", head, rows)
