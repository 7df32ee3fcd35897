from itertools import count, cycle, pairwise
from random import Random

import pytest

from reservoir.forward.rules.pace import PaceState
from reservoir.forward.sinks.base import Failure, FailureKind
from tests.forward.rules.simulation import DROPPED, FAILED, REFUSED, REJECTED, Crash, Simulation

HOUR = 3600
SEEDS = range(10)


def failing(bad, failure=FAILED):
    return lambda seqs, now: failure if any(seq in bad for seq in seqs) else None


def down(start, end, failure=FAILED):
    return lambda seqs, now: failure if start <= now < end else None


def healthy(seqs, now):
    return None


# An outage blames no event


@pytest.mark.parametrize("failure", [REFUSED, FAILED, DROPPED])
@pytest.mark.parametrize("events", [1, 3, 300])
def test_an_outage_of_hours_dead_letters_nothing(failure, events):
    run = Simulation(down(0, 6 * HOUR, failure)).append(events).run(6 * HOUR + 61)
    assert (len(run.delivered), run.dead) == (events, {})


@pytest.mark.parametrize("failure", [REFUSED, FAILED, DROPPED])
def test_an_outage_that_begins_in_full_flow_is_only_probed(failure):
    run = Simulation(down(0.1, HOUR, failure)).append(1000).run(HOUR + 70)
    during = [at for at, _ in run.sends if 0.1 <= at < HOUR]
    assert len(during) < 30 + HOUR / 15
    assert all(15 <= later - at <= 30.1 for at, later in pairwise(during[-20:]))
    assert (len(run.delivered), run.dead) == (1000, {})


def test_nothing_is_held_while_backing_off():
    run = Simulation(down(0, HOUR)).append(100).run(600)
    assert run.policy.pace.state is PaceState.BACKOFF
    assert not any(row.held for row in run.rows.values())


def test_backoffs_of_two_forwarders_do_not_keep_step():
    one, other = (Simulation(down(0, HOUR), seed=seed).append(9).run(600) for seed in (1, 2))
    assert {round(at) for at, _ in one.sends} != {round(at) for at, _ in other.sends}


@pytest.mark.parametrize("failure", [REFUSED, FAILED, DROPPED])
@pytest.mark.parametrize(("share", "events"), [(0.05, 500), (0.5, 10), (0.5, 200), (0.9, 30)])
def test_a_downstream_that_fails_at_random_dead_letters_nothing(failure, share, events):
    for seed in SEEDS:
        dice = Random(seed)
        run = Simulation(lambda *_, d=dice: failure if d.random() < share else None, seed=seed)
        run.append(events).run(24 * HOUR)
        assert (len(run.delivered), run.dead) == (events, {})


@pytest.mark.parametrize("failure", [FAILED, DROPPED])
@pytest.mark.parametrize("pattern", ["x.", ".x", "xx.", "xxxx."])
def test_dead_servers_behind_a_round_robin_dead_letter_nothing(pattern, failure):
    for seed in SEEDS:
        turns = cycle(pattern)
        run = Simulation(lambda *_, t=turns: failure if next(t) == "x" else None, seed=seed)
        run.append(60).run(HOUR)
        assert (len(run.delivered), run.dead) == (60, {})


def test_flapping_that_ends_in_an_outage_dead_letters_nothing():
    for seed in SEEDS:
        dice = Random(seed)

        def downstream(seqs, now, dice=dice):
            return FAILED if now < HOUR and (now > 2 or dice.random() < 0.5) else None

        run = Simulation(downstream, seed=seed).append(200).run(HOUR + 70)
        assert (len(run.delivered), run.dead) == (200, {})


@pytest.mark.parametrize("failure", [FAILED, DROPPED])
@pytest.mark.parametrize(("takes", "rest_seconds"), [(1, 0.05), (1, 1), (1, 20), (2, 20), (3, 20)])
def test_a_service_that_takes_little_after_each_rest_dead_letters_nothing(
    failure, takes, rest_seconds
):
    for seed in range(3):
        taken = [-HOUR] * takes

        def downstream(seqs, now, taken=taken):
            if now < 10:
                return None
            return failure if now < taken[-takes] + rest_seconds else taken.append(now)

        run = Simulation(downstream, seed=seed).append(200).run(10).append(20).run(2 * HOUR)
        assert (len(run.delivered), run.dead) == (220, {})


