"""Every setting, declared once: `max_keys` is also --max-keys and RESERVOIR_MAX_KEYS.

A section's settings are the keywords of its `target`. Only those that the user named are passed
on, so each default has one home, and a limit stored in the file survives a restart without it.
"""

import pkgutil
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from reservoir.cli.kit import values
from reservoir.model.errors import InvalidRequest


def _setting(help: str, *, default: Any = None, keyword: str | None = None) -> Any:
    """`keyword` is the target's name for the setting, where that differs."""
    return Field(default, description=help, serialization_alias=keyword, repr=False)


class Section(BaseModel):
    model_config = ConfigDict(defer_build=True)

    title: ClassVar[str]
    # A name, not the class: most commands have no need to import aiohttp.
    target: ClassVar[str | None] = None

    @classmethod
    def keyword(cls, setting: str) -> str:
        return cls.model_fields[setting].serialization_alias or setting


class FileSection(Section):
    title = "Options"

    db: values.File = _setting("The reservoir's file.")


class DurabilitySection(Section):
    title = "Options"

    durability: values.Durability = _setting(
        "full survives a power cut; process survives only a crash.", default="full"
    )


class LimitsSection(Section):
    title = "Limits (stored in the file; defaults are for a new one)"
    target = "reservoir:Limits"

    max_event_bytes: values.SizeOrOff = _setting("One event's size.")
    max_pending_rows: values.CountOrOff = _setting("Events pending or replaying; 0 pauses ingress.")
    max_pending_bytes: values.SizeOrOff = _setting("The sum of their sizes.")
    resume_ratio: values.Number = _setting(
        "Below 1: after a quota refusal, stay shut until usage falls to this share."
    )
    max_dead_letter_rows: values.CountOrOff = _setting("Refuse events past this many dead letters.")
    max_dead_letter_bytes: values.SizeOrOff = _setting("Likewise, by their size.")
    reserve_bytes: values.SizeOrOff = _setting("Shut when free disk falls to this.")
    resume_bytes: values.SizeOrOff = _setting(
        "Reopen when free disk reaches this; off means 1.25 times the reserve."
    )
    unknown_disk: values.Posture = _setting("What to do when free disk cannot be read.")


class RetentionSection(Section):
    title = "Retention (stored in the file; off is for ever)"
    target = "reservoir:Retention"

    pending_retention: values.DurationOrOff = _setting(
        "Age at which a pending event becomes a dead letter.", keyword="pending"
    )
    delivered_retention: values.DurationOrOff = _setting(
        "How long acknowledged events are kept.", keyword="delivered"
    )
    dead_letter_retention: values.DurationOrOff = _setting(
        "How long dead letters are kept.", keyword="dead_letter"
    )
    keys_retention: values.DurationOrOff = _setting(
        "How long idempotency keys are remembered.", keyword="keys"
    )
    max_delivered_bytes: values.SizeOrOff = _setting("Acknowledged events kept, by their size.")
    max_keys: values.CountOrOff = _setting("Idempotency keys remembered.")


class ListenSection(Section):
    title = "Listening"

    host: values.Name = _setting("The address to listen on.", default="127.0.0.1")
    port: values.Port = _setting("The port; 0 takes a free one.", default=8470)
    tls_cert: values.File = _setting("Serve HTTPS with this PEM certificate chain.")
    tls_key: values.File = _setting("The certificate's private key.")


class AccessSection(Section):
    title = "Access (other users can read flags: put secrets in the environment or the file)"
    target = "reservoir.http:Access"

    ingest_token: values.Secret = _setting("The bearer token for posting events.")
    consume_token: values.Secret = _setting("The bearer token for claiming and settling.")
    operate_token: values.Secret = _setting("The bearer token for every route.")
    allowed_hosts: values.Names = _setting("Host names under which routes without a token answer.")
    allow_unprotected: values.Switch = _setting("Serve other hosts and proxies without tokens.")


