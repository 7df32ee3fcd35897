"""The commands that work on one account. All but `restore` are safe beside its server."""

from pathlib import Path
from typing import IO

import click

from ars_adapter import legacy, restoring
from ars_adapter.cli.options import one_account
from ars_adapter.cli.progress import shown_progress
from ars_adapter.cli.terminal import printable
from ars_adapter.objects import ObjectStore
from ars_adapter.server.settings import database_path
from ars_adapter.settings import ArsSettings
from ars_adapter.store import ArsStore
from reservoir import InvalidRequest, ReservoirError


@click.command()
@one_account
def restore(data: Path, objects: ObjectStore, account: str) -> None:
    """Build an account's database from its objects alone.

    It never overwrites a database. A store of the account that is still running elsewhere takes
    no more writes after its next alarm.
    """
    path = database_path(data, account)
    with shown_progress() as progress:
        report = restoring.restore(path, account=account, objects=objects, progress=progress)
    _say(f"Restored {path} through change {report.last_seq:,}, as epoch {report.epoch}.")
    _list_rows(report.rows)
    faults = report.warnings + [f"object {key} is missing" for key in report.missing_objects]
    _fail_on(faults, "the store is restored and can be served, but its objects have faults")


@click.command()
@one_account
def verify(data: Path, objects: ObjectStore, account: str) -> None:
    """Check every object, and compare a trial restore with the database."""
    with _existing(data, objects, account) as store, shown_progress() as progress:
        report = store.verify(progress=progress)
    _fail_on(report.problems, "verify found faults")
    _say(
        f"Checked {report.objects_checked:,} objects. "
        f"A restore matches the database through change {report.last_seq:,}."
    )
    _list_rows(report.rows)


@click.command()
@click.argument("file", type=click.File("rb"))
@one_account
def import_legacy(file: IO[bytes], data: Path, objects: ObjectStore, account: str) -> None:
    """Import an old ars_state_v1 value into a new account, and mirror it.

    It is all or nothing, and safe to repeat. FILE may be - for standard input.
    """
    # The copy of the source is one body.
    limit = ArsSettings().max_body_bytes
    if len(source := file.read(limit + 1)) > limit:
        raise InvalidRequest(f"the file is larger than {limit:,} bytes")
    state = legacy.parse(source)
    data.mkdir(parents=True, exist_ok=True)
    with ArsStore.open(database_path(data, account), account=account, objects=objects) as store:
        with shown_progress() as progress:
            report = legacy.load(store, state, progress)
        _describe(report, state)
        try:
            with shown_progress() as progress:
                store.alarm(progress=progress)
        except ReservoirError as error:
            error.args = (f"imported, but not yet mirrored: {error}",)
            raise
    _say(f"Mirrored. The source is kept as {report.source_key}.")


@click.command()
@one_account
def board_export(data: Path, objects: ObjectStore, account: str) -> None:
    """Print the board as Markdown."""
    with _existing(data, objects, account) as store:
        markdown: str = store.board.export()["markdown"]
    click.echo(markdown.encode(), nl=False)


def _existing(data: Path, objects: ObjectStore, account: str) -> ArsStore:
    path = database_path(data, account)
    if not path.exists():
        error = ReservoirError("not_found", f"there is no database {path}")
        error.action = "Check --data and --account, or get it back with `ars restore`."
        raise error
    return ArsStore.open(path, account=account, objects=objects, create=False)


def _describe(report: legacy.ImportReport, state: legacy.LegacyState) -> None:
    if report.repeated:
        _say("This value was imported before; nothing has changed.")
        return
    _say(f"Imported {sum(report.rows.values()):,} records.")
    _list_rows(report.rows)
    if report.expired_leases:
        _say(f"Duplicate active leases, expired and logged: {len(report.expired_leases):,}.")
    for warning in state.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def _list_rows(rows: dict[str, int]) -> None:
    for table, count in rows.items():
        if count:
            _say(f"{count:>12,}  {table}")


def _fail_on(faults: list[str], verdict: str) -> None:
    for fault in faults:
        _say(fault)
    if faults:
        raise click.ClickException(f"{verdict}: {len(faults):,}")


def _say(line: str) -> None:
    click.echo(printable(line))
