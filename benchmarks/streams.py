"""What streams cost each other, and what a backlog of real bodies takes on disk."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory

import psutil

from benchmarks.at_scale import BODY, ROOMY
from benchmarks.measuring import Contender, Result, Trial, print_table, require, timed
from benchmarks.processes import idle_server, reservoir_server
from reservoir import Reservoir

IDLE = [f"idle-{number}" for number in range(255)]
_made = TemporaryDirectory(prefix="benchmark-")


def beside_idle(contender: Contender, trial: Trial) -> Result:
    """Run it on a file that has 255 more streams."""
    template = Path(_made.name, "idle.db")
    if not template.exists():
        with Reservoir.open(template) as buffer:
            for name in IDLE:
                buffer.stream(name)
    copyfile(template, trial.path)
    return contender(trial)


def idle_settings(folder: Path, url: str) -> Path:
    """A settings file that gives each idle stream a forwarder."""
    path = folder / "idle.toml"
    path.write_text("".join(f'[streams.{name}]\nforward_to = "{url}/{name}"\n' for name in IDLE))
    return path


def at_rest(folder: Path, seconds: float) -> None:
    rows = []
    with idle_server() as downstream:
        for streams, flags in (
            (1, ["--forward-to", downstream.url]),
            (1 + len(IDLE), ["--config", idle_settings(folder, downstream.url)]),
        ):
            with reservoir_server(folder / f"resting-{streams}.db", *flags) as server:
                require(len(server.get("/v1/capacity")["streams"]) == streams, "it has them all")
                server.wait_until_at_rest()
                share = psutil.Process(server.pid).cpu_percent(interval=seconds)
                megabytes = server.peak_memory_bytes() / 1e6
            rows.append([str(streams), f"{share:.1f}", f"{megabytes:.0f}"])
    head = ["Streams", "% of a core", "Peak memory, MB"]
    print_table("The server at rest, with forwarders (target: under 2%)", head, rows)


def claim_beside(folder: Path, others: int, rounds: int, limit: int = 10) -> None:
    """Claims on a stream that is alone, and on one whose events lie scattered among another's."""
    taken: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        streams = {}
        for count in (0, others):
            buffer = stack.enter_context(Reservoir.open(folder / f"by-{count}.db", limits=ROOMY))
            streams[count], flood = buffer.stream("quiet"), buffer.stream("flood")
            for _ in range(rounds):
                with buffer.transaction() as tx:
                    for _ in range(limit):
                        tx.append(BODY, stream="quiet")
                        tx.append_many([BODY] * (count // rounds // limit), stream="flood")
            require(flood.snapshot().pending_rows == count, "the other stream has its backlog")
        for _ in range(rounds):
            for count, stream in streams.items():
                started, events = time.perf_counter(), stream.claim(limit)
                taken[f"Claim {limit}"][count].append(time.perf_counter() - started)
                require(len(events) == limit, "each claim is full")
                taken[f"Ack {limit}"][count].append(timed(stream.ack, events))

    rows = []
    for name, by_count in taken.items():
        alone, beside = (statistics.median(by_count[count]) for count in (0, others))
        rows.append([name, f"{1e6 * alone:,.0f}", f"{1e6 * beside:,.0f}", f"{beside / alone:.2f}×"])
    head = ["One call, µs (median)", "Alone", f"Among {others:,} of another stream", "Ratio"]
    print_table("Beside another stream's backlog (target: the same)", head, rows)


def on_disk(folder: Path, samples: list[bytes], events: int = 10_000) -> None:
    backlog, rows = list(islice(cycle(samples), events)), []
    for compression in ("off", "zstd"):
        path = folder / f"{compression}.db"
        with Reservoir.open(path, compression=compression) as buffer:
            for start in range(0, events, 100):
                buffer.append_many(backlog[start : start + 100], content_type="application/json")
            stored = [event.body for event in buffer.events(limit=events)]
            require(stored == backlog, "each body comes back as it was sent")
        size = path.stat().st_size
        rows.append([compression, f"{size / events:,.0f}", f"{size / sum(map(len, backlog)):.2f}×"])
    head = ["Compression", "Bytes of file for each event", "Against the bodies"]
    print_table(f"A backlog of {len(samples)} real bodies (target: under a third)", head, rows)
