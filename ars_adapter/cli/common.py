"""What the commands of `ars` share: finding databases, and printing."""

import click

from ars_adapter.cli.settings import ArsCliSettings
from ars_adapter.server.settings import database_path
from ars_adapter.store import ArsStore
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.terminal import printable


def open_existing(settings: ArsCliSettings, account: str) -> ArsStore:
    path = database_path(settings.data, account)
    if not path.exists():
        raise CommandFailed(
            f"there is no database {path}. "
            "Check --data and --account, or get it back with `ars restore`."
        )
    return settings.for_server().open(account, create=False)


def list_rows(rows: dict[str, int]) -> None:
    for table, count in rows.items():
        if count:
            say(f"{count:>12,}  {table}")


def say(line: str, *, err: bool = False) -> None:
    click.echo(printable(line), err=err)
