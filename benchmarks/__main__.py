"""This library beside its peers and its limits, in one run. Prints Markdown tables."""

import argparse
import json
import re
from functools import partial
from pathlib import Path

from benchmarks import against, at_scale, keys, operating, report, streams
from benchmarks.measuring import in_turns, json_body, median_rate, print_table, real_bodies, scratch
from benchmarks.report import SMALL
from benchmarks.targets import CONTENDERS

PARTS = ("contenders", "keys", "scale", "idle", "find", "disk")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("--turns", type=int, default=3)
    option("--seconds", type=float, default=1.5, help="of each turn; wrk rounds it")
    option("--only", nargs="+", default=PARTS, help=f"{', '.join(PARTS)}, or patterns for rows")
    option("--folder", help="where the files go; it should be on a real disk")
    option("--bodies", type=real_bodies, help="a folder of real webhooks, as .json files")
    option("--save", type=Path, help="keep each turn's result in this JSON file")
    option("--report", type=report.load, nargs="+", help="run nothing, and pool these saved runs")
    option("--chart", type=Path, help="write the chart to this SVG file")
    option("--against", type=Path, help="compare only with this other checkout")
    flags = parser.parse_args()

    patterns = [word for word in flags.only if word not in PARTS]
    rows = [
        row
        for row in CONTENDERS
        if "contenders" in flags.only or any(re.search(pattern, row) for pattern in patterns)
    ]
    if patterns and not rows:
        parser.error(f"--only matches no part, and none of these rows: {'; '.join(CONTENDERS)}")
    if flags.only == ["disk"] and not flags.bodies:
        parser.error("the part 'disk' needs --bodies")
    columns = {SMALL: [json_body(256)]}
    columns |= {"Webhooks": flags.bodies} if flags.bodies else {"9 KB filler": [json_body(9_000)]}

    if flags.report:
        report.show(flags.report, flags.chart)
    elif flags.against:
        compare([row for row in rows if row in against.ROWS], columns, flags)
    else:
        race(rows, columns, flags)
        measure_the_rest(flags)


def race(rows: list[str], columns: dict[str, list[bytes]], flags: argparse.Namespace) -> None:
    run: report.Run = {}
    if chosen := {row: CONTENDERS[row] for row in rows}:
        for title, bodies in columns.items():
            run[title] = in_turns(chosen, flags.turns, bodies, flags.seconds, flags.folder)
    if "keys" in flags.only:
        with scratch(flags.folder) as folder:
            keyed = keys.contenders(Path(folder))
            turns = in_turns(keyed, flags.turns, columns[SMALL], flags.seconds, flags.folder)
        run[SMALL] = run.get(SMALL, {}) | turns
    if run:
        if flags.save:
            flags.save.write_text(json.dumps(run))
        report.show([run], flags.chart)


def measure_the_rest(flags: argparse.Namespace) -> None:
    with scratch(flags.folder) as name:
        folder = Path(name)
        if "scale" in flags.only:
            at_scale.cost_of_calls(folder, 20_000, 1_000_000, rounds=2_000)
            at_scale.opening(folder, [1_000_000, 10_000_000])
        if "idle" in flags.only:
            streams.at_rest(folder, seconds=10 * flags.seconds)
            streams.claim_beside(folder, 1_000_000, rounds=2_000)
        if "find" in flags.only:
            operating.among(folder, 1_000_000, rounds=200)
        if "disk" in flags.only and flags.bodies:
            streams.on_disk(folder, flags.bodies)


def compare(rows: list[str], columns: dict[str, list[bytes]], flags: argparse.Namespace) -> None:
    def ratio(row: str, bodies: list[bytes]) -> str:
        checkouts = {"this": against.HERE, "that": flags.against}
        both = {name: partial(against.in_checkout, at, row) for name, at in checkouts.items()}
        turns = in_turns(both, flags.turns, bodies, flags.seconds, flags.folder)
        return f"{median_rate(turns['this']) / median_rate(turns['that']):.2f}×"

    cells = [[row, *(ratio(row, bodies) for bodies in columns.values())] for row in rows]
    print_table("Against the other checkout", ["Work", *columns], cells)


if __name__ == "__main__":
    main()
