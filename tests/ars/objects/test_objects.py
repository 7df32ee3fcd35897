"""One suite for every object store: a directory, and a real MinIO."""

import io
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import ObjectMissing, ObjectsUnreachable
from ars_adapter.objects import open_objects
from tests.ars.harness import on_both_backends, refused


@pytest.fixture
def store(bucket):
    with alarm_path():
        bucket.real.prepare()
        yield bucket.real


@pytest.fixture(params=["directory", "s3"])
def absent(request, tmp_path):
    """A store whose directory or bucket does not exist."""
    if request.param == "s3":
        request.getfixturevalue("s3_url")
    with alarm_path():
        yield open_objects("s3://no-such-bucket" if request.param == "s3" else tmp_path / "absent")


def get(store, key):
    return b"".join(store.read(key))


@on_both_backends
@pytest.mark.parametrize("size", [0, 1, 3_000_001])
@pytest.mark.parametrize("wrap", [bytes, io.BytesIO])
def test_an_object_comes_back_as_it_was_stored(store, size, wrap):
    data = os.urandom(size)
    assert store.create("a/b/c", wrap(data))
    assert get(store, "a/b/c") == data


@on_both_backends
def test_a_large_object_is_read_in_pieces(store):
    store.create("a/large", bytes(8_000_000))
    assert max(map(len, store.read("a/large"))) < 4_000_000


@on_both_backends
def test_an_object_is_never_replaced(store):
    store.create("a/key", b"first")
    assert not store.create("a/key", b"second")
    assert get(store, "a/key") == b"first"


@on_both_backends
def test_an_object_that_exists_is_not_taken_for_an_outage(store):
    # MinIO drops the connection after each refusal, and the next request may already be on it.
    assert [store.create("a/key", b"data") for _ in range(100)] == [True] + [False] * 99


@on_both_backends
def test_of_rivals_for_one_key_exactly_one_wins(store):
    with ThreadPoolExecutor(8) as pool:
        rivals = [
            pool.submit(copy_context().run, store.create, "a/key", b"%d" % n) for n in range(8)
        ]
    [winner] = [n for n, rival in enumerate(rivals) if rival.result()]
    assert get(store, "a/key") == b"%d" % winner


@on_both_backends
def test_a_missing_object_is_named(store):
    with pytest.raises(ObjectMissing, match="a/nothing is missing"):
        get(store, "a/nothing")


@on_both_backends
def test_a_listing_has_what_is_under_its_prefix_and_nothing_beside_it(store):
    for key in ("x/acme/1", "x/acme/deep/2", "x/acme/3", "x/acme-2/1", "y/acme/1"):
        store.create(key, b"")
    assert sorted(store.keys("x/acme/")) == ["x/acme/1", "x/acme/3", "x/acme/deep/2"]
    assert sorted(store.keys("x/acme/", after="x/acme/1")) == ["x/acme/3", "x/acme/deep/2"]
    assert list(store.keys("x/nobody/")) == []


@on_both_backends
def test_deleting_is_safe_to_repeat_and_frees_the_key(store):
    store.create("a/key", b"first")
    store.delete("a/key")
    store.delete("a/key")
    assert list(store.keys("a/")) == []
    assert store.create("a/key", b"second")


@pytest.mark.parametrize(
    "use",
    [
        lambda store: get(store, "a/key"),
        lambda store: list(store.keys("a/")),
        lambda store: store.create("a/key", b""),
    ],
    ids=["read", "keys", "create"],
)
def test_an_absent_bucket_is_an_error_and_not_an_empty_store(absent, use):
    with pytest.raises(ObjectsUnreachable):
        use(absent)


def test_a_file_is_synced_before_it_has_its_name_and_its_folder_after(store, location, monkeypatch):
    store.create("a/earlier", b"")
    synced = []

    def note(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        synced.append(("folder" if is_folder else "file", (location / "a/key").exists()))

    monkeypatch.setattr("reservoir.files.sync", note)
    store.create("a/key", b"data")
    assert synced == [("file", False), ("folder", True)]


def test_a_failed_sync_leaves_no_object(store, location, monkeypatch):
    store.create("a/earlier", b"")

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("reservoir.files.sync", fail)
    with pytest.raises(ObjectsUnreachable, match="No space left"):
        store.create("a/key", b"data")
    assert [path.name for path in location.rglob("*") if path.is_file()] == ["earlier"]


def test_a_file_url_and_a_path_name_the_same_directory(tmp_path):
    folder = tmp_path / "my backups"
    with alarm_path():
        open_objects(folder.as_uri()).prepare()
        open_objects(str(folder)).create("a/key", b"data")
    assert get(open_objects(folder.as_uri()), "a/key") == b"data"


@pytest.mark.parametrize(
    "location",
    [
        *("", 7, "gs://b", "s3://", "file://relative/path", "s3://b?x=1", "s3://id:hunter2@b"),
        *("a\0b", "s3:/b/hunter2", "s3://hunter2 b", "s3://b/hunter2//a", "s3://b/../hunter2"),
    ],
)
def test_a_bad_location_is_refused_without_being_quoted(location):
    with refused("invalid_request", "objects must be") as caught:
        open_objects(location)
    assert "hunter2" not in str(caught.value)


def test_a_bucket_without_keys_is_refused_before_anything_is_asked(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with refused("invalid_request", "AWS_SECRET_ACCESS_KEY"):
        open_objects(s3_url)


def test_a_wrong_secret_is_an_outage_whose_message_does_not_hold_it(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
    with pytest.raises(ObjectsUnreachable, match="SignatureDoesNotMatch") as caught:
        get(open_objects(s3_url), "a/key")
    assert "hunter2" not in str(caught.value)


def test_an_endpoint_that_is_down_is_an_outage(s3_url, monkeypatch):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # Ours, and never listening.
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{held.getsockname()[1]}")
        with pytest.raises(ObjectsUnreachable):
            get(open_objects(s3_url), "a/key")


def test_a_plain_http_endpoint_says_which_setting_allows_it(s3_url, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with refused("invalid_request", "AWS_ALLOW_HTTP"):
        open_objects(s3_url)
