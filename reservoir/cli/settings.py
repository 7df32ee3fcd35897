"""Every setting of `reservoir`: `max_keys` is also --max-keys and RESERVOIR_MAX_KEYS."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from reservoir import Reservoir
from reservoir.cli.kit import values
from reservoir.cli.kit.logs import LogSection
from reservoir.cli.kit.sections import Given, Section, Setting, secret
from reservoir.cli.kit.values import COUNT, DURATION, NAME, NAMES, PATH, SIZE, SWITCH, URL
from reservoir.model.errors import InvalidRequest
from reservoir.model.streams import DEFAULT, DETACHED, StreamChange, checked_name
from reservoir.senders.door import ALGORITHMS, Door
from reservoir.senders.table import SENDERS

STREAM = values.ValueType("NAME", "a stream's name", lambda text: checked_name(text.lower()))


class FileSection(Section):
    db = Setting(PATH, "The reservoir's file.")


class DurabilitySection(Section):
    durability = Setting(
        values.choice("full", "process"),
        "full survives a power cut; process survives only a crash.",
        default="full",
    )


class LimitsSection(Section):
    title = "Limits (stored in the file; defaults are for a new one)"
    target = "reservoir:Limits"

    max_event_bytes = Setting(SIZE.or_off(), "One event's size.")
    max_pending_rows = Setting(COUNT.or_off(), "Events pending or replaying; 0 refuses all.")
    max_pending_bytes = Setting(SIZE.or_off(), "The sum of their sizes.")
    resume_ratio = Setting(
        values.NUMBER, "Below 1: after a quota refusal, stay shut until usage falls to this share."
    )
    max_dead_letter_rows = Setting(COUNT.or_off(), "Refuse events past this many dead letters.")
    max_dead_letter_bytes = Setting(SIZE.or_off(), "The same limit, by size.")
    reserve_bytes = Setting(SIZE.or_off(), "Shut when free disk falls to this.")
    resume_bytes = Setting(
        SIZE.or_off(), "Reopen when free disk reaches this; off means 1.25 times the reserve."
    )
    unknown_disk = Setting(
        values.choice("allow", "refuse"), "What to do when free disk cannot be read."
    )
    min_share = Setting(
        values.NUMBER.or_off(),
        "A stream's floor, as a share; off is 0.2 divided among all.",
    )


class CompressionSection(Section):
    title = LimitsSection.title

    compression = Setting(
        values.choice("zstd", "off"),
        "How bodies are stored; sizes count uncompressed.",
        default="zstd",
    )


class RetentionSection(Section):
    title = "Retention (stored in the file; off is for ever)"
    target = "reservoir:Retention"

    pending_retention = Setting(
        DURATION.or_off(), "Age at which a pending event becomes a dead letter.", keyword="pending"
    )
    delivered_retention = Setting(
        DURATION.or_off(), "How long acknowledged events are kept.", keyword="delivered"
    )
    dead_letter_retention = Setting(
        DURATION.or_off(), "How long dead letters are kept.", keyword="dead_letter"
    )
    keys_retention = Setting(
        DURATION.or_off(), "How long idempotency keys are remembered.", keyword="keys"
    )
    max_delivered_bytes = Setting(SIZE.or_off(), "Acknowledged events kept, by their size.")
    max_keys = Setting(COUNT.or_off(), "Idempotency keys remembered.")


class ListenSection(Section):
    title = "Listening"

    host = Setting(NAME, "The address to listen on.", default="127.0.0.1")
    port = Setting(values.PORT, "The port; 0 takes a free one.", default=8470)
    tls_cert = Setting(PATH, "Serve HTTPS with this PEM certificate chain.")
    tls_key = Setting(PATH, "The certificate's private key.")


class AccessSection(Section):
    title = "Access (other users can read flags: put secrets in files or the environment)"
    target = "reservoir.http:Access"

    ingest_token = secret("The bearer token for posting events.")
    consume_token = secret("The bearer token for claiming and settling.")
    operate_token = secret("The bearer token for every route.")
    scrape_token = secret("The bearer token for /metrics alone.")
    allowed_hosts = Setting(NAMES, "Host names under which routes without a token answer.")
    allow_unprotected = Setting(SWITCH, "Serve other hosts and proxies without tokens.")


class HttpSection(Section):
    title = "Requests"
    target = "reservoir.http:HttpSettings"

    github_secret = secret("Admit events that GitHub signed with this.")
    webhook_secret = secret("Admit Standard Webhooks signed with this.")
    keep_headers = Setting(NAMES, "Request headers to store; * is a wildcard.")
    key_header = Setting(NAME, "The header that holds the idempotency key.")
    max_batch_bytes = Setting(SIZE, "One batch's size.")
    max_batch_events = Setting(COUNT, "Events in one batch.")
    max_in_flight_bytes = Setting(SIZE, "Bodies held in memory at once.")
    read_timeout = Setting(DURATION, "How long a client may stall.")
    keep_alive = Setting(DURATION, "How long an idle connection stays open.")


class DownstreamSection(Section):
    title = "Forwarding"

    forward_to = secret("Deliver to http(s)://... or nats://host:port/subject.", URL.or_off())


class ForwardSection(Section):
    title = "Forwarding"
    target = "reservoir.forward:ForwardSettings"
    prefix = "forward_"

    forward_concurrency = Setting(COUNT, "Sends at once.")
    forward_rate = Setting(values.NUMBER.or_off(), "Sends per second.", keyword="rate_per_second")
    forward_ordered = Setting(SWITCH, "Keep strict order: a failing event blocks the rest.")
    forward_timeout = Setting(DURATION, "How long one send may take.")
    forward_lease = Setting(DURATION, "How long events stay claimed after a crash.")
    forward_backoff = Setting(DURATION, "The first wait after a failure; it doubles.")
    forward_max_backoff = Setting(DURATION, "The longest wait after a failure.")
    forward_max_retry_after = Setting(DURATION, "The longest Retry-After that is obeyed.")
    forward_max_rejections = Setting(
        COUNT.or_off(), "Treat more rejections than this in a row as an outage."
    )
    forward_max_strikes = Setting(
        COUNT.or_off(), "Dead-letter an event that fails this often while others succeed."
    )
    forward_suspect_time = Setting(
        DURATION, "How long a failing event may still recover.", keyword="suspect_seconds"
    )
    forward_max_failures = Setting(
        COUNT.or_off(), "Dead-letter an event that fails this often, whatever others do."
    )
    forward_max_lapses = Setting(
        COUNT.or_off(), "Dead-letter an event that causes this many crashes."
    )


class HttpSinkSection(Section):
    title = "Forwarding over HTTP"
    target = "reservoir.forward:HttpSink"
    prefix = "forward_"

    forward_headers = secret("A header to add to each request; repeat for more.", values.HEADERS)
    forward_secret = secret("Sign each request as a Standard Webhook.")
    forward_batch_events = Setting(COUNT, "Above 1: send JSON events together, as JSON Lines.")
    forward_batch_bytes = Setting(SIZE, "One forwarded batch's size.")
    forward_reject_statuses = Setting(values.STATUSES, "Replies that dead-letter an event.")
    forward_proxy = secret(
        "Send through this proxy: http(s)://user:password@host:port.", URL.or_off()
    )


class DoorSection(Section):
    target = "reservoir.http:Door"

    sender = Setting(values.choice(*SENDERS), "Take this sender's requests at /in/NAME.")
    secrets = secret("Any one admits. The first signs on the way out.", values.SECRETS)
    paths = Setting(NAMES, "The paths below the door that are taken too.")
    key_header = Setting(NAME, "The header that holds the idempotency key.")
    key_field = Setting(NAME, "The form's field, or the dotted path in JSON, that holds it.")
    reply_status = Setting(COUNT, "The status that says accepted.")
    reply_body = Setting(values.VERBATIM, "The body of that reply.")
    public_url = secret("twilio: the door's URL, as Twilio calls it.", URL)
    token_header = Setting(NAME, "token: a further header that may hold it.")
    signature_header = Setting(NAME, "hmac: the header that holds the signature.")
    signature_algorithm = Setting(values.choice(*ALGORITHMS), "hmac: its hash.")
    signature_encoding = Setting(values.choice("hex", "base64"), "hmac: how it is spelt.")
    signature_prefix = Setting(values.VERBATIM, "hmac: what stands before it.")


class StreamSettings(
    DoorSection,
    LimitsSection,
    CompressionSection,
    RetentionSection,
    DownstreamSection,
    ForwardSection,
    HttpSinkSection,
):
    """What may stand under `[streams.NAME]`."""

    copy_of = Setting(STREAM, "Get every event that this other stream admits; off detaches.")

    def door(self) -> Door | None:
        if not self.sender:
            if named := self.named(DoorSection):
                raise click.UsageError(f"{named[0]} needs sender")
            return None
        if self.copy_of not in (None, DETACHED):
            raise click.UsageError("a copy gets its original's events, so it can have no sender")
        door: Door = self.build(DoorSection)
        return door

    def change(self) -> StreamChange:
        usual = SENDERS[self.sender].usual_settings() if self.sender else None
        return StreamChange(**_stored(self), copy_of=self.copy_of, usual=usual)


@contextmanager
def blaming(stream: str) -> Iterator[None]:
    """Names the stream in an error about its settings."""
    prefix = "" if stream == DEFAULT else f"stream {stream}: "
    try:
        yield
    except InvalidRequest as error:
        raise click.UsageError(prefix + error.detail) from None
    except click.UsageError as error:
        raise click.UsageError(prefix + error.message) from None


class CliSettings(
    FileSection,
    LogSection,
    ListenSection,
    DurabilitySection,
    LimitsSection,
    CompressionSection,
    RetentionSection,
    AccessSection,
    HttpSection,
    DownstreamSection,
    ForwardSection,
    HttpSinkSection,
):
    """All sections in one flat namespace, so that every command can share one settings file."""

    # `load_settings` sets these two.
    reread: Callable[[], "CliSettings"]  # the same flags, and the file as it is now
    blank_file: Path | None  # the settings file, if it has not even a comment in it

    def __init__(self, given: Mapping[str, Given], streams: Mapping[str, StreamSettings]) -> None:
        super().__init__(given)
        self.streams = streams  # `default` is always among them

    def stream_changes(self) -> dict[str, StreamChange]:
        changes = {}
        for name, own in self.streams.items():
            with blaming(name):
                changes[name] = own.change()
        return changes

    def path(self) -> Path:
        if self.db is None:
            raise click.UsageError("name the reservoir's file with --db, RESERVOIR_DB or --config")
        return Path(self.db)

    def stored(self) -> dict[str, Any]:
        """The keywords of `Reservoir.set_limits`."""
        return _stored(self)

    def ingress_keywords(self) -> dict[str, Any]:
        """The keywords with which `append` and `serve` open the file, and so configure it."""
        return self.stored() | {"durability": self.durability}

    def open_read_only(self) -> Reservoir:
        return Reservoir.open(self.path(), create=False, read_only=True)

    def open_to_change(self) -> Reservoir:
        """The file keeps its own limits and retention, whatever these settings say."""
        return Reservoir.open(self.path(), create=False, auto_maintain=False)


def _stored(settings: CliSettings | StreamSettings) -> dict[str, Any]:
    return {
        "limits": settings.build(LimitsSection),
        "retention": settings.build(RetentionSection),
        "compression": settings.compression if settings.named(CompressionSection) else None,
    }
