"""The commands that work on one account. All are safe beside its server."""

from pathlib import Path
from typing import IO, Any

import click

from ars_adapter import legacy
from ars_adapter.cli import settings as options
from ars_adapter.cli.progress import shown_progress
from ars_adapter.cli.settings import one_account, server_settings
from ars_adapter.cli.terminal import printable
from ars_adapter.objects import ObjectStore
from ars_adapter.objects.layout import Layout
from ars_adapter.recovery import restoring
from ars_adapter.server.settings import ServerSettings, database_path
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
def verify(account: str, **flags: Any) -> None:
    """Check every object, and compare a trial restore with the database."""
    with _existing(server_settings(flags), account) as store, shown_progress() as progress:
        report = store.verify(progress=progress)
    _fail_on(report.problems, "verify found faults")
    _say(
        f"Checked {report.objects_checked:,} objects. "
        f"A restore matches the database through change {report.last_seq:,}."
    )
    _list_rows(report.rows)


@click.command()
@one_account
@click.option("--afresh", is_flag=True, help="The old objects are lost for good: start anew here.")
@options.store
def snapshot(account: str, afresh: bool, **flags: Any) -> None:
    """Take a full snapshot now, which mends any gap in the mirrored changes.

    It runs a whole alarm, so give it the server's settings.
    """
    with _existing(server_settings(flags), account) as store, shown_progress() as progress:
        # A mistyped location would take changes that the real one then never gets.
        if not afresh and store.status().epoch and not Layout(flags["objects"], account).is_used():
            error = ReservoirError("not_found", f"account {account} has no objects there")
            error.action = "Check --objects. If they are lost for good, add --afresh."
            raise error
        taken = store.alarm(full=True, afresh=afresh, progress=progress).took_snapshot
    _say("Took a full snapshot." if taken else "The account has had no writes.")


@click.command()
@click.argument("file", type=click.File("rb"))
@one_account
@options.store
def import_legacy(file: IO[bytes], account: str, **flags: Any) -> None:
    """Import an old ars_state_v1 value into a new account, and mirror it.

    It is all or nothing, and safe to repeat. FILE may be - for standard input.
    """
    settings = server_settings(flags)
    limit = settings.store.max_body_bytes  # The copy of the source is one body.
    if len(source := file.read(limit + 1)) > limit:
        raise InvalidRequest(f"the file is larger than {limit:,} bytes (--max-body-bytes)")
    state = legacy.parse(source)
    settings.data.mkdir(parents=True, exist_ok=True)
    with settings.open(account, create=True) as store:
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
def board_export(account: str, **flags: Any) -> None:
    """Print the board as Markdown."""
    with _existing(server_settings(flags), account) as store:
        markdown: str = store.board.export()["markdown"]
    click.echo(markdown.encode(), nl=False)


def _existing(settings: ServerSettings, account: str) -> ArsStore:
    path = database_path(settings.data, account)
    if not path.exists():
        error = ReservoirError("not_found", f"there is no database {path}")
        error.action = "Check --data and --account, or get it back with `ars restore`."
        raise error
    return settings.open(account, create=False)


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