def test_a_healthy_past_does_not_count_against_events_once_the_downstream_falters():
    for seed in SEEDS:
        dice = Random(seed)
        run = Simulation(
            lambda _, now, d=dice: DROPPED if 10 < now < 600 and d.random() < 0.95 else None,
            seed=seed,
        )
        run.append(200).run(10).trickle(100, 0.3).run(HOUR)
        assert (len(run.delivered), run.dead) == (300, {})


@pytest.mark.parametrize("failure", [REFUSED, FAILED])
def test_no_event_lags_behind_once_an_outage_is_over(failure):
    for seed in SEEDS:
        times = Simulation(down(0, 600, failure), seed=seed).append(20).run(HOUR).delivered.values()
        assert max(times) - min(times) < 1


@pytest.mark.parametrize(("asked", "waited"), [(7, 7), (10**9, 300)])
def test_retry_after_holds_every_event_up_to_its_cap(asked, waited):
    run = (
        Simulation(down(0, 1, Failure(FailureKind.OUTAGE, "HTTP 429", asked))).append(20).run(HOUR)
    )
    assert run.sends[1][0] == pytest.approx(waited, abs=0.02)
    assert len(run.delivered) == 20


def test_a_late_success_does_not_cut_retry_after_short():
    run = Simulation(
        failing({5}, Failure(FailureKind.OUTAGE, "HTTP 429", 60)),
        latency=lambda seqs: 0.01 if seqs == [5] else 0.2,
    )
    run.append(100).run(59)
    assert 5 < len(run.delivered) == len(run.sends) - 1 < 10


# A bad event is blamed alone


def test_a_rejected_event_is_dead_lettered_at_once_and_alone():
    run = Simulation(failing({3}, REJECTED)).append(10).run(1)
    assert (len(run.delivered), run.dead, len(run.sends)) == (9, {3: "HTTP 400"}, 10)


@pytest.mark.parametrize("failure", [FAILED, DROPPED])
@pytest.mark.parametrize(("bad", "events"), [(1, 6), (1, 20), (5, 20), (30, 50), (250, 500)])
def test_an_event_that_fails_while_others_succeed_is_dead_lettered_alone(failure, bad, events):
    for seed in SEEDS:
        run = Simulation(failing({bad}, failure), seed=seed).append(events).run(30)
        assert list(run.dead) == [bad]
        assert run.dead[bad].endswith(f"times while others were delivered: {failure.error}")
        assert len(run.delivered) == events - 1
        assert max(run.delivered.values()) < 1


@pytest.mark.parametrize("every_seconds", [0.02, 1, 100])
def test_five_later_events_suffice_and_none_waits_for_the_bad_one(every_seconds):
    run = Simulation(failing({1})).append(1).run(HOUR)
    assert run.dead == {}
    run.trickle(5, every_seconds).run(30)
    assert list(run.dead) == [1]
    assert all(run.delivered[2 + n] < HOUR + n * every_seconds + 0.05 for n in range(5))


@pytest.mark.parametrize(("bad", "good"), [(3, 20), (20, 20), (200, 40)])
def test_many_bad_events_at_the_head_do_not_hold_up_the_rest(bad, good):
    for seed in range(3):
        run = Simulation(failing(range(1, bad + 1)), seed=seed).append(bad + good).run(30)
        assert len(run.delivered) == good
        assert max(run.delivered.values()) < 3
        assert sorted(run.dead) == list(range(1, bad + 1))


def test_good_events_are_found_between_bad_ones_at_both_ends():
    run = Simulation(failing({*range(1, 101), *range(201, 301)})).append(300).run(600)
    assert sorted(run.delivered) == list(range(101, 201))


def test_a_bad_event_is_still_found_when_the_downstream_is_flaky():
    dice = Random(0)
    run = Simulation(lambda seqs, now: FAILED if seqs == [1] or dice.random() < 0.3 else None)
    run.trickle(1000, 1).run(HOUR)
    assert (list(run.dead), len(run.delivered)) == ([1], 999)


