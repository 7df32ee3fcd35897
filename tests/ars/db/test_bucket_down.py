"""While the bucket is down, reads give what the database has and say what is left out."""

import pytest

from tests.ars.harness import BY, DAY, check_in, finished_run, refused, whole_log

LARGE = "n" * 100_000


@pytest.fixture
def board(ars, bucket):
    """Items a and b have their notes in the bucket, and c in the outbox."""
    for id in "abc":
        ars.alarm()
        ars.board.upsert(id=id, title=id.upper(), notes=LARGE + id, provenance=BY)
    bucket.down = True
    bucket.calls.clear()
    return ars.board


@pytest.fixture
def rotated(ars, bucket, clock):
    """A session whose record and lease are only in the bucket."""
    session_id = check_in(ars, "login")["session_id"]
    ars.sessions.checkout(session_id=session_id, provenance=BY)
    clock.advance(31 * DAY)
    ars.alarm()
    bucket.down = True
    bucket.calls.clear()
    return session_id


def test_a_list_leaves_out_large_fields_and_tries_the_bucket_once(board, bucket):
    a, b, c = board.list()["items"]
    assert ("notes" in a, a["title"], c["notes"]) == (False, "A", LARGE + "c")
    assert "the bucket is down" in b["omitted"]["notes"]
    assert len(bucket.calls) == 1
    bucket.down = False
    assert board.list()["items"][0]["notes"] == LARGE + "a"


def test_an_export_marks_what_it_leaves_out(board):
    export = board.export()
    assert "| a | A |  |  | *omitted* |" in export["markdown"]
    assert list(export["omitted"]) == ["board_item/a/notes", "board_item/b/notes"]


def test_the_log_goes_on_past_a_prompt(ars, bucket):
    finished_run(ars)
    ars.alarm()
    bucket.down = True
    seeded, completed = whole_log(ars)
    assert (list(seeded["omitted"]), completed["data"]["status"]) == (["data"], "succeeded")


def test_a_live_lease_is_listed_without_the_rotated_ones(ars, bucket, rotated):
    lease_id = check_in(ars, "login")["lease_id"]
    page = ars.leases.list(item_id="login")
    assert [lease["lease_id"] for lease in page["items"]] == [lease_id]
    assert "the bucket is down" in page["omitted"]["rotated"]
    bucket.down = False
    page = ars.leases.list(item_id="login")
    assert (len(page["items"]), "omitted" in page) == (2, False)


def test_the_log_never_skips_entries_that_it_cannot_reach(ars, rotated):
    check_in(ars)
    with refused("storage_io", "rotated log_entries"):
        ars.log.read()


def test_a_write_about_a_rotated_record_is_answered_without_the_bucket(ars, bucket, rotated):
    with refused("conflict", "already over"):
        ars.board.claim_next(session_id=rotated, provenance=BY)
    assert bucket.calls == []
