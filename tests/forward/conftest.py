import pytest

from reservoir import AsyncReservoir
from tests.forward.harness import Downstream


@pytest.fixture
async def open_buffer(tmp_path):
    opened = []

    async def open_buffer(**options):
        opened.append(await AsyncReservoir.open(tmp_path / "events.db", **options))
        return opened[-1]

    yield open_buffer
    for buffer in opened:
        await buffer.close()


@pytest.fixture
async def buffer(open_buffer):
    return await open_buffer()


@pytest.fixture
async def downstream():
    downstream = Downstream()
    await downstream.start()
    yield downstream
    await downstream.stop()
