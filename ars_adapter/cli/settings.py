"""Every setting of `ars`: `resident_rows` is also --resident-rows and ARS_RESIDENT_ROWS."""

from dataclasses import replace

import click

from ars_adapter.cli.account_tokens import ACCOUNT_TOKENS
from ars_adapter.model.settings import check_account
from ars_adapter.objects import open_objects
from ars_adapter.server.settings import ServerSettings
from reservoir.cli.kit import values
from reservoir.cli.kit.environment import read_environment
from reservoir.cli.kit.flags import SettingsCommand
from reservoir.cli.kit.logs import LogSection
from reservoir.cli.kit.sections import Given, Section, Setting, secret
from reservoir.cli.kit.values import COUNT, DURATION, NAME, NAMES, PATH, SIZE, ValueType

# White space around a location is part of its name: an account may already be stored there.
_FOLDER = ValueType("DIR", "a path", lambda text: PATH.read(text).absolute(), strips=False)
_OBJECTS = replace(values.URL, read=open_objects, strips=False)
_FILE = ValueType(
    "FILE",
    "a file that exists and can be read",
    lambda text: click.Path(exists=True, dir_okay=False)(PATH.read(text)),
    strips=False,
)
# Spaces separate host names as commas do.
_HOSTS = replace(NAMES, read=lambda value: tuple(" ".join(NAMES.read(value)).split()))


class LocationSection(Section):
    data = Setting(_FOLDER, "The folder of the databases, one for each account.", required=True)
    objects = Setting(
        _OBJECTS, "The mirror: a directory, file:///path or s3://bucket/prefix.", required=True
    )


class AccountSection(Section):
    account = Setting(replace(NAME, read=check_account), "The account.", required=True)


class AnyAccountSection(Section):
    """For a command that also takes --all."""

    account = replace(AccountSection.declared()["account"], required=False)


class ObjectsSection(Section):
    objects = LocationSection.declared()["objects"]


class AnyDataSection(ObjectsSection):
    data = Setting(_FOLDER, "The folder of the databases. Without it, only objects are checked.")


class ArsListenSection(Section):
    title = "Listening"

    host = Setting(NAME, "The address to listen on.", default="127.0.0.1")
    port = Setting(values.PORT, "The port; 0 takes a free one.", default=8471)
    tls_cert = Setting(_FILE, "Serve HTTPS with this PEM certificate chain.")
    tls_key = Setting(_FILE, "The certificate's private key.")


class KeepAliveSection(Section):
    title = "Listening"
    target = "reservoir.http:HttpSettings"

    keep_alive = Setting(DURATION.above_zero(), "How long an idle connection stays open.")


class ArsAccessSection(Section):
    title = "Access (other users can read flags: put secrets in files or the environment)"
    target = "reservoir.http.accounts:AccountAccess"

    operate_token = secret("The bearer token for every tool.")
    consume_token = secret("The bearer token for reading tools and /metrics.")
    scrape_token = secret("The bearer token for /metrics and readiness alone.")
    account_token = Setting(
        ACCOUNT_TOKENS,
        "A bearer token for every tool of one account.",
        keyword="account_tokens",
        is_secret=True,
    )
    allowed_hosts = Setting(_HOSTS, "Host names under which routes without a token answer.")
    allow_unprotected = Setting(values.SWITCH, "Listen beyond loopback without tokens.")


class ScheduleSection(Section):
    title = "Accounts"
    target = "ars_adapter.server.settings:ServerSettings"

    alarm_interval = Setting(DURATION.above_zero(), "Time between alarms.")
    verify_interval = Setting(DURATION.above_zero().or_off(), "Time between verifies.")


class ServerSection(ScheduleSection):
    max_accounts = Setting(COUNT, "Make no more accounts than this.")
    max_open_accounts = Setting(COUNT.above_zero(), "Databases kept open.")


class ResidentSection(Section):
    title = "Each account"
    target = "ars_adapter:ResidentWindow"

    resident_rows = Setting(COUNT, "Rotate a table past this many rows.", keyword="max_rows")
    resident_bytes = Setting(SIZE, "Rotate a table past this size.", keyword="max_bytes")
    resident_age = Setting(DURATION, "Rotate rows past this age.", keyword="max_age_seconds")


class StoreSection(Section):
    title = "Each account"
    target = "ars_adapter:ArsSettings"

    snapshot_interval = Setting(DURATION, "Time between full snapshots.")
    collection_grace = Setting(DURATION, "How long superseded objects stay.")
    session_timeout = Setting(DURATION, "Silence after which a session is lost.")
    lease_ttl = Setting(DURATION, "A lease's length, if its claim names none.")
    run_timeout = Setting(DURATION, "When an abandoned run is lost.")
    max_body_bytes = Setting(SIZE, "The size of one prompt, result or value.")


class OutboxSection(Section):
    title = "Limits (stored in each database; defaults are for a new one)"
    target = "reservoir:Limits"

    max_pending_rows = Setting(COUNT.or_off(), "Unmirrored changes, past which writes are refused.")
    max_pending_bytes = Setting(SIZE.or_off(), "The sum of their sizes.")
    reserve_bytes = Setting(SIZE.or_off(), "Refuse writes when free disk falls to this.")


ACCOUNT_SECTIONS = (LocationSection, AccountSection)
# Every command that runs an alarm takes these. An alarm expires, rotates and deletes by its own
# settings, so the user must be able to give it the same ones as the server.
ALARM_SECTIONS = (ResidentSection, StoreSection, OutboxSection)
MCP_SECTIONS = (*ACCOUNT_SECTIONS, LogSection, ScheduleSection, *ALARM_SECTIONS)


class ArsCliSettings(
    LocationSection,
    AccountSection,
    LogSection,
    ArsListenSection,
    KeepAliveSection,
    ArsAccessSection,
    ServerSection,
    ResidentSection,
    StoreSection,
    OutboxSection,
):
    def for_server(self) -> ServerSettings:
        settings: ServerSettings = self.build(
            ServerSection,
            data=self.data,
            objects=self.objects,
            retention=self.build(ResidentSection),
            store=self.build(StoreSection),
            limits=self.build(OutboxSection),
        )
        return settings


SERVE_SECTIONS = [section for section in ArsCliSettings.__bases__ if section is not AccountSection]


class ArsCommand(SettingsCommand):
    def read_settings(self, flags: dict[str, Given], ctx: click.Context) -> ArsCliSettings:
        known = ArsCliSettings.declared()
        environment = read_environment("ARS_", known, read_elsewhere={"ARS_INSTANCE_CREDENTIALS"})
        # A command uses only the variables that it has flags for. Otherwise `verify`, for
        # example, would store limits that were meant for the server.
        own = {name: given for name, given in environment.items() if name in self.flags}
        return ArsCliSettings(own | flags)
