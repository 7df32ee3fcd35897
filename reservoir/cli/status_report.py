"""A snapshot as `reservoir status` shows it to a person."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import get_args

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from reservoir import Snapshot, StreamSnapshot
from reservoir.cli import streams
from reservoir.cli.kit.terminal import counted, duration_text, percent_text, printable, size_text
from reservoir.model.events import time_text
from reservoir.model.limits import Flow

LABEL_CELLS = 19
BAR_CELLS = 20

AnySnapshot = Snapshot | StreamSnapshot


def show(snapshots: Iterable[AnySnapshot], *, in_place: bool) -> None:
    """With `in_place`, each replaces the last, if this is a terminal."""
    console = Console()
    if in_place and console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            for snapshot in snapshots:
                live.update(_report(snapshot, console), refresh=True)
    else:
        for snapshot in snapshots:
            console.print(_report(snapshot, console), soft_wrap=True)


def _report(snapshot: AnySnapshot, console: Console) -> Group:
    # rich reads markup in a str but not in a Text, and some of these words come from the file.
    each = list(snapshot.streams.values()) if isinstance(snapshot, Snapshot) else [snapshot]
    lines = list(_posture(each))
    lines += (Text(warning, "yellow") for warning in _warnings(snapshot))
    for label, share, figures in _gauges(snapshot):
        lines.append(Text.assemble(label.ljust(LABEL_CELLS), _bar(share, console), "  ", figures))
    for label, figures in _facts(snapshot):
        lines.append(Text(label.ljust(LABEL_CELLS) + printable(figures)))
    if len(each) > 1:
        lines += map(Text, ("", *streams.table(each)))
    return Group(*lines)


def _posture(each: list[StreamSnapshot]) -> Iterator[Text]:
    refusing: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for stream in each:
        if stream.limiting:
            refusing[stream.limiting, stream.action or ""].append(stream.name)
    if not refusing:
        yield Text("Admitting", "bold green")
    for (reason, action), names in refusing.items():
        where = "" if len(names) == len(each) else printable(f" in {', '.join(names)}")
        yield from (Text(f"Refusing{where}: {reason}", "bold red"), Text(action))
    for flow in get_args(Flow):
        if paused := {s.name: at for s in each if (at := getattr(s, f"{flow}_paused_at"))}:
            where = "" if len(paused) == len(each) else printable(f" in {', '.join(paused)}")
            since = time_text(min(paused.values()))
            yield Text(f"{flow.title()} is paused{where}, since {since}", "bold yellow")


def _gauges(snapshot: AnySnapshot) -> Iterator[tuple[str, float | None, str]]:
    limits = snapshot.limits
    max_rows, max_bytes = limits.max_pending_rows, limits.max_pending_bytes
    if isinstance(snapshot, StreamSnapshot):
        max_rows, max_bytes = snapshot.quota_rows, snapshot.quota_bytes
    rows = "{:,}".format
    for label, used, limit, show in (
        ("Pending rows", snapshot.pending_rows, max_rows, rows),
        ("Pending bytes", snapshot.pending_bytes, max_bytes, size_text),
        ("Dead letters", snapshot.dead_letter_rows, limits.max_dead_letter_rows, rows),
        ("Dead letter bytes", snapshot.dead_letter_bytes, limits.max_dead_letter_bytes, size_text),
    ):
        if limit is None:
            yield label, None, f"{show(used)}, no limit"
        else:
            yield label, used / limit if limit else 1.0, f"{show(used)} of {show(limit)}"

    if isinstance(snapshot, StreamSnapshot):
        return
    if snapshot.disk_available_bytes is None:
        yield "Disk", None, "free space unknown"
    else:
        reserve = "off" if limits.reserve_bytes is None else size_text(limits.reserve_bytes)
        free = size_text(snapshot.disk_available_bytes)
        yield "Disk", snapshot.disk_utilization, f"{free} free, reserve {reserve}"


def _facts(snapshot: AnySnapshot) -> Iterator[tuple[str, str]]:
    age = snapshot.oldest_pending_seconds
    yield "Oldest pending", "none" if age is None else f"{duration_text(age)} ago"
    yield "Replaying", _events(snapshot.replaying_rows, snapshot.replaying_bytes)
    yield "Delivered, kept", _events(snapshot.delivered_rows, snapshot.delivered_bytes)
    yield "Keys", f"{snapshot.key_rows:,}"
    if isinstance(snapshot, StreamSnapshot):
        yield "Floor", _events(snapshot.floor_rows, snapshot.floor_bytes)
        if snapshot.copy_of:
            yield "Copy of", snapshot.copy_of
        return
    yield "Files", f"{size_text(snapshot.database_bytes)}, WAL {size_text(snapshot.wal_bytes)}"
    if snapshot.owner is not None:
        yield "Outbox of", snapshot.owner


def _warnings(snapshot: AnySnapshot) -> Iterator[str]:
    if (seconds := snapshot.keys_shortened_to_seconds) is not None:
        yield f"max_keys is reached: keys are forgotten after {duration_text(seconds)}."
    if isinstance(snapshot, StreamSnapshot):
        if snapshot.limiting_stream not in (None, snapshot.name):
            yield printable(f"It is {snapshot.limiting_stream} that has no room.")
        return
    if snapshot.disk_to_free_bytes:
        yield f"Free {size_text(snapshot.disk_to_free_bytes)} of disk to reopen."
    if not snapshot.headroom_intact:
        yield "The headroom for draining a full disk is not in place."
    if snapshot.ledger_repairs:
        yield f"The ledger has needed {counted(snapshot.ledger_repairs, 'repair')}."
    if snapshot.lost_events:
        yield f"{counted(snapshot.lost_events, 'event')} went missing: run `reservoir check`."


def _events(rows: int, size_bytes: int) -> str:
    return f"{counted(rows, 'event')}, {size_text(size_bytes)}"


def _bar(share: float | None, console: Console) -> Text:
    # Without colour, as in a pipe, rich's own bar leaves out the empty part and so shows no scale.
    full, empty = "#." if console.options.ascii_only else "█░"
    if share is None:
        return Text.assemble((empty * BAR_CELLS, "dim"), "    -")
    filled = min(BAR_CELLS, int(share * BAR_CELLS))
    colour = "red" if share >= 0.95 else "yellow" if share >= 0.8 else "green"
    return Text.assemble(
        (full * filled, colour), (empty * (BAR_CELLS - filled), "dim"), f" {percent_text(share):>4}"
    )
