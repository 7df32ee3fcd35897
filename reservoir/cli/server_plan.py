"""All that a server is to be, read and checked before anything is changed."""

from typing import Self

import click

from reservoir.cli.destinations import Destination
from reservoir.cli.settings import AccessSection, CliSettings, HttpSection, blaming
from reservoir.http import Door, HttpSettings


class Plan:
    def __init__(self, settings: CliSettings) -> None:
        """Reads the files of secrets, and does not touch the reservoir's."""
        self.settings = settings = settings.with_files_read()
        self.changes = settings.stream_changes()
        self.doors: dict[str, Door] = {}
        self.destinations: dict[str, Destination] = {}
        for name, own in settings.streams.items():
            with blaming(name):
                own = own.with_files_read()
                if door := own.door():
                    self.doors[name] = door
                if destination := Destination.of(own):
                    self.destinations[name] = destination
        access = settings.build(AccessSection)
        self.http: HttpSettings = settings.build(HttpSection, access=access, doors=self.doors)
        self.path, self.stored = settings.path(), settings.stored()

    def reread(self) -> Self:
        """The plan as the files have it now. Raises unless a running server can change to it."""
        settings = self.settings.reread()
        # Such as one that is being written. Taken at its word, it would close every door.
        if settings.blank_file and not self.settings.blank_file:
            raise click.UsageError(
                f"{settings.blank_file} is empty; if you mean it to be, put a comment in it"
            )
        plan = type(self)(settings)
        before, after = self._fixed(), plan._fixed()
        if changed := [name for name in before if before[name] != after[name]]:
            raise click.UsageError(
                f"only a restart can change {', '.join(changed)}; undo that, or restart"
            )
        return plan

    def _fixed(self) -> dict[str, object]:
        names = ("db", "durability", "host", "port", "log_format")
        fixed = {name: getattr(self.settings, name) for name in names}
        for name, setting in HttpSection.declared().items():
            if not (setting.is_secret or setting.file_of):
                fixed[name] = getattr(self.http, HttpSection.keyword(name))
        fixed["allow_unprotected"] = self.http.access.allow_unprotected
        fixed["whether there is a tls_cert"] = self.settings.tls_cert is not None
        return fixed
