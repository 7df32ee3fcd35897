"""This library beside its peers and its limits, in one run. Prints Markdown tables."""

import argparse
import re
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import against, at_scale, chart, operating, streams
from benchmarks.measuring import Standing, in_turns, json_body, print_table
from benchmarks.targets import CONTENDERS, TARGETS, Target

SIZES = {"256 B": 256, "9 KB": 9_000}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each run")
    parser.add_argument(
        "--only", default="", help="a pattern for the rows to run, 'scale', 'idle' or 'find'"
    )
    parser.add_argument("--folder", help="where the files go; it should be on a real disk")
    parser.add_argument("--chart", type=Path, help="write the chart to this SVG file")
    parser.add_argument("--bodies", type=Path, help="a folder of real events, as .json files")
    parser.add_argument("--against", type=Path, help="compare only with this other checkout")
    flags = parser.parse_args()

    if flags.against:
        compare(flags)
        return
    if chosen := {name: run for name, run in CONTENDERS.items() if re.search(flags.only, name)}:
        by_size = {
            title: in_turns(chosen, flags.turns, json_body(size), flags.seconds, flags.folder)
            for title, size in SIZES.items()
        }
        report(by_size)
        if flags.chart:
            flags.chart.write_text(chart.svg(by_size["256 B"], SIZES["256 B"]))
    if re.search(flags.only, "scale"):
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=flags.folder) as folder:
            at_scale.cost_of_calls(Path(folder), 20_000, 1_000_000, rounds=2_000)
            at_scale.opening(Path(folder), [1_000_000, 10_000_000])
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=flags.folder) as folder:
        if re.search(flags.only, "idle"):
            streams.at_rest(Path(folder), seconds=10 * flags.seconds)
            streams.claim_beside(Path(folder), 1_000_000, rounds=2_000)
        if re.search(flags.only, "find"):
            operating.among(Path(folder), 1_000_000, rounds=200)
        if flags.bodies:
            streams.on_disk(Path(folder), flags.bodies)


def compare(flags: argparse.Namespace) -> None:
    def ratio(row: str, body: bytes) -> str:
        checkouts = {"this": against.HERE, "that": flags.against}
        both = {name: partial(against.in_checkout, at, row) for name, at in checkouts.items()}
        standings = in_turns(both, flags.turns, body, flags.seconds, flags.folder)
        return f"{standings['this'].median / standings['that'].median:.2f}×"

    chosen = [row for row in against.ROWS if re.search(flags.only, row)]
    bodies = {title: json_body(size) for title, size in SIZES.items()}
    if flags.bodies:  # the filler is random, so only a real body shows what compression costs
        samples = sorted((path.read_bytes() for path in flags.bodies.glob("*.json")), key=len)
        bodies["The median real body"] = samples[len(samples) // 2]
    rows = [[row, *(ratio(row, body) for body in bodies.values())] for row in chosen]
    print_table("Against the other checkout (target: 0.9×)", ["Work", *bodies], rows)


def report(by_size: dict[str, dict[str, Standing]]) -> None:
    sizes = list(by_size.values())

    def judged(target: Target) -> list[str]:
        ratios = [target.reached(standings) for standings in sizes]
        cells = [f"{r:.3g}×{'' if r >= target.ratio else ' **missed**'}" for r in ratios]
        return [target.ours, target.against, f"{target.ratio:g}×", *cells]

    rows = [judged(target) for target in TARGETS if target.can_be_judged(sizes[0])]
    print_table("Ratios", ["Work", "Against", "Target", *by_size], rows)
    head = ["Work", *(cell for size in by_size for cell in (f"{size}, median", "Range", "p99, ms"))]
    rows = [[name, *(cell for each in sizes for cell in each[name].cells())] for name in sizes[0]]
    print_table("Events per second", head, rows)


if __name__ == "__main__":
    main()
