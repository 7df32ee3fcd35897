"""Two copies of one database: the second to write is fenced, and no restore mixes the two."""

import shutil

import pytest

from tests.ars.harness import DAY, contents, fill_log, on_both_backends, populate, refused


@pytest.fixture
def twins(open_store, tmp_path):
    """Both are running, and each has been through an alarm that found nothing amiss."""
    with open_store() as first:
        populate(first)
        first.alarm()
        fill_log(first, 1, "shared, and not yet mirrored")
    shutil.copy(tmp_path / "data/acme.db", tmp_path / "data/twin.db")
    twins = open_store(), open_store("twin")
    for twin in twins:
        twin.alarm()
    return twins


@on_both_backends
@pytest.mark.parametrize("entries", [0, 2, 3, 6])
def test_the_second_writer_is_fenced_and_keeps_its_writes(twins, restored, entries):
    first, second = twins
    fill_log(first, 3, "first")
    fill_log(second, entries, "second")
    first.alarm()
    for _ in range(2):
        with refused("conflict", "two copies"):
            second.alarm()
    with refused("conflict", "two copies"):
        fill_log(second, 1)
    assert [one["row"]["data"] for one in second.unmirrored()] == ['"second"'] * entries
    assert contents(restored(copy=True)) == contents(first)


def test_a_copy_that_slept_through_a_collection_is_fenced_too(twins, bucket, clock):
    first, second = twins
    fill_log(first, 1, "first")
    for _ in range(2):
        clock.advance(DAY)
        first.alarm()
    assert bucket.listed("changes/") == []
    fill_log(second, 1, "second")
    with refused("conflict", "two copies"):
        second.alarm()
    assert first.verify().problems == []


def test_a_hand_over_by_one_copy_stops_the_other(twins):
    twins[0].hand_over()
    with refused("conflict", "handed over"):
        twins[1].alarm()


def test_a_restore_refuses_to_splice_even_if_the_objects_let_both_write(twins, bucket, restored):
    first, second = twins
    fill_log(first, 2, "first")
    first.alarm()
    bucket.lose(bucket.listed("changes/")[-1])
    fill_log(second, 2, "second")
    second.alarm()
    fill_log(first, 1, "first")
    first.alarm()
    with refused("storage_corrupt", "two copies of the database wrote"):
        restored()
    assert contents(restored(second.status().watermark)) == contents(second)