def test_an_event_that_recovers_within_suspect_seconds_is_delivered():
    run = Simulation(lambda seqs, now: FAILED if seqs == [1] and now < 55 else None,
                     suspect_seconds=60)  # fmt: skip
    assert len(run.trickle(100, 1).delivered) == 100


def test_an_event_with_enough_strikes_is_not_dead_lettered_during_an_outage():
    run = Simulation(lambda seqs, now: REFUSED if 1 < now < 2 else FAILED if now > 1 or 1 in seqs
                     else None)  # fmt: skip
    assert run.append(20).run(HOUR).dead == {}


def test_max_strikes_none_retries_for_ever():
    run = Simulation(failing({1}), max_strikes=None).trickle(100, 10)
    assert (list(run.rows), run.dead) == ([1], {})


def test_an_event_that_is_always_told_to_wait_is_kept_and_lets_the_rest_through():
    run = (
        Simulation(failing({1}, Failure(FailureKind.OUTAGE, "HTTP 429", 60))).append(100).run(HOUR)
    )
    assert (list(run.rows), run.dead) == ([1], {})
    assert max(run.delivered.values()) < 200


def test_events_that_hang_do_not_stall_the_others():
    bad = range(1, 4)
    run = Simulation(failing(bad), latency=lambda seqs: 30 if seqs[0] in bad else 0.005)
    assert len(run.append(103).run(2).delivered) == 100
    assert sorted(run.trickle(600, 1).dead) == list(bad)


def test_an_event_that_kills_the_downstream_is_dead_lettered_alone():
    for seed in SEEDS:
        killed = [-HOUR]

        def downstream(seqs, now, killed=killed):
            if now < killed[-1] + 3:
                return DROPPED if now < killed[-1] + 0.005 else REFUSED
            return (killed.append(now) or DROPPED) if seqs == [10] else None

        run = Simulation(downstream, seed=seed).append(50).trickle(300, 1).run(60)
        assert (list(run.dead), len(run.delivered)) == ([10], 349)


@pytest.mark.parametrize("killers", [{1}, {1, 2}])
def test_killers_of_a_downstream_that_is_slow_to_restart_do_not_starve_the_rest(killers):
    for seed in SEEDS:
        killed = [-HOUR]

        def downstream(seqs, now, killed=killed):
            if now < killed[-1] + 90:
                return REFUSED
            return (killed.append(now) or DROPPED) if seqs[0] in killers else None

        run = Simulation(downstream, seed=seed).append(100).run(2 * HOUR)
        assert (set(run.dead), len(run.delivered)) == (killers, 100 - len(killers))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("killers", [{1}, {7}, {7, 8, 9, 10, 40}])
def test_events_that_kill_the_forwarder_are_dead_lettered_alone(killers, ordered):
    def downstream(seqs, now):
        if killers & set(seqs):
            raise Crash

    run = Simulation(downstream, ordered=ordered, batch_events=4).append(100).run(HOUR)
    assert set(run.dead) == killers
    assert "lease ran out 3 times" in run.dead[min(killers)]
    assert len(run.delivered) == 100 - len(killers)


# A long run of rejections is an outage


