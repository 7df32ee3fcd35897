import io
import os
import sys
from typing import NamedTuple

import pytest

from reservoir import Reservoir
from reservoir.cli import main
from reservoir.cli.kit.flags import flag_name
from reservoir.cli.kit.sections import Given
from reservoir.cli.sources import load_settings


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a failure, which is always one line."""
        assert self.status != 0
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1, self.err
        assert "unexpected " not in self.err or "extra argument" in self.err
        return self.err


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RESERVOIR_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def parsed():
    """What one setting means, given as its flag. The value may also be one of TOML's."""

    def parse(name, value):
        return getattr(load_settings({name: Given(value, flag_name(name))}, None), name)

    return parse


@pytest.fixture
def db(tmp_path):
    return tmp_path / "events.db"


@pytest.fixture
def cli(capsysbinary, monkeypatch, tmp_path):
    """Runs a command in this process, which saves starting Python for each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        out, err = (text.decode(errors="surrogateescape") for text in capsysbinary.readouterr())
        return Outcome(exit.value.code or 0, out, err)

    return run


@pytest.fixture
def stored(db):
    def bodies():
        with Reservoir.open(db, read_only=True) as buffer:
            return [event.body for event in buffer.events(limit=10_000)]

    return bodies
