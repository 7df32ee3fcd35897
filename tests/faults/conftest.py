import pytest

from tests.faults.disk import Disk


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path.resolve()) as disk:
        yield disk
