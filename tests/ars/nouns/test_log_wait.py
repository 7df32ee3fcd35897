"""Waiting for the log's next entry."""

import threading
import time

import pytest

from reservoir import ReservoirClosed
from tests.ars.harness import BY, fill_log, refused


@pytest.fixture
def soon():
    timers = []

    def soon(action):
        timers.append(threading.Timer(0.05, action))
        timers[-1].start()

    yield soon
    for timer in timers:
        timer.join()


def test_a_write_wakes_a_waiting_reader(ars, soon, monkeypatch):
    monkeypatch.setattr("ars_adapter.nouns.log._LOOK_AGAIN_SECONDS", 60)
    fill_log(ars, 1)
    soon(lambda: ars.log.append(type="t", data=1, provenance=BY))
    start = time.monotonic()
    assert ars.log.read(after_seq=1, wait_seconds=30)["next_after_seq"] == 2
    assert time.monotonic() - start < 30


def test_a_reader_notices_another_handles_write(ars, open_store, soon):
    other = open_store()
    soon(lambda: fill_log(other, 1))
    assert ars.log.read(wait_seconds=30)["next_after_seq"] == 1


def test_a_wait_ends_with_an_empty_page(ars):
    start = time.monotonic()
    assert ars.log.read(wait_seconds=0.05) == {"entries": [], "next_after_seq": 0}
    assert time.monotonic() - start >= 0.05


def test_closing_the_store_ends_a_wait(ars, soon):
    soon(ars.close)
    with pytest.raises(ReservoirClosed):
        ars.log.read(wait_seconds=30)


@pytest.mark.parametrize("seconds", [-1, 60.1, "1", None])
def test_a_wait_is_at_most_a_minute(ars, seconds):
    with refused("invalid_request", "wait_seconds: "):
        ars.log.read(wait_seconds=seconds)
