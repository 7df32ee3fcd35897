"""The commands that move an account, get it back, or prove that this would work."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import click
import msgspec

from ars_adapter.cli.common import list_rows, open_existing, say
from ars_adapter.cli.settings import (
    ACCOUNT_SECTIONS,
    AnyAccountSection,
    AnyDataSection,
    ArsCliSettings,
    ArsCommand,
    LocationSection,
    ObjectsSection,
)
from ars_adapter.objects.layout import Layout, accounts_in
from ars_adapter.recovery import restoring, verifying
from ars_adapter.recovery.history import History
from ars_adapter.recovery.planning import time_text
from ars_adapter.server.settings import accounts_on_disk, database_path
from reservoir import ReservoirError
from reservoir.cli.kit.exits import EXIT_FAILED, EXIT_USAGE, CommandFailed
from reservoir.cli.kit.progress import shown_progress
from reservoir.cli.kit.standard_streams import required_output
from reservoir.cli.kit.terminal import counted
from reservoir.cli.kit.values import MOMENT

_all = click.option("--all", "every", is_flag=True, help="Every account, in place of --account.")


def _until(text: str) -> int | datetime:
    # The commands print a change's number with commas, so it may be pasted with them.
    if re.fullmatch(r"[0-9]+|[0-9]{1,3}(,[0-9]{3})+", text.strip()):
        return int(text.replace(",", ""))
    try:
        moment = MOMENT.parse(text)
    except ValueError:
        raise ValueError(f"expected the number of a change, or {MOMENT.expected}") from None
    if isinstance(moment, timedelta):
        return datetime.now(UTC) - moment
    return moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)


@click.command(cls=ArsCommand, sections=(LocationSection, AnyAccountSection))
@_all
@click.option("--copy", is_flag=True, help="Make a read-only copy, which fences nobody.")
@click.option(
    "--until",
    type=_until,
    metavar="CHANGE|WHEN",
    help="Stop at this change, or this time: 2026-01-31T12:00Z, or 1h (ago).",
)
def restore(
    settings: ArsCliSettings, every: bool, copy: bool, until: int | datetime | None
) -> None:
    """Build an account's database from its objects alone.

    It never overwrites a database. Unless it is a copy, the new store takes the account over: if
    the old one still runs, use `ars hand-over` beside it first, or its last writes are lost.
    """
    if every and isinstance(until, int):
        raise click.UsageError("with --all, --until takes a time: each account numbers its changes")

    def restore_one(account: str) -> None:
        path = database_path(settings.data, account)
        with shown_progress() as progress:
            report = restoring.restore(
                path,
                account=account,
                objects=settings.objects,
                until=until,
                copy=copy,
                progress=progress,
            )
        role = "a read-only copy" if copy else f"epoch {report.epoch}"
        say(f"Restored {path} through change {report.last_seq:,}, as {role}.")
        list_rows(report.rows)
        if report.handed_over:
            say("The account was handed over, so every write that it accepted is here.")
        faults = report.warnings + [f"object {key} is missing" for key in report.missing_objects]
        _fail_on(faults, "the store is restored and can be served, but its objects have faults")

    _for_each(settings, every, lambda: accounts_in(settings.objects), restore_one)


@click.command(cls=ArsCommand, sections=(AnyDataSection, AnyAccountSection))
@_all
def verify(settings: ArsCliSettings, every: bool) -> None:
    """Check every object and try a restore. If there is a database, compare the two."""

    def verify_one(account: str) -> None:
        path = settings.data and database_path(settings.data, account)
        with shown_progress() as progress:
            if path and path.exists():
                with open_existing(settings, account) as store:
                    report = store.verify(progress=progress)
            else:
                try:
                    report = verifying.verify(
                        account=account, objects=settings.objects, progress=progress
                    )
                except ReservoirError as error:
                    if not path:
                        raise
                    why = CommandFailed.of(error)
                    raise CommandFailed(f"there is no database {path}, and {why}") from None
        _fail_on(report.problems, "verify found faults")
        verdict = "matches the database" if report.compared else "works"
        say(
            f"Checked {report.objects_checked:,} objects. "
            f"A restore {verdict} through change {report.last_seq:,}."
        )
        list_rows(report.rows)
        if not report.compared:
            cause = "no --data was given"
            if path:
                cause = f"{path} {'is not the owner' if path.exists() else 'does not exist'}"
            say(f"Nothing was compared, since {cause}.")

    def names() -> list[str]:
        return sorted({*accounts_in(settings.objects), *_databases(settings)})

    _for_each(settings, every, names, verify_one)


@click.command(cls=ArsCommand, sections=(LocationSection, AnyAccountSection))
@_all
def hand_over(settings: ArsCliSettings, every: bool) -> None:
    """Stop an account's writes and mirror the rest, so that a restore elsewhere loses nothing.

    Run it beside the account's database. Its server may be running, and goes on serving reads.
    """

    def hand_over_one(account: str) -> None:
        with open_existing(settings, account) as store, shown_progress() as progress:
            last_seq = store.hand_over(progress=progress)
        if last_seq:
            say(f"Handed over {account} at change {last_seq:,}. Now run `ars restore` elsewhere.")
        else:
            say(f"Account {account} has had no writes, and takes none here from now on.")

    _for_each(settings, every, lambda: _databases(settings), hand_over_one)


@click.command(cls=ArsCommand, sections=(ObjectsSection,))
def accounts(settings: ArsCliSettings) -> None:
    """List the accounts in the objects, with the last change of each. It checks nothing."""
    names = accounts_in(settings.objects)
    if not names:
        say("There are no accounts in these objects.", err=True)
    width = max(map(len, names), default=0)

    def describe(account: str) -> None:
        epoch, last, handed_over = History(Layout(settings.objects, account)).summary()
        reach = f"change {last.last:,} at {time_text(last.at_ms)}" if last else "no change"
        say(f"{account:{width}}  epoch {epoch}  {reach}{'  handed over' if handed_over else ''}")

    _try_each(names, describe)


@click.command(cls=ArsCommand, sections=ACCOUNT_SECTIONS)
def export_unmirrored(settings: ArsCliSettings) -> None:
    """Print the changes that this database never mirrored, as JSON lines.

    After a store is fenced, they are the writes that the account's new owner lacks.
    """
    output, count = required_output().buffer, 0
    with open_existing(settings, settings.account) as store:
        for change in store.unmirrored():
            output.write(msgspec.json.encode(change) + b"\n")
            count += 1
        pieces = store.status().mirror_lag_events - count
    output.flush()
    inside = f", with {pieces:,} more that were pieces of their values" if pieces > 0 else ""
    say(f"Exported {counted(count, 'change')}{inside}.", err=True)


def _databases(settings: ArsCliSettings) -> list[str]:
    is_there = settings.data and settings.data.is_dir()
    return sorted(accounts_on_disk(settings.data)) if is_there else []


def _for_each(
    settings: ArsCliSettings,
    every: bool,
    find_all: Callable[[], list[str]],
    work: Callable[[str], None],
) -> None:
    if every == bool(settings.account):
        raise click.UsageError("give either --account (or ARS_ACCOUNT) or --all")
    if not every:
        return work(settings.account)
    if not (names := find_all()):
        raise CommandFailed("no account was found. Check --data and --objects.")

    def announced(account: str) -> None:
        say(f"== {account}")
        work(account)

    return _try_each(names, announced)


def _try_each(names: list[str], work: Callable[[str], None]) -> None:
    """One account's fault holds up no other, and still fails the command."""
    failures: dict[str, int] = {}
    for account in names:
        try:
            work(account)
        except (CommandFailed, ReservoirError, OSError) as error:
            failure = error if isinstance(error, CommandFailed) else CommandFailed.of(error)
            if failure.exit_code == EXIT_USAGE:
                raise
            say(f"{account}: {failure}", err=True)
            failures[account] = failure.exit_code
    if failures:
        [status, *others] = set(failures.values())
        detail = f"{len(failures)} of {counted(len(names), 'account')} failed"
        raise CommandFailed(f"{detail}: {', '.join(failures)}", EXIT_FAILED if others else status)


def _fail_on(faults: list[str], verdict: str) -> None:
    for fault in faults:
        say(fault)
    if faults:
        raise CommandFailed(f"{verdict}: {len(faults):,}")
