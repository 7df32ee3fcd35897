"""How a command declares its settings: each one once, in a section.

A section's settings are keywords of its `target`, a class of the library. Only the settings that
the user named are passed to that class. Each default therefore has one home, and a limit that is
stored in the file survives a restart without its flag.

Each secret setting has a twin, NAME_file. Only a server reads those files, so that the other
commands can share its settings without being allowed to read its secrets.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from click import UsageError

from reservoir.cli.kit.small_files import read_secrets
from reservoir.cli.kit.values import PATH, ROTATING_SECRET, ValueType
from reservoir.model.errors import InvalidRequest


class Given(NamedTuple):
    """A value that is not yet parsed, and the flag, variable or key that an error should name."""

    value: object
    source: str


@dataclass(frozen=True)
class Setting:
    value_type: ValueType
    help: str
    # The target's name for the setting, where `Section.keyword` would not find it.
    keyword: str | None = None
    # Used only in a section without a target, since a target has its own defaults.
    default: Any = None
    required: bool = False
    is_secret: bool = False
    file_of: str | None = None  # in a twin, the secret setting that its file holds

    def __get__(self, section: object, owner: type) -> Any:
        """Python asks this only for a setting that the user did not name."""
        return self.default


def secret(help: str, value_type: ValueType = ROTATING_SECRET) -> Setting:
    return Setting(value_type, help, is_secret=True)


class Section:
    """Settings that `--help` lists together. A command's settings inherit from all its sections."""

    title: ClassVar[str] = "Options"
    # The class's name instead of the class, so that aiohttp is imported only when it is needed.
    target: ClassVar[str | None] = None
    prefix: ClassVar[str] = ""

    def __init__(self, given: Mapping[str, Given]) -> None:
        self._sources = {name: each.source for name, each in given.items()}
        declared = self.declared()
        for name, (value, source) in given.items():
            try:
                setattr(self, name, declared[name].value_type.parse(value))
            except ValueError as error:
                raise UsageError(f"{source}: {error}") from None

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        found = {}
        for name, each in (member for base in cls.__mro__ for member in vars(base).items()):
            if isinstance(each, Setting):
                found[name] = each
                if each.is_secret:
                    lines = ", one a line" if each.value_type.repeats else ""
                    help = f"The same from a file{lines}."
                    found[f"{name}_file"] = Setting(PATH, help, file_of=name)
        return found

    @classmethod
    def keyword(cls, name: str) -> str:
        """The target's name for a setting: `forward_timeout` is `timeout_seconds`."""
        setting = cls.declared()[name]
        return setting.keyword or name.removeprefix(cls.prefix) + setting.value_type.keyword_suffix

    @classmethod
    def default(cls, name: str) -> Any:
        setting = cls.declared()[name]
        if cls.target is None or setting.file_of:
            return setting.default
        keywords = inspect.signature(pkgutil.resolve_name(cls.target).__init__).parameters
        return keywords[cls.keyword(name)].default

    def with_files_read(self) -> Self:
        """A copy in which each NAME_file has become NAME, as that file has it now."""
        read, declared = copy(self), self.declared()
        for twin in self.named(type(self)):
            if not (name := declared[twin].file_of):
                continue
            if name in vars(self):
                raise UsageError(f"give {self._sources[name]} or {self._sources[twin]}, not both")
            try:
                setattr(read, name, _from_file(vars(read).pop(twin), declared[name].value_type))
            except (UsageError, ValueError) as error:
                raise UsageError(f"{self._sources[twin]}: {error}") from None
        return read

    def named(self, section: type["Section"]) -> list[str]:
        """Which of a section's settings the user gave a value."""
        return [name for name in section.declared() if name in vars(self)]

    def build(self, section: type["Section"], **others: Any) -> Any:
        """The section's target, made from the settings that were named."""
        assert section.target
        names = {section.keyword(name): name for name in self.named(section)}
        keywords = {keyword: getattr(self, name) for keyword, name in names.items()}
        try:
            return pkgutil.resolve_name(section.target)(**keywords, **others)
        except InvalidRequest as error:
            # The target's message begins with its own keyword, which the user has never seen.
            subject, space, rest = error.detail.partition(" ")
            raise InvalidRequest(names.get(subject, subject) + space + rest) from None


def _from_file(path: Path, value_type: ValueType) -> Any:
    lines = read_secrets(path)
    if not value_type.repeats and len(lines) > 1:
        raise UsageError(f"{path} must have only one line")
    return value_type.parse(lines if value_type.repeats else lines[0])
