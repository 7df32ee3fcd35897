"""The tables and the chart, from one run or from several that `--save` kept."""

import json
import statistics
from pathlib import Path

from benchmarks import chart
from benchmarks.measuring import Result, Turns, median_rate, print_table
from benchmarks.targets import TARGETS, Target

SMALL = "256 B"

Run = dict[str, Turns]
"""By the title of each column, which says what the bodies were."""


def load(path: str) -> Run:
    return {
        title: {name: [Result(*result) for result in results] for name, results in turns.items()}
        for title, turns in json.loads(Path(path).read_text()).items()
    }


def show(runs: list[Run], chart_path: Path | None) -> None:
    pooled: Run = {}
    for run in runs:
        for title, turns in run.items():
            for name, results in turns.items():
                pooled.setdefault(title, {}).setdefault(name, []).extend(results)

    head = ["Work", "Against", *(cell for title in pooled for cell in (title, "Target"))]
    rows = []
    for target in TARGETS:
        if any(cells := [cell for title in pooled for cell in _ratio(target, title, runs)]):
            rows.append([target.ours, target.against, *cells])
    print_table("Ratios", head, rows)

    head = ["Work", *(cell for each in pooled for cell in (f"{each}, median", "Range", "p99, ms"))]
    names = {name: None for turns in pooled.values() for name in turns}
    rows = [
        [name, *(cell for turns in pooled.values() for cell in _rate(turns.get(name, [])))]
        for name in names
    ]
    print_table("Events per second", head, rows)
    if chart_path:
        chart_path.write_text(chart.svg(pooled[SMALL], SMALL))


def _ratio(target: Target, title: str, runs: list[Run]) -> list[str]:
    """A ratio is taken within each run, since the machine may change between them."""
    ratios = [ratio for run in runs if (ratio := target.reached(run.get(title, {})))]
    if not ratios:
        return ["", ""]
    median, wanted = statistics.median(ratios), target.small if title == SMALL else target.large
    spread = f" ({min(ratios):.3g} to {max(ratios):.3g})" if len(ratios) > 1 else ""
    verdict = f"{wanted:.3g}×{' **missed**' if median < wanted else ''}" if wanted else ""
    return [f"{median:.3g}×{spread}", verdict]


def _rate(results: list[Result]) -> list[str]:
    if not results:
        return ["", "", ""]
    rates = [result.per_second for result in results]
    p99s = [result.p99_seconds for result in results if result.p99_seconds]
    p99 = f"{1000 * statistics.median(p99s):,.2f}" if p99s else ""
    return [f"{median_rate(results):,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}", p99]
