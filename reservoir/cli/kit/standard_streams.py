"""Standard input, output and error, any of which a command may be started without, as by `>&-`."""

import os
import sys
from typing import IO, Any, TextIO

import click


def replace_closed_streams() -> None:
    """With the null device. `sys.__stdin__` and its kin stay None, and so tell which were closed.

    Otherwise the next files to be opened would take their numbers: stray output would be written
    into those, and uvloop aborts the process when it closes one.
    """
    # In this order, each takes its own number, which is the lowest that is free.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, mode, errors="backslashreplace", closefd=False))


def required_output() -> TextIO:
    """For a command that hands over data, and so must not succeed with nowhere to put it."""
    if sys.__stdout__ is None:
        raise click.ClickException("standard output is closed")
    return sys.stdout


class InputFile(click.File):
    """A file of bytes, or - for standard input. If that is closed, it is not taken to be empty."""

    def __init__(self) -> None:
        super().__init__("rb")

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> IO[Any]:
        if value == "-" and sys.__stdin__ is None:
            raise click.ClickException("standard input is closed")
        return super().convert(value, param, ctx)
