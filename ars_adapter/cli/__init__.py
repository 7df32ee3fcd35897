"""The `ars` command."""

from typing import NoReturn

from reservoir.cli.kit.imports import lasting_imports


def main(arguments: list[str] | None = None) -> NoReturn:
    with lasting_imports():
        from ars_adapter.cli.group import commands
        from reservoir.cli.kit.exits import run_and_exit

    run_and_exit(commands, arguments)
