"""The commands: subcommands, flags, arguments, variables and the keys of the settings file."""

import io
import os
import pkgutil
import re
import tomllib
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import click

from tests.compat.surface.facts import HAS_STREAMS, REQUIRED, facts

# Settings that are not named after a flag.
WITHOUT_A_FLAG = {"instance_credentials"}
# Each reads the settings and then stops, since it has not been told of a database.
READS_SETTINGS = {"reservoir": "status", "ars": "verify"}
UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
UNITS |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "MB": 10**6, "GB": 10**9}


def describe(checkout):
    scripts = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
    for name, entry in scripts.items():
        yield from of_program(name, pkgutil.resolve_name(entry), READS_SETTINGS[name])
    if HAS_STREAMS:
        # Many of these have no flag, so the names to try come from their declarations.
        declared = pkgutil.resolve_name("reservoir.cli.settings:StreamSettings").declared()
        metavars = {key: setting.value_type.metavar for key, setting in declared.items()}
        main = pkgutil.resolve_name(scripts["reservoir"])
        yield from of_streams("reservoir", main, READS_SETTINGS["reservoir"], metavars)


def of_program(name, main, reads_settings):
    with mock.patch.object(click.Group, "main", autospec=True, return_value=0) as started:
        _output(main, [])
    lines = list(_command(f"command {name}", started.call_args.args[0], None))
    yield from lines

    def knows_variable(setting):
        return _knows(main, [reads_settings], {f"{name}_{setting}".upper(): "1"})

    def knows_key(setting):
        Path("settings.toml").write_text(f'{setting} = "1"')
        return _knows(main, [reads_settings, "--config", "settings.toml"], {})

    flags = {flag.replace("-", "_") for flag in re.findall(r" > --([\w-]+)", "\n".join(lines))}
    probes = {f"variable {name.upper()}_": (knows_variable, str.upper)}
    if "config" in flags:
        probes["settings key "] = (knows_key, str)
    for title, (knows, spelt) in probes.items():
        assert not knows("made_up"), f"{name} no longer calls a made-up setting unknown"
        for setting in filter(knows, flags | WITHOUT_A_FLAG):
            yield f"command {name} > {title}{spelt(setting)}"


def of_streams(name, main, reads_settings, metavars):
    """Which of these settings a stream takes, under `[streams.NAME]` and as a variable."""

    def knows_key(setting):
        Path("settings.toml").write_text(f'[streams.sample]\n{setting} = "1"')
        return _knows(main, [reads_settings, "--config", "settings.toml"], {})

    def knows_variable(setting):
        return _knows(main, [reads_settings], {f"{name}_streams__sample__{setting}".upper(): "1"})

    for knows in (knows_key, knows_variable):
        assert not knows("made_up"), f"{name} no longer calls a stream's made-up setting unknown"
    for setting in filter(knows_key, metavars):
        subject = f"command {name} > settings key streams.NAME.{setting}"
        yield from facts(subject, *_words(metavars[setting]))
    for setting in filter(knows_variable, metavars):
        yield f"command {name} > variable {name.upper()}_STREAMS__NAME__{setting.upper()}"


def _command(subject, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    yield subject
    params = command.get_params(context)
    for place, each in enumerate((p for p in params if isinstance(p, click.Argument)), 1):
        yield from facts(
            f"{subject} > argument {place}", *_traits(each, context), each.required and REQUIRED
        )
    for each in (p for p in params if isinstance(p, click.Option)):
        for flag in (*each.opts, *each.secondary_opts):
            yield from facts(
                f"{subject} > {flag}",
                "is a switch" if each.is_flag else "takes a value",
                each.required and flag == each.opts[0] and REQUIRED,
                _default(each, context),
                *_traits(each, context),
            )
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(f"{subject} > {name}", command.get_command(context, name), context)


def _traits(param, context):
    if param.multiple or param.nargs == -1:
        yield "repeats"
    yield from _words(param.make_metavar(context))


def _words(metavar):
    # In `SIZE|off`, the capitals stand for a value, and the rest is to be typed as it is.
    words = metavar.strip("[]{}").replace("|OFF", "|off").split("|")
    if len(words) > 1:
        yield from (f"takes {word}" for word in words if word.islower())


def _default(option, context):
    """As `--help` shows it, since most flags leave their default to the library."""
    _, text = option.get_help_record(context) or ("", "")
    if shown := re.search(r"\[default: ([^];]+)", text):
        value = shown[1]
    elif type(option.default) in (int, float, str) and option.default != "":
        value = str(option.default)
    else:
        return None
    if amount := re.fullmatch(rf"([\d.]+) ?({'|'.join(UNITS)})?", value):
        with suppress(ValueError):  # an address
            value = f"{float(amount[1]) * UNITS.get(amount[2], 1):.15g}"
    return f"defaults to {value}"


def _knows(main, arguments, variables):
    ours = ("RESERVOIR_", "ARS_")
    others = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with mock.patch.dict(os.environ, others | variables, clear=True):
        return not re.search("unknown setting|not a stream's setting", _output(main, arguments))


def _output(main, arguments):
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed), suppress(SystemExit):
        main(arguments)
    return printed.getvalue()
