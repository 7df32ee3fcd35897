"""Pausing ingress and delivery. How pauses combine is also in the model of `tests/faults`."""

import threading

from reservoir import CapacityRefused
from tests.support.checks import refused


def paused(buffer, flow):
    streams = buffer.snapshot().streams.values()
    return sorted(each.name for each in streams if getattr(each, f"{flow}_paused_at"))


def test_paused_ingress_refuses_with_its_reason_and_the_backlog_drains(opened, clock):
    buffer, peer = opened(), opened()
    buffer.append(b"x", key="k")
    peer.pause("ingress")
    since = clock.time()
    clock.advance(60)
    peer.pause("ingress")
    with refused("paused", CapacityRefused) as caught:
        buffer.append(b"y")
    assert caught.value.retryable
    with refused("paused"), buffer.transaction() as tx:
        tx.append(b"y")
    now = buffer.snapshot()
    assert (now.admitting, now.limiting, now.limiting_since) == (False, "paused", since)
    assert buffer.append(b"x", key="k").duplicate
    assert buffer.ack(buffer.claim()) == 1
    peer.resume("ingress")
    assert buffer.append(b"y").seq == 2


def test_paused_delivery_outlasts_a_restart_and_what_was_claimed_can_be_settled(opened):
    with opened() as buffer:
        buffer.append_many([b"1", b"2"])
        claimed = buffer.claim(1)
        buffer.pause("delivery")
    buffer = opened()
    buffer.append(b"3")
    assert (buffer.claim(), buffer.ack(claimed)) == ([], 1)


def test_a_waiting_claim_wakes_when_another_handle_resumes(opened):
    buffer, peer, claimed = opened(), opened(), []
    buffer.pause("delivery")
    buffer.append(b"x")
    waiter = threading.Thread(target=lambda: claimed.extend(buffer.claim(wait_seconds=30)))
    waiter.start()
    peer.resume("delivery")
    waiter.join()
    assert len(claimed) == 1


def test_a_pause_of_all_covers_later_streams_and_one_can_be_let_out(buffer):
    buffer.stream("a")
    buffer.pause("delivery")
    buffer.stream("later")
    buffer.resume("delivery", stream="a")
    assert paused(buffer, "delivery") == ["default", "later"]
    buffer.pause("delivery")
    assert paused(buffer, "delivery") == ["a", "default", "later"]
    buffer.resume("delivery")
    assert paused(buffer, "delivery") == paused(buffer, "ingress") == []


def test_a_copy_has_its_own_delivery_and_its_originals_ingress(buffer):
    buffer.stream("copy", copy_of="default")
    buffer.pause("delivery", stream="copy")
    buffer.pause("ingress", stream="default")
    assert (paused(buffer, "delivery"), paused(buffer, "ingress")) == (
        ["copy"],
        ["copy", "default"],
    )
    with refused("invalid_request"):
        buffer.resume("ingress", stream="copy")


def test_a_mistyped_pause_changes_nothing(buffer):
    with refused("invalid_request"):
        buffer.pause("deliver")
    with refused("not_found"):
        buffer.pause("delivery", stream="typo")
    assert paused(buffer, "delivery") == []
