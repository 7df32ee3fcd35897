"""Objects in S3, R2 or anything else that honours `If-None-Match` on a PUT.

A request that falls silent is sent again, and fails after its third silence. A download shows its
progress, so it may take any time, and goes on from where it stopped. An upload shows none: the
server says nothing until all of it has arrived, so a slow link looks like a dead one. Each attempt
therefore allows for a slower link than the last, and a long one begins only if the bucket answers.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, TYPE_CHECKING, NamedTuple, TypeVar

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from ars_adapter.model.enforcers import assert_mirror_off_path
from ars_adapter.model.errors import ObjectMissing, ObjectsUnreachable
from ars_adapter.objects.aws_settings import AwsSettings, refusal_of

if TYPE_CHECKING:
    from obstore import GetOptions

T = TypeVar("T")
Client = obstore.store.S3Store


class _Attempt(NamedTuple):
    silences: int  # the least that it waits, as a multiple of SILENCE_SECONDS
    bytes_per_silence: int  # the slowest upload that it waits for


SILENCE_SECONDS = 3.0
# These allow for links of 2 MiB, 256 KiB and 16 KiB a second.
_ATTEMPTS = (_Attempt(1, 6 * 2**20), _Attempt(1, 768 * 2**10), _Attempt(2, 48 * 2**10))
_PIECE_BYTES = 1024 * 1024
_RESEND_PAUSES_SECONDS = (0.01, 0.05, 0.25)
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")

# The size of each upload in flight. It is for the whole process, because all stores share one link.
_uploading: list[int] = []


class S3Store:
    """Configured by the usual `AWS_*` variables."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket, self._prefix = bucket, prefix
        self._settings = AwsSettings()
        self._clients: dict[int, Client] = {}
        try:
            self._client(1)
        except BaseException as error:
            if not _is_from_obstore(error):
                raise
            raise refusal_of(error) from None

    def read(self, key: str) -> Iterator[bytes]:
        options: GetOptions = {}
        received = 0

        def rest(client: Client) -> Iterator[bytes]:
            nonlocal received
            try:
                found = client.get(key, options=options)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                raise ObjectMissing(key) from None
            version = found.meta["e_tag"]
            for piece in found.stream(_PIECE_BYTES):
                received += len(piece)
                # An object that is replaced meanwhile must not be joined to the old one's start.
                options.update({"range": {"offset": received}, "if_match": version})
                yield bytes(piece)

        with self._reaching(key):
            yield from self._resuming(rest)

    def keys(self, prefix: str, after: str = "") -> Iterator[str]:
        # A listing may be unsorted, so after a silence it starts again and skips what it gave.
        given: set[str] = set()

        def rest(client: Client) -> Iterator[str]:
            for page in client.list(prefix, offset=after or None, chunk_size=1000):
                new = [entry["path"] for entry in page if entry["path"] not in given]
                given.update(new)
                yield from new

        with self._reaching(prefix):
            yield from self._resuming(rest)

    def create(self, key: str, data: bytes | IO[bytes]) -> bool:
        assert_mirror_off_path()
        # A conditional PUT is a single request, so streaming the file would save no memory.
        content = data if isinstance(data, bytes) else data.read()
        _uploading.append(len(content))
        try:
            with self._reaching(key):
                return self._upload(key, content)
        finally:
            _uploading.remove(len(content))

    def delete(self, key: str) -> None:
        assert_mirror_off_path()
        with self._reaching(key):
            self._asking(lambda client: client.delete(key))

    def prepare(self) -> None:
        """Do nothing: making a bucket is its owner's decision."""

    def _upload(self, key: str, content: bytes) -> bool:
        # Sending it again is safe, because a caller who finds the key taken reads the object back.
        for attempt in _ATTEMPTS:
            # Uploads share the link evenly, so this many bytes cross it before this one is through.
            ahead = sum(min(size, len(content)) for size in _uploading[:])
            silences = max(attempt.silences, math.ceil(ahead / attempt.bytes_per_silence))
            if silences > attempt.silences and attempt is not _ATTEMPTS[0]:
                # Before a long wait, see that the bucket answers at all. Ask about another key,
                # since the abandoned upload may still have this one locked.
                self._asking(lambda client: client.head(f"{key}.absent"))
            try:
                return _put_if_absent(self._client(silences), key, content)
            except BaseError as error:
                if attempt is _ATTEMPTS[-1] or not _is_silence(error):
                    raise
        raise AssertionError("the last attempt returns or raises")

    def _asking(self, request: Callable[[Client], object]) -> None:
        """Send a request to which "no such key" is as good an answer as any."""
        with suppress(FileNotFoundError):
            list(self._resuming(lambda client: iter([request(client)])))

    def _resuming(self, rest: Callable[[Client], Iterator[T]]) -> Iterator[T]:
        """Call `rest` again after each silence, until too many come with nothing between them."""
        failures = 0
        while True:
            try:
                for item in rest(self._client(_ATTEMPTS[failures].silences)):
                    failures = 0
                    yield item
                return
            except BaseError as error:
                failures += 1
                if failures == len(_ATTEMPTS) or not _is_silence(error):
                    raise

    def _client(self, silences: int) -> Client:
        """A client that waits at least this long. obstore has no timeout for a single request."""
        silences = 1 << (silences - 1).bit_length()  # Powers of two keep the clients few.
        if silences not in self._clients:
            patience = timedelta(seconds=silences * SILENCE_SECONDS)
            self._clients[silences] = Client(
                self._bucket,
                prefix=self._prefix or None,
                client_options={
                    # Options given here replace those that obstore read from the environment.
                    "allow_http": self._settings.allow_http,
                    "connect_timeout": timedelta(seconds=2),
                    "read_timeout": patience,
                    "timeout": patience + timedelta(minutes=30),
                },
                # These are for replies such as 503, and are over before a silence has ended.
                retry_config={
                    "max_retries": 2,
                    "retry_timeout": timedelta(seconds=SILENCE_SECONDS),
                },
                **self._settings.config,
            )
        return self._clients[silences]

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not _is_from_obstore(error):
                raise
            raise ObjectsUnreachable(key, self._settings.without_secrets(_cause(error))) from None


def _put_if_absent(client: Client, key: str, content: bytes) -> bool:
    # MinIO drops a connection without notice after refusing a conditional PUT, which cuts off the
    # next request. obstore resends every request but a conditional PUT.
    pauses_seconds = list(_RESEND_PAUSES_SECONDS)
    while True:
        try:
            client.put(key, content, mode="create")
            return True
        except AlreadyExistsError:
            return False
        except BaseError as error:
            if not pauses_seconds or "kind: Interrupted" not in str(error):
                raise
            time.sleep(pauses_seconds.pop(0))


def _is_from_obstore(error: BaseException) -> bool:
    # A panic of its Rust code is no `Exception`, and its class cannot be imported.
    is_panic = type(error).__name__ == "PanicException"
    return is_panic or type(error) is ValueError or isinstance(error, BaseError | OSError)


def _is_silence(error: BaseException) -> bool:
    return "kind: Timeout" in str(error)


def _cause(error: BaseException) -> str:
    """Summarize the error without the server's reply, which can echo the key and signed headers."""
    text = str(error)
    summary = text.partition("\n")[0].partition("<")[0].rstrip(": ")
    if _is_silence(error):
        return f"no answer in time: {summary}"
    code = _ERROR_CODE.search(text)
    return f"{summary} ({code[1]})" if code else summary
