"""The turn, apart from any storage."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reservoir import StorageFailed
from reservoir.engine.turn import GroupCommit
from tests.support.server import wait_for


def waiting(group, count):
    wait_for(lambda: len(group._line) == count + 1, "the callers to queue")


def test_ctrl_c_in_a_caller_whose_request_is_being_committed_costs_no_other_its_outcome():
    interrupted = threading.Event()

    def commit(requests):
        if "main" in requests:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert interrupted.wait(30)
        return [request.upper() for request in requests]

    def hold_until_all_wait():
        with group.turn():
            waiting(group, 3)

    def submit_as(number, request):
        wait_for(lambda: group._line, "the turn to be held")
        waiting(group, number)
        return group.submit([request])

    group = GroupCommit(commit)
    with ThreadPoolExecutor() as threads:
        threads.submit(hold_until_all_wait)
        others = [threads.submit(submit_as, 0, "leader"), threads.submit(submit_as, 2, "last")]
        wait_for(lambda: len(group._line) > 1, "the leader to queue")
        with pytest.raises(KeyboardInterrupt):
            group.submit(["main"])
        interrupted.set()
        assert [other.result(30) for other in others] == [["LEADER"], ["LAST"]]
    assert group.submit(["later"]) == ["LATER"]


def test_a_leader_that_dies_leaves_its_followers_in_doubt_and_commits_nothing_twice():
    groups = []

    def commit(requests):
        groups.append(requests)
        raise SystemExit

    group = GroupCommit(commit)
    with ThreadPoolExecutor() as threads:
        with group.turn():
            leader = threads.submit(group.submit, ["leader"])
            waiting(group, 1)
            follower = threads.submit(group.submit, ["follower"])
            waiting(group, 2)
        assert isinstance(leader.exception(30), SystemExit)
        with pytest.raises(StorageFailed, match="outcome_unknown"):
            follower.result(30)
    assert groups == [["leader", "follower"]]