class HttpSection(Section):
    title = "Requests"
    target = "reservoir.http:HttpSettings"

    github_secret: values.Secret = _setting("Admit events that GitHub signed with this.")
    webhook_secret: values.Secret = _setting("Admit Standard Webhooks signed with this.")
    keep_headers: values.Names = _setting("Request headers to store; * is a wildcard.")
    key_header: values.Name = _setting("The header that holds the idempotency key.")
    max_batch_bytes: values.Size = _setting("One batch's size.")
    max_batch_events: values.Count = _setting("Events in one batch.")
    max_in_flight_bytes: values.Size = _setting("Bodies held in memory at once.")
    read_timeout: values.Duration = _setting(
        "How long a client may stall.", keyword="read_timeout_seconds"
    )
    keep_alive: values.Duration = _setting(
        "How long an idle connection stays open.", keyword="keep_alive_seconds"
    )


class DownstreamSection(Section):
    title = "Forwarding"

    forward_to: values.Url = _setting("Deliver to http(s)://... or nats://host:port/subject.")


class ForwardSection(Section):
    title = "Forwarding"
    target = "reservoir.forward:ForwardSettings"

    forward_concurrency: values.Count = _setting("Sends at once.", keyword="concurrency")
    forward_rate: values.NumberOrOff = _setting("Sends per second.", keyword="rate_per_second")
    forward_ordered: values.Switch = _setting(
        "Keep strict order: a failing event blocks the rest.", keyword="ordered"
    )
    forward_timeout: values.Duration = _setting(
        "How long one send may take.", keyword="timeout_seconds"
    )
    forward_lease: values.Duration = _setting(
        "How long events stay claimed after a crash.", keyword="lease_seconds"
    )
    forward_backoff: values.Duration = _setting(
        "The first wait after a failure; it doubles.", keyword="backoff_seconds"
    )
    forward_max_backoff: values.Duration = _setting(
        "The longest such wait.", keyword="max_backoff_seconds"
    )
    forward_max_retry_after: values.Duration = _setting(
        "The longest Retry-After that is obeyed.", keyword="max_retry_after_seconds"
    )
    forward_max_rejections: values.CountOrOff = _setting(
        "Take more rejections than this in a row for an outage.", keyword="max_rejections"
    )
    forward_max_strikes: values.CountOrOff = _setting(
        "Dead-letter an event that fails this often while others succeed.", keyword="max_strikes"
    )
    forward_suspect_time: values.Duration = _setting(
        "How long such an event may still recover.", keyword="suspect_seconds"
    )
    forward_max_lapses: values.CountOrOff = _setting(
        "Dead-letter an event that causes this many crashes.", keyword="max_lapses"
    )


class HttpSinkSection(Section):
    title = "Forwarding over HTTP"
    target = "reservoir.forward:HttpSink"

    forward_headers: values.Headers = _setting(
        "A header to add to each request; repeat for more.", keyword="headers"
    )
    forward_secret: values.Secret = _setting(
        "Sign each request as a Standard Webhook.", keyword="secret"
    )
    forward_batch_events: values.Count = _setting(
        "Above 1: send JSON events together, as JSON Lines.", keyword="batch_events"
    )
    forward_batch_bytes: values.Size = _setting("One such batch's size.", keyword="batch_bytes")
    forward_reject_statuses: values.Statuses = _setting(
        "Replies that dead-letter an event.", keyword="reject_statuses"
    )
    forward_proxy: values.Url = _setting(
        "Send through this proxy: http(s)://user:password@host:port.", keyword="proxy"
    )


class Settings(
    HttpSinkSection,
    ForwardSection,
    DownstreamSection,
    HttpSection,
    AccessSection,
    ListenSection,
    RetentionSection,
    LimitsSection,
    DurabilitySection,
    FileSection,
):
    """All sections in one flat namespace, so that every command can share one file."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    def named(self, section: type[Section]) -> list[str]:
        return [name for name in section.model_fields if name in self.model_fields_set]

    def build(self, section: type[Section], **others: Any) -> Any:
        """The section's target, made from the settings that were named."""
        assert section.target
        names = {section.keyword(name): name for name in self.named(section)}
        keywords = {keyword: getattr(self, name) for keyword, name in names.items()}
        try:
            return pkgutil.resolve_name(section.target)(**keywords, **others)
        except InvalidRequest as error:
            # The target complains of its keyword, which the user has never seen.
            subject, space, rest = error.detail.partition(" ")
            raise InvalidRequest(names.get(subject, subject) + space + rest) from None
