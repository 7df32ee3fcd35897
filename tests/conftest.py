import pytest

from tests.support import FakeClock


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.db"


@pytest.fixture
def clock():
    return FakeClock()
