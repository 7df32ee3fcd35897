"""Checking the `AWS_*` variables at start.

obstore reads them itself and checks few: with a bad one it builds a client, which then panics at
every request. No value is ever quoted here, since a secret may have been pasted into any of them.
"""

import os
import re
from typing import Any
from urllib.parse import urlsplit

from reservoir import InvalidRequest

_ROLE_OPT_IN = "ARS_INSTANCE_CREDENTIALS"
# By obstore's name for the setting. Of several variables, the first that is set counts.
_VARIABLES = {
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN", "AWS_TOKEN"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "sse_kms_key_id": ("AWS_SSE_KMS_KEY_ID",),
}
_SECRETS = ("secret_access_key", "session_token")
_URL = re.compile(
    r"https?://([\w-]+(\.[\w-]+)*\.?|\[[0-9a-f:.]+\])(:\d+)?(/[\w.~%:=+/-]*)?", re.IGNORECASE
)


class AwsSettings:
    """The variables as they are now. Raises `InvalidRequest`, naming the one that is wrong."""

    def __init__(self) -> None:
        self.allow_http = _is_on("AWS_ALLOW_HTTP")
        self.config: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        for setting, names in _VARIABLES.items():
            if name := next((name for name in names if name in os.environ), None):
                self._names[setting], self.config[setting] = name, os.environ[name]
                self._check_text(setting)
        self._check_keys()
        self._check_region()
        if "endpoint" in self.config:
            self._check_endpoint()
        if os.environ.get("AWS_CONDITIONAL_PUT", "").strip() == "disabled":
            raise InvalidRequest("AWS_CONDITIONAL_PUT may not be disabled: fencing depends on it")

    def without_secrets(self, text: str) -> str:
        for setting in _SECRETS:
            if secret := self.config.get(setting):
                text = text.replace(secret, f"${self._names[setting]}")
        return text

    def _require(self, holds: object, setting: str, problem: str) -> None:
        if not holds:
            raise InvalidRequest(f"{self._names[setting]} {problem}")

    def _check_text(self, setting: str) -> None:
        value = self.config[setting]
        is_clean = value.isprintable() and value == value.strip()
        self._require(is_clean, setting, "has a line end, a stray space or an invisible character")
        self._require(not re.fullmatch(r"""(["']).*\1""", value), setting, "has quotes around it")
        # The secret key is only hashed. The others are sent in a header or a URL.
        if setting != "secret_access_key":
            self._require(value.isascii(), setting, "has a character that is not ASCII")

    def _check_keys(self) -> None:
        has_keys = self.config.get("access_key_id") and self.config.get("secret_access_key")
        # Without keys obstore would contact the cloud's metadata address without being asked.
        if not has_keys and not _is_on(_ROLE_OPT_IN):
            raise InvalidRequest(
                "s3:// objects need AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                f"or {_ROLE_OPT_IN}=true to use the role of the machine or container"
            )

    def _check_region(self) -> None:
        if (region := self.config.get("region")) is None:
            return
        usage = "must be the name of a region, such as us-east-1"
        self._require(re.fullmatch(r"[\w.-]*", region), "region", usage)
        if "endpoint" not in self.config:  # Then the region is a part of AWS's host name.
            usage += ", unless AWS_ENDPOINT_URL names another provider than AWS"
            self._require(region not in ("", "auto"), "region", usage)

    def _check_endpoint(self) -> None:
        endpoint = self.config["endpoint"]
        self._require(endpoint, "endpoint", "is empty: unset it to use AWS")
        usage = "must be https://host or https://host:port, with no user, password, '?' or '#'"
        self._require(_is_url(endpoint), "endpoint", usage)
        # obstore itself would fail every call with no more than "builder error".
        is_allowed = self.allow_http or endpoint.lower().startswith("https://")
        self._require(is_allowed, "endpoint", "is not encrypted; set AWS_ALLOW_HTTP=true")


def refusal_of(error: BaseException) -> InvalidRequest:
    """Why obstore would not build a client. Its own message quotes the value, without the name."""
    said = str(error).partition("\n")[0]
    names = sorted(name for name in os.environ if name.startswith("AWS_"))
    blamed = [
        name
        for name in names
        if re.search(rf"""(["'`]|: ){re.escape(os.environ[name])}(["'`.]|$)""", said)
    ]
    return InvalidRequest(f"{' or '.join(blamed or names)} has a value that cannot be used")


def _is_url(text: str) -> bool:
    try:
        return bool(_URL.fullmatch(text)) and urlsplit(text).port != 0
    except ValueError:
        return False


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")
