from contextlib import contextmanager

import pytest

from reservoir import ReservoirError


@contextmanager
def refused(reason, kind=ReservoirError):
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.reason == reason


def seqs(items):
    return [item.seq for item in items]


def bodies(buffer, state=None):
    return [event.body for event in buffer.events(state=state, limit=1_000_000)]


def maintained(buffer):
    while buffer.maintain():
        pass
    return buffer.snapshot()
