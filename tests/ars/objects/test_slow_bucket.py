"""A bucket behind a link that is slow, or that falls silent."""

import pytest

from ars_adapter.model.enforcers import alarm_path
from ars_adapter.objects import open_objects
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
