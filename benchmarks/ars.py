"""The ARS adapter against its targets: `python -m benchmarks.ars [--quick]`.

Cases that are compared take turns within one run, so that drift in the disk falls on all alike.
No figure is printed before what was stored has been read back. The exit status is 1 if a full run
misses a target.
"""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from ars_adapter import ArsStore, ResidentWindow
from ars_adapter.model.tables import BOARD_ITEMS
from ars_adapter.objects.directory import DirectoryStore
from ars_adapter.recovery.verifying import digests
from benchmarks.measuring import require, timed, verdict

BY = {"actor": "benchmark"}
MB = 1_000_000
BUCKET_DELAY_SECONDS = 0.2

# A child's peak starts from its parent's, so a small process in between does the measuring.
PEAK_OF_COMMAND = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - started, peak * (1 if sys.platform == "darwin" else 1024))
"""


class Scale(NamedTuple):
    turns: int
    turn_seconds: float
    alarm_seconds: float  # far shorter than a server's, so that many writes meet a pass
    resident_rows: int
    timed_writes: int
    log_entries: int


FULL = Scale(8, 2.0, 0.5, 100_000, 3000, 1_000_000)
QUICK = Scale(1, 0.5, 0.1, 2_000, 100, 20_000)


class SlowBucket(DirectoryStore):
    def read(self, key: str) -> Iterator[bytes]:
        time.sleep(BUCKET_DELAY_SECONDS)
        return super().read(key)

    def keys(self, prefix: str, after: str = "") -> Iterator[str]:
        time.sleep(BUCKET_DELAY_SECONDS)
        return super().keys(prefix, after)

    def create(self, key: str, data: bytes | IO[bytes]) -> bool:
        time.sleep(BUCKET_DELAY_SECONDS)
        return super().create(key, data)

    def delete(self, key: str) -> None:
        time.sleep(BUCKET_DELAY_SECONDS)
        super().delete(key)


def mirror_on_and_off(folder: Path, scale: Scale) -> bool:
    cases = {"off": "off", "on, a directory": "fast", "on, 200 ms a call": "slow"}
    seconds: dict[str, list[float]] = {account: [] for account in cases.values()}
    mirrored = dict.fromkeys(seconds, 0)
    for account in seconds:
        with open_store(folder, account) as store:
            append(store, 1)
            store.alarm()  # the first snapshot, which is not the steady state
    with ExitStack() as stack:
        stores = {name: stack.enter_context(open_store(folder, name)) for name in ("off", "fast")}
        stores["slow"] = stack.enter_context(
            open_store(folder, "slow", objects=SlowBucket(folder / "objects"))
        )
        stores["slow"].alarm()  # A store's first pass checks the history, and mirrors late.
        for _, (account, store) in itertools.product(range(scale.turns), stores.items()):
            taken = seconds[account]
            with ExitStack() as turn:
                if account != "off":
                    passes = turn.enter_context(alarms(store, scale.alarm_seconds))
                end = time.perf_counter() + scale.turn_seconds
                while time.perf_counter() < end:
                    taken.append(timed(append, store, len(taken) + 2))
            if account != "off":
                mirrored[account] += sum(passes)
    for account, taken in seconds.items():
        with open_store(folder, account) as store:
            check_log(store, len(taken) + 1)
            require(store.verify().ok, "the objects match the store")
        require(account == "off" or mirrored[account] > 0, "the mirror ran beside the writes")

    base = statistics.median(seconds["off"])
    print(f"\nOne writer of synced log entries, with an alarm every {scale.alarm_seconds} s")
    show("Mirror", "Writes", "Mirrored", "p50 µs", "p99 µs", "p50 / off")
    for title, account in cases.items():
        taken = seconds[account]
        ratio = statistics.median(taken) / base
        show(title, len(taken), mirrored[account], *percentiles_us(taken), ratio)
    worst = max(map(statistics.median, seconds.values())) / base
    return verdict("p50 within 10% of the mirror off", worst <= 1.1)


def small_and_large(folder: Path, scale: Scale) -> bool:
    sizes = (scale.resident_rows // 100, scale.resident_rows)
    tools = ("ars_log_append", "board_upsert", "ars_session_heartbeat")
    seconds: dict[tuple[str, int], list[float]] = {
        case: [] for case in itertools.product(tools, sizes)
    }
    window = ResidentWindow(max_rows=10 * scale.resident_rows)
    with ExitStack() as stack:
        stores, sessions = {}, {}
        for rows in sizes:
            store = stack.enter_context(open_store(folder, f"rows-{rows}", retention=window))
            fill_log(store, 1, rows)
            fill_board(store, rows)
            store.alarm()
            session = store.sessions.checkin(role="r", class_="seat", item_id="i", provenance=BY)
            stores[rows], sessions[rows] = store, session["session_id"]
        for number, (tool, rows) in itertools.product(range(scale.timed_writes), seconds):
            arguments: dict[str, dict[str, object]] = {
                "ars_log_append": {"type": "step", "data": entry(number)},
                # A stride, so that the writes land all over the board.
                "board_upsert": {"id": f"item-{number * 7919 % rows}", "title": f"Turn {number}"},
                "ars_session_heartbeat": {"session_id": sessions[rows]},
            }
            given = arguments[tool] | {"provenance": BY}
            seconds[tool, rows].append(timed(stores[rows].call, tool, given))
        for rows, store in stores.items():
            report = store.verify()
            expected = rows + 1 + len(tools) * scale.timed_writes
            require(report.ok and report.rows["log_entries"] == expected, "every write is there")
            require(report.rows["board_items"] == rows, "the board kept its size")

    print("\nWrite p50 in µs, by the rows that the log and the board each start with")
    show("Tool", *sizes, "Ratio")
    ratios = []
    for tool in tools:
        small, large = (percentiles_us(seconds[tool, rows])[0] for rows in sizes)
        ratios.append(large / small)
        show(tool, small, large, large / small)
    return verdict("within 1.5 times", max(ratios) <= 1.5)


def long_history(folder: Path, scale: Scale) -> bool:
    step, sizes = scale.log_entries // 100, []
    window = ResidentWindow(max_rows=scale.resident_rows)
    print(f"\nA log that keeps {window.max_rows:,} rows, with an alarm every {step:,} entries")
    show("Entries", "Resident", "Peak file MB", "Objects MB")
    with open_store(folder, "history", retention=window) as store:
        for written in range(step, scale.log_entries + 1, step):
            fill_log(store, written - step + 1, written)
            before = file_bytes(store)
            store.alarm()
            sizes.append(max(before, file_bytes(store)))
            if len(sizes) % 10 == 0:
                resident = store.status().resident_rows["log_entries"]
                objects = sum(path.stat().st_size for path in folder.glob("objects/**/*.jsonl"))
                show(f"{written:,}", resident, max(sizes[-10:]) / MB, objects / MB)
        check_log(store, scale.log_entries)
        level = verdict(
            "the last half within 10% of the first", max(sizes) <= 1.1 * max(sizes[:50])
        )

        # A restore fences the store that it replaces, so this one gets a copy of the objects.
        shutil.copytree(folder / "objects", folder / "unsnapshotted", copy_function=link)
        store.alarm(full=True)
        print(f"\n`ars restore` of those {scale.log_entries:,} entries, in a process of its own")
        show("Last snapshot", "Seconds", "Peak MB")
        peaks = []
        for title, objects_folder in (("at the start", "unsnapshotted"), ("at the end", "objects")):
            seconds, peak_bytes = restore_and_compare(store, folder / objects_folder, scale)
            peaks.append(peak_bytes)
            show(title, seconds, peak_bytes / MB)
    return verdict("under 200 MB", max(peaks) < 200 * MB) and level


def restore_and_compare(live: ArsStore, objects: Path, scale: Scale) -> tuple[float, float]:
    data = objects.with_name(f"from-{objects.name}")
    command = [sys.executable, "-m", "ars_adapter", "restore", "--account", "history"]
    command += ["--data", str(data), "--objects", str(objects)]
    done = subprocess.run([sys.executable, "-c", PEAK_OF_COMMAND, *command], capture_output=True)
    require(done.returncode == 0, f"the restore succeeds: {done.stderr.decode()}")
    with open_store(data, "history", objects=objects) as restored:
        with live._account.reservoir.read() as one, restored._account.reservoir.read() as other:
            require(digests(one) == digests(other), "every table has the live count and hash")
        check_log(restored, scale.log_entries)
    seconds, peak_bytes = map(float, done.stdout.split())
    return seconds, peak_bytes


def open_store(
    folder: Path,
    account: str,
    *,
    objects: Path | DirectoryStore | None = None,
    retention: ResidentWindow | None = None,
) -> ArsStore:
    path, objects = folder / f"{account}.db", objects or folder / "objects"
    return ArsStore.open(path, account=account, objects=objects, retention=retention)


def entry(seq: int) -> dict[str, object]:
    return {"step": seq, "session_id": f"session-{seq % 97}", "note": "ran the tests; " * 8}


def append(store: ArsStore, seq: int) -> None:
    store.log.append(type="step", data=entry(seq), provenance=BY)


def fill_log(store: ArsStore, first: int, last: int) -> None:
    """What `append` writes, but a thousand to a commit: a million syncs would take too long."""
    for start in range(first, last + 1, 1000):
        with store._account.write(BY) as write:
            for seq in range(start, min(start + 1000, last + 1)):
                write.log("step", entry(seq))


def fill_board(store: ArsStore, items: int) -> None:
    for start in range(0, items, 1000):
        with store._account.write(BY) as write:
            stamps = {"created_at_ms": write.now_ms, "updated_at_ms": write.now_ms}
            for number in range(start, min(start + 1000, items)):
                write.put(BOARD_ITEMS, {"id": f"item-{number}", "title": "To do", **stamps})


def check_log(store: ArsStore, entries: int) -> None:
    seq = 0
    while page := store.log.read(after_seq=seq, limit=1000)["entries"]:
        expected = [(each, entry(each)) for each in range(seq + 1, seq + len(page) + 1)]
        require([(got["seq"], got["data"]) for got in page] == expected, "the log is as written")
        seq += len(page)
    require(seq == entries, f"the log has {entries} entries, not {seq}")


@contextmanager
def alarms(store: ArsStore, interval_seconds: float) -> Iterator[list[int]]:
    """Passes in a thread, timed as a server times them. Gives the changes that each mirrored."""
    stop, passes = threading.Event(), []

    def keep_alarming() -> None:
        while not stop.is_set():
            next_at = time.monotonic() + interval_seconds
            passes.append(store.alarm().mirrored_events)
            stop.wait(next_at - time.monotonic())

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(keep_alarming)
        try:
            yield passes
        finally:
            stop.set()
            running.result()


def file_bytes(store: ArsStore) -> int:
    outbox = store.status().outbox
    return outbox.database_bytes + outbox.wal_bytes


def link(source: str, target: str) -> None:
    Path(target).hardlink_to(source)


def percentiles_us(seconds: list[float]) -> tuple[int, int]:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return round(1e6 * cuts[49]), round(1e6 * cuts[98])


def show(title: str, *cells: object) -> None:
    texts = (format(cell, {float: ".2f", int: ","}.get(type(cell), "")) for cell in cells)
    print(f"  {title:<22}" + "".join(f"{text:>14}" for text in texts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, too noisy to judge by")
    parser.add_argument("--folder", help="where the files go; it should be on a real disk")
    flags = parser.parse_args()
    met = []
    for benchmark in (mirror_on_and_off, small_and_large, long_history):
        with tempfile.TemporaryDirectory(prefix="ars-benchmark-", dir=flags.folder) as folder:
            met.append(benchmark(Path(folder), QUICK if flags.quick else FULL))
    sys.exit(0 if flags.quick or all(met) else 1)


if __name__ == "__main__":
    main()
