"""Objects in S3, R2 or anything else that honours `If-None-Match` on a PUT."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from ars_adapter.model.enforcers import assert_mirror_off_path
from ars_adapter.model.errors import ObjectMissing, ObjectsUnreachable
from reservoir import InvalidRequest

_PIECE_BYTES = 1024 * 1024
_RESEND_PAUSES_SECONDS = (0.01, 0.05, 0.25)
_ROLE_OPT_IN = "ARS_INSTANCE_CREDENTIALS"
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")


class S3Store:
    """Configured by the usual `AWS_*` variables."""

    def __init__(self, bucket: str, prefix: str) -> None:
        has_keys = os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")
        # Without keys obstore would contact the cloud's metadata address without being asked.
        if not has_keys and not _is_on(_ROLE_OPT_IN):
            raise InvalidRequest(
                "s3:// objects need AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                f"or {_ROLE_OPT_IN}=true to use the role of the machine or container"
            )
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        # obstore itself would fail every call with no more than "builder error".
        if endpoint.lower().startswith("http://") and not _is_on("AWS_ALLOW_HTTP"):
            raise InvalidRequest("an http:// endpoint is not encrypted; set AWS_ALLOW_HTTP=true")
        # obstore's default retries last three minutes, too long for a tool that waits on a read.
        # A large upload needs a longer timeout, as the server is silent until it has all arrived.
        self._quick = _client(bucket, prefix, silence=timedelta(seconds=5))
        self._patient = _client(bucket, prefix, silence=timedelta(minutes=10))

    def read(self, key: str) -> Iterator[bytes]:
        with _reaching(key):
            try:
                found = self._quick.get(key)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                raise ObjectMissing(key) from None
            for piece in found.stream(_PIECE_BYTES):
                yield bytes(piece)

    def keys(self, prefix: str, after: str = "") -> Iterator[str]:
        with _reaching(prefix):
            for page in self._quick.list(prefix, offset=after or None, chunk_size=1000):
                yield from (entry["path"] for entry in page)

    def create(self, key: str, data: bytes | IO[bytes]) -> bool:
        assert_mirror_off_path()
        # A conditional PUT is a single request, so streaming the file would save no memory.
        content = data if isinstance(data, bytes) else data.read()
        client = self._quick if len(content) < _PIECE_BYTES // 4 else self._patient
        with _reaching(key):
            try:
                _put_if_absent(client, key, content)
            except AlreadyExistsError:
                return False
        return True

    def delete(self, key: str) -> None:
        assert_mirror_off_path()
        with _reaching(key), suppress(FileNotFoundError):
            self._quick.delete(key)

    def prepare(self) -> None:
        """Do nothing: making a bucket is its owner's decision."""


def _put_if_absent(client: obstore.store.S3Store, key: str, content: bytes) -> None:
    # MinIO drops a connection without notice after refusing a conditional PUT, which cuts off the
    # next request. obstore resends every request but a conditional PUT. Resending that is safe
    # here, because a caller who finds the key taken reads the object back.
    for pause_seconds in (*_RESEND_PAUSES_SECONDS, None):
        try:
            client.put(key, content, mode="create")
            return
        except BaseError as error:
            if pause_seconds is None or "kind: Interrupted" not in str(error):
                raise
            time.sleep(pause_seconds)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


def _client(bucket: str, prefix: str, *, silence: timedelta) -> obstore.store.S3Store:
    try:
        return obstore.store.S3Store(
            bucket,
            prefix=prefix or None,
            client_options={
                # Options given here replace those that obstore read from the environment.
                "allow_http": _is_on("AWS_ALLOW_HTTP"),
                "connect_timeout": timedelta(seconds=2),
                "read_timeout": silence,
                "timeout": timedelta(minutes=30),
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=3)},
        )
    except (BaseError, ValueError) as error:
        raise InvalidRequest(f"objects or an AWS_* setting is wrong: {_cause(error)}") from None


@contextmanager
def _reaching(key: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise ObjectsUnreachable(key, _cause(error)) from None


def _cause(error: Exception) -> str:
    """Summarize the error without the server's reply, which can echo the key and signed headers."""
    text = str(error)
    summary = text.partition("\n")[0].partition("<")[0].rstrip(": ")
    code = _ERROR_CODE.search(text)
    return f"{summary} ({code[1]})" if code else summary
