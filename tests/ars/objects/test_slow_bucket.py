"""A bucket behind a link that is slow, or that falls silent."""

import math
import os

import pytest

from ars_adapter.model.enforcers import alarm_path
from ars_adapter.model.errors import ObjectsUnreachable
from ars_adapter.objects import open_objects
from ars_adapter.objects.parallel import in_parallel
from tests.ars.proxy import Proxy


@pytest.fixture
def proxy(minio, s3_url, monkeypatch):
    with Proxy(minio.environment["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def store(proxy, s3_url):
    with alarm_path():
        yield open_objects(s3_url)


def test_each_call_costs_one_request(store, proxy):
    assert store.create("a/key", bytes(3_000_000))
    assert not store.create("a/key", bytes(3_000_000))
    assert b"".join(store.read("a/key")) == bytes(3_000_000)
    assert list(store.keys("a/")) == ["a/key"]
    assert proxy.counts() == {"PUT": 2, "GET": 2}
    store.delete("a/key")
    assert len(proxy.requests) == 5


@pytest.fixture
def hasty(proxy, s3_url, monkeypatch, request):
    """A store that bears only a short silence."""
    monkeypatch.setattr("ars_adapter.objects.s3.SILENCE_SECONDS", getattr(request, "param", 0.25))
    with alarm_path():
        yield open_objects(s3_url)


def get(store, key):
    return b"".join(store.read(key))


@pytest.mark.parametrize(("at", "size"), [("upload", 2_000_000), ("reply", 10)])
def test_an_upload_that_falls_silent_is_sent_again(hasty, store, proxy, at, size):
    data = os.urandom(size)
    proxy.hang("PUT", at=at)
    hasty.create("a/key", data)
    assert get(store, "a/key") == data


def test_a_read_a_listing_and_a_removal_that_fall_silent_are_sent_again(hasty, store, proxy):
    store.create("a/key", b"data")
    proxy.hang()
    assert get(hasty, "a/key") == b"data"
    proxy.hang(at="download")
    assert list(hasty.keys("a/")) == ["a/key"]
    proxy.hang()
    hasty.delete("a/key")
    assert list(store.keys("a/")) == []


def test_a_download_goes_on_after_each_silence_for_as_long_as_it_gains(hasty, store, proxy):
    store.create("a/key", data := os.urandom(12_000_000))
    proxy.hang("GET", at="download", times=3)
    assert get(hasty, "a/key") == data


def test_a_download_never_joins_two_objects(hasty, store, proxy):
    store.create("a/key", bytes(3_000_000))
    proxy.hang("GET", at="download")
    pieces = hasty.read("a/key")
    next(pieces)
    store.delete("a/key")
    store.create("a/key", b"x" * 3_000_000)
    with pytest.raises(ObjectsUnreachable):
        list(pieces)


@pytest.mark.parametrize(
    ("use", "requests"),
    [
        (lambda store: get(store, "a/key"), {"GET": 3}),
        (lambda store: store.create("a/key", b"data"), {"PUT": 3}),
        (lambda store: store.create("a/key", bytes(3_000_000)), {"PUT": 1, "HEAD": 3}),
    ],
    ids=["read", "small upload", "large upload"],
)
@pytest.mark.parametrize("hasty", [0.07], indirect=True)
def test_a_bucket_that_never_answers_is_given_up_after_short_waits(hasty, proxy, use, requests):
    proxy.hang(times=math.inf)
    with pytest.raises(ObjectsUnreachable, match="no answer in time"):
        use(hasty)
    assert proxy.counts() == requests


def test_transfers_that_share_a_slow_link_outlast_many_silences(hasty, proxy):
    objects = {f"a/{number}": os.urandom(150_000) for number in range(8)}
    proxy.bytes_per_second = 2_000_000
    list(in_parallel(lambda key: hasty.create(key, objects[key]), objects))
    assert list(in_parallel(lambda key: get(hasty, key), objects)) == list(objects.values())
