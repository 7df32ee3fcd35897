"""How a command declares its settings: each one once, in a section.

A section's settings are keywords of its `target`, a class of the library. Only the settings that
the user named are passed to that class. Each default therefore has one home, and a limit that is
stored in the file survives a restart without its flag.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from click import UsageError

from reservoir.cli.kit.values import ValueType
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

    def __get__(self, section: object, owner: type) -> Any:
        """Python asks this only for a setting that the user did not name."""
        return self.default


class Section:
    """Settings that `--help` lists together. A command's settings inherit from all its sections."""

    title: ClassVar[str] = "Options"
    # The class's name instead of the class, so that aiohttp is imported only when it is needed.
    target: ClassVar[str | None] = None
    prefix: ClassVar[str] = ""

    def __init__(self, given: Mapping[str, Given]) -> None:
        declared = self.declared()
        for name, (value, source) in given.items():
            try:
                setattr(self, name, declared[name].value_type.parse(value))
            except ValueError as error:
                raise UsageError(f"{source}: {error}") from None

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        members = (member for base in cls.__mro__ for member in vars(base).items())
        return {name: each for name, each in members if isinstance(each, Setting)}

    @classmethod
    def keyword(cls, name: str) -> str:
        """The target's name for a setting: `forward_timeout` is `timeout_seconds`."""
        setting = cls.declared()[name]
        return setting.keyword or name.removeprefix(cls.prefix) + setting.value_type.keyword_suffix

    @classmethod
    def default(cls, name: str) -> Any:
        if cls.target is None:
            return cls.declared()[name].default
        keywords = inspect.signature(pkgutil.resolve_name(cls.target).__init__).parameters
        return keywords[cls.keyword(name)].default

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
