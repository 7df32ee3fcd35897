"""`reservoir work`: call a user's function with each event, until a signal stops it."""

import logging
import pkgutil
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from reservoir import Reservoir, Stream
from reservoir.api.asynchronous import engine_of
from reservoir.api.consuming import Handler
from reservoir.cli.kit.exits import CommandFailed
from reservoir.cli.kit.logs import LogSection, log_to_stderr
from reservoir.cli.kit.sections import Given, Section
from reservoir.cli.kit.stopping import STOP_SECONDS, begin_stopping
from reservoir.cli.kit.terminal import counted
from reservoir.cli.kit.values import COUNT, SIZE
from reservoir.cli.settings import STREAM, CliSettings, DurabilitySection, ForwardSection
from reservoir.cli.sources import ReservoirCommand
from reservoir.model.streams import DEFAULT
from reservoir.signals import handling_signals

log = logging.getLogger("reservoir.work")

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP

# The forwarder's settings, without the `forward_` in their names.
HandlerSection: type[Section] = type(
    "HandlerSection",
    (Section,),
    {"title": "Calling the function", "target": ForwardSection.target}
    | {name.removeprefix("forward_"): each for name, each in ForwardSection.declared().items()},
)


class _WorkCommand(ReservoirCommand):
    """Only flags say how to call the function: a settings file's `forward_*` are the server's."""

    def read_settings(self, flags: dict[str, Given], ctx: click.Context) -> CliSettings:
        own = {name: flags.pop(name) for name in HandlerSection.declared() if name in flags}
        ctx.params["calling"] = HandlerSection(own).build(HandlerSection)
        return super().read_settings(flags, ctx)


@click.command(cls=_WorkCommand, sections=[LogSection, DurabilitySection, HandlerSection])
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option(
    "--stream", type=STREAM.parse, default=DEFAULT, metavar="NAME", help="If not default."
)
@click.option("--until-empty", is_flag=True, help="Stop once no event is pending.")
@click.option(
    "--batch-events", type=COUNT.parse, metavar="N", help="Pass lists of up to this many events."
)
@click.option(
    "--batch-bytes", type=SIZE.parse, metavar="SIZE", help="One list's size.  [default: 1MiB]"
)
def work(settings: CliSettings, function: str, stream: str, calling: Any, **options: Any) -> None:
    """Call a Python function with each event, and acknowledge the event if it returns."""
    path = settings.path()
    log_to_stderr(settings.log_format, "reservoir")
    handler = _imported(function)
    # SIGHUP was blocked at start, for the commands that reload. This one does not, and the programs
    # that a handler starts would inherit the block.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    # A worker may start before the program that makes the file, or the stream, and waits for
    # events. One that is to empty it would wrongly report success on a mistyped name.
    until_empty = options["until_empty"]
    with Reservoir.open(path, durability=settings.durability, create=not until_empty) as buffer:
        log.info("opened %s", path)
        queue = Stream(engine_of(buffer), stream)
        try:
            with handling_signals(_stop, *_STOP_SIGNALS):
                queue.consume(handler, **asdict(calling), **options)
        except _Stopped:
            if until_empty and (left := queue.snapshot().pending_rows):
                raise CommandFailed(f"stopped with {counted(left, 'event')} pending") from None
    log.info("stopped")


def _imported(name: str) -> Handler:
    module, _, function = name.partition(":")
    if not function or module.endswith(".py") or "/" in module:
        raise click.UsageError(f"name the function as module:function, not {name}")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        if any(frame.name == "<module>" for frame in traceback.extract_tb(error.__traceback__)):
            log.exception("importing %s failed", name)  # in the user's own code
        raise click.UsageError(f"cannot import {name}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise click.UsageError(f"{name} is not a function")
    handler: Handler = found
    return handler


class _Stopped(BaseException):
    """Interrupts `consume`, which then lets the calls under way finish."""


def _stop(number: int, _: object) -> None:
    # One Ctrl-C often arrives twice: from the terminal, and from a parent that passes it on.
    for each in _STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    begin_stopping(signal.Signals(number).name, STOP_SECONDS)
    raise _Stopped
