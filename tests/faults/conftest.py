import pytest

from tests.faults.disk import Disk
from tests.support import FakeClock


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path.resolve()) as disk:
        yield disk


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.db"
