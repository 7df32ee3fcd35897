"""The commands that work on one account. All are safe beside its server."""

from typing import IO

import click

from ars_adapter import legacy
from ars_adapter.cli.common import list_rows, open_existing, say
from ars_adapter.cli.settings import ACCOUNT_SECTIONS, ALARM_SECTIONS, ArsCliSettings, ArsCommand
from ars_adapter.objects.layout import Layout
from reservoir import InvalidRequest, ReservoirError
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.progress import shown_progress
from reservoir.cli.kit.standard_streams import InputFile, required_output
from reservoir.cli.kit.terminal import printable


@click.command(cls=ArsCommand, sections=ACCOUNT_SECTIONS + ALARM_SECTIONS)
@click.option("--afresh", is_flag=True, help="The old objects are lost for good: start anew here.")
def snapshot(settings: ArsCliSettings, afresh: bool) -> None:
    """Take a full snapshot now, which mends any gap in the mirrored changes.

    It runs a whole alarm, so give it the server's settings.
    """
    account = settings.account
    with open_existing(settings, settings.account) as store, shown_progress() as progress:
        # With a mistyped --objects, changes would count as mirrored and never reach the mirror.
        if not afresh and store.status().epoch and not Layout(settings.objects, account).is_used():
            raise CommandFailed(
                f"account {account} has no objects there. "
                "Check --objects. If they are lost for good, add --afresh."
            )
        taken = store.alarm(full=True, afresh=afresh, progress=progress).took_snapshot
    say("Took a full snapshot." if taken else "The account has had no writes.")


@click.command(cls=ArsCommand, sections=ACCOUNT_SECTIONS + ALARM_SECTIONS)
@click.argument("file", type=InputFile())
def import_legacy(settings: ArsCliSettings, file: IO[bytes]) -> None:
    """Import an old ars_state_v1 value into a new account, and mirror it.

    It is all or nothing, and safe to repeat. FILE may be - for standard input.
    """
    server = settings.for_server()
    # The account keeps a copy of the whole file as one body, so the limit on a body applies.
    limit = server.store.max_body_bytes
    if len(source := file.read(limit + 1)) > limit:
        raise InvalidRequest(f"the file is larger than {limit:,} bytes (--max-body-bytes)")
    state = legacy.parse(source)
    settings.data.mkdir(parents=True, exist_ok=True)
    with server.open(settings.account, create=True) as store:
        with shown_progress() as progress:
            report = legacy.load(store, state, progress)
        _describe(report, state)
        try:
            with shown_progress() as progress:
                store.alarm(progress=progress)
        except ReservoirError as error:
            why = CommandFailed.of(error)
            raise CommandFailed(f"imported, but not yet mirrored: {why}", why.exit_code) from None
    say(f"Mirrored. The source is kept as {report.source_key}.")


@click.command(cls=ArsCommand, sections=ACCOUNT_SECTIONS)
def board_export(settings: ArsCliSettings) -> None:
    """Print the board as Markdown."""
    output = required_output()
    with open_existing(settings, settings.account) as store:
        markdown: str = store.board.export()["markdown"]
    click.echo(markdown.encode(), output, nl=False)


def _describe(report: legacy.ImportReport, state: legacy.LegacyState) -> None:
    if report.repeated:
        say("This value was imported before; nothing has changed.")
        return
    say(f"Imported {sum(report.rows.values()):,} records.")
    list_rows(report.rows)
    if report.expired_leases:
        say(f"Duplicate active leases, expired and logged: {len(report.expired_leases):,}.")
    for warning in state.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