@pytest.mark.parametrize(
    "named", [{}, {"ordered": True}, {"batch_events": 50}, {"concurrency": 200}]
)
@pytest.mark.parametrize("start", [0, 0.4])
def test_a_downstream_that_rejects_everything_costs_a_hundred_events_at_most(named, start):
    # Deliveries are the slower answer, so some come in after the rejections have begun.
    run = Simulation(down(start, 150, REJECTED), **named)
    run.latency = lambda _: 0.05 if run.now < start else 0.001
    run.append(300).run(start).append(300).run(149)
    assert (len(run.dead), run.policy.pace.state) == (100, PaceState.BACKOFF)
    assert sum(at > 90 for at, _ in run.sends) < 60 * 7
    assert len(run.run(60).delivered) == 500


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("kill_after_events", [7, 60, 150])
def test_restarts_and_slow_traffic_do_not_renew_the_hundred(ordered, kill_after_events):
    run = Simulation(down(0, 400, REJECTED), ordered=ordered)
    for _ in range(300 // kill_after_events):
        run.trickle(kill_after_events, 1).kill()
    assert (len(run.run(300).dead), run.rows) == (100, {})


@pytest.mark.parametrize(("good", "bad_after"), [(1, 0), (500, 0), (1, 1000), (30, 1000)])
def test_good_events_get_past_a_thousand_that_are_really_bad(good, bad_after):
    wanted = range(1001, 1001 + good)
    run = Simulation(lambda seqs, now: None if seqs[0] in wanted else REJECTED)
    run.append(1000 + good + bad_after).run(150 if bad_after else 3)
    assert sorted(run.delivered) == list(wanted)


def test_really_bad_events_are_all_dead_lettered_as_good_ones_arrive():
    run = Simulation(failing(range(1, 1001), REJECTED)).append(1000).trickle(10, 31)
    assert (len(run.dead), len(run.delivered)) == (1000, 10)


def test_a_lone_rejection_is_dead_lettered_at_once_after_a_run_has_ended():
    run = Simulation(lambda seqs, now: REJECTED if now < 60 or seqs == [201] else None)
    assert 201 in run.append(200).run(120).kill().append(1).run(0.02).dead


def test_rejections_mixed_with_failures_give_no_strikes():
    dice = Random(0)
    run = Simulation(
        lambda _, now: dice.choice([REJECTED, FAILED, DROPPED]) if now < HOUR else None
    )
    run.append(500).run(HOUR + 90)
    assert (list(run.dead.values()), len(run.delivered)) == (["HTTP 400"] * 100, 400)


def test_max_rejections_none_dead_letters_every_rejection():
    run = Simulation(down(0, HOUR, REJECTED), max_rejections=None)
    assert len(run.append(500).run(5).dead) == 500


# Crashes


@pytest.mark.parametrize("failure", [None, REFUSED, FAILED, DROPPED])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("events", [1, 2, 100])
@pytest.mark.parametrize(("remote", "life_seconds"), [(True, 0.1), (True, 5), (False, 5)])
def test_crashes_during_an_outage_dead_letter_nothing(
    failure, ordered, events, remote, life_seconds
):
    run = Simulation(
        down(0, HOUR, failure or FAILED), ordered=ordered, remote=remote, lease_seconds=0.01
    )
    run.latency = lambda _: 0.005 if run.now >= HOUR else 0.06 if failure else 30  # None: it hangs
    run.append(events)
    for _ in range(20):
        run.run(life_seconds).kill()
    run.run(2 * HOUR)
    assert (len(run.delivered), run.dead) == (events, {})


@pytest.mark.parametrize("latency_seconds", [0.005, 2])
@pytest.mark.parametrize(("killers", "events"), [({1}, 1), ({1, 2}, 2), ({9}, 9), ({300}, 400)])
def test_a_killer_is_found_wherever_it_stands_even_after_an_outage(
    killers, events, latency_seconds
):
    def downstream(seqs, now):
        if now >= 100 and killers & set(seqs):
            raise Crash
        return FAILED if now < 100 else None

    run = Simulation(downstream, latency=lambda _: latency_seconds).append(events)
    for _ in range(5):
        run.run(0.001).kill().run(31)
    assert (set(run.run(HOUR).dead), run.rows) == (killers, {})


@pytest.mark.parametrize("concurrency", [2, 8, 64])
@pytest.mark.parametrize("kills", [1, 2, 4])
def test_full_speed_returns_within_a_few_sends_of_a_crash(concurrency, kills):
    run = Simulation(healthy, latency=lambda _: 0.2, concurrency=concurrency).append(3000)
    for row in run.rows.values():
        row.lapses = kills
    before = len(run.run(3.5).delivered)
    assert len(run.run(4).delivered) - before >= 0.95 * 4 * concurrency / 0.2


def test_a_crash_loop_beside_a_healthy_downstream_dead_letters_nothing():
    for seed in SEEDS:
        run = Simulation(healthy, seed=seed, latency=lambda _: 0.2, remote=True, lease_seconds=0.1)
        run.append(1000)
        for _ in range(10):
            run.run(run.random.uniform(0.5, 3)).kill()
        assert (len(run.run(60).delivered), run.dead) == (1000, {})


# Batches


def test_a_rejected_batch_is_halved_down_to_the_bad_event():
    run = Simulation(failing({37}, REJECTED), batch_events=64).append(64).run(1)
    assert (list(run.dead), len(run.delivered), len(run.sends)) == ([37], 63, 13)


def test_a_batch_that_fails_costs_only_its_bad_event():
    run = Simulation(failing({37}), batch_events=64).append(64).run(30)
    assert (list(run.dead), len(run.delivered)) == ([37], 63)


def test_batches_are_whole_again_after_an_outage():
    run = Simulation(down(0, 60), batch_events=50).append(1000).run(200)
    assert len(run.delivered) == 1000
    assert sum(at > 60 for at, _ in run.sends) < 50


# Pace


def test_concurrency_is_reached_and_never_passed():
    assert Simulation(healthy, concurrency=5).append(200).run(5).most_in_flight == 5


def test_a_recovering_downstream_gets_one_request_before_it_gets_many():
    run = Simulation(down(0, 60, REFUSED), latency=lambda _: 0.1, concurrency=64)
    times = [at for at, _ in run.append(500).run(120).sends if at >= 60]
    assert [sum(at < times[0] + 0.1 * n - 0.05 for at in times) for n in (1, 2, 3)] == [1, 2, 4]
    assert run.most_in_flight == 64


def test_the_rate_limit_is_kept_and_an_idle_hour_earns_no_burst():
    run = Simulation(healthy, rate_per_second=20).append(1).run(HOUR).append(200).run(5)
    assert len(run.sends) - 1 in (100, 101)


def test_a_fast_downstream_is_fed_by_few_claims():
    run = Simulation(healthy, latency=lambda _: 0.001).append(5000).run(1)
    assert len(run.delivered) == 5000
    assert run.claims < 15


def test_a_slow_downstream_has_few_events_claimed_for_it():
    run = Simulation(healthy, latency=lambda _: 1).append(5000).run(60)
    assert sum(row.held for row in run.rows.values()) < 64


# Strict order


@pytest.mark.parametrize("batch_events", [1, 8])
def test_strict_order_survives_random_failures(batch_events):
    dice, taken = Random(0), []
    run = Simulation(
        lambda seqs, now: FAILED if dice.random() < 0.3 else taken.extend(seqs),
        ordered=True,
        batch_events=batch_events,
    )
    assert run.append(200).run(HOUR).most_in_flight == 1
    assert taken == list(range(1, 201))


def test_in_strict_order_a_failing_head_blocks_for_as_long_as_it_fails():
    run = Simulation(failing({3}), ordered=True).append(10).run(6 * HOUR)
    assert (list(run.delivered), run.dead) == ([1, 2], {})
    assert {seqs[0] for _, seqs in run.sends} == {1, 2, 3}


def test_in_strict_order_a_rejected_head_is_dead_lettered():
    run = Simulation(failing({3}, REJECTED), ordered=True, batch_events=4).append(6).run(1)
    assert (list(run.delivered), list(run.dead)) == ([1, 2, 4, 5, 6], [3])


def test_an_outbox_never_dead_letters():
    crashes = count()

    def downstream(seqs, now):
        if next(crashes) < 5:
            raise Crash
        return REJECTED if seqs == [3] else None

    run = Simulation(downstream, ordered=True, outbox=True, lease_seconds=1e-9).append(5).run(HOUR)
    assert (list(run.delivered), run.dead) == ([1, 2], {})


def test_stopping_gives_back_everything_whatever_was_going_on():
    for seed in SEEDS:
        run = Simulation(failing(range(1, 200, 7)), seed=seed).append(200).run(0.02 * (seed + 1))
        run.policy.stop()
        sends = len(run.sends)
        assert not any(row.held for row in run.run(1).rows.values())
        assert len(run.sends) == sends
