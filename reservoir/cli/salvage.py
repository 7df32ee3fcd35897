"""`reservoir salvage`."""

from pathlib import Path

import click

from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.progress import shown_progress
from reservoir.cli.kit.terminal import counted, printable
from reservoir.cli.settings import CliSettings
from reservoir.cli.sources import ReservoirCommand


@click.command(cls=ReservoirCommand)
@click.argument("destination", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--owner", metavar="NAME", help="An outbox's owner, in case its settings are lost.")
def salvage(settings: CliSettings, destination: Path, owner: str | None) -> None:
    """Copy all that can be read of a damaged file.

    DESTINATION is a new file, and the damaged one is only read. Exits with 1 if anything was lost.
    """
    # Imported here, so that no other command waits for it.
    from reservoir.storage.salvage import rescue

    with shown_progress() as progress:
        report = rescue.salvage(
            settings.path(), destination, owner=owner or None, progress=progress
        )
    for loss in report.losses:
        click.echo(printable(loss))
    wrote = f"Wrote {destination} with {counted(report.events, 'event')}"
    if report.losses:
        click.echo(printable(f"{wrote}."))
        raise CommandFailed(
            "not everything could be read. Look over the list, then use the new file"
        )
    click.echo(printable(f"{wrote}. Nothing was lost."))
