"""The `reservoir` command."""

from typing import NoReturn

from reservoir.cli.kit.imports import lasting_imports


def main(arguments: list[str] | None = None) -> NoReturn:
    # Imported here, because `ars` imports the kit through this package and needs no command of it.
    with lasting_imports():
        from reservoir.cli.group import commands
        from reservoir.cli.kit.exits import run_and_exit

    run_and_exit(commands, arguments)
