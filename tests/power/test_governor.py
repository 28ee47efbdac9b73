"""The governor against scripted frames on a made-up clock."""

import random

import pytest

from edgerun.errors import InputError
from edgerun.power import Calibration, Governor, Limits, Observation, Sample

FAST = Calibration(worst_ms=(10, 20, 30, 40), mandatory_ms=(5,) * 4, power_w=(10, 12, 14, 16))
SLOW = Calibration(worst_ms=(20, 40, 60, 80), mandatory_ms=(10,) * 4)


class Loop:
    def __init__(self, calibrations=None, period_ms=100, **limits):
        self.calibrations = calibrations or {None: FAST}
        self.governor = Governor(Limits(**limits), self.calibrations)
        self.state = self.governor.start()
        self.period_ms, self.now_ns = period_ms, 0

    def frame(self, slowdown=1.0, *, route=1.0, cut=False, waited_ms=0.0, setup_ms=0.0, budget=None, **readings):
        sample = Sample(**{"time_ns": self.now_ns, **readings}) if readings else None
        decision, state = self.governor.decide(self.state, self.now_ns, sample, waited_ms, budget)
        calibrated_ms = route * self.calibrations[decision.calibration].worst_ms[decision.budget]
        self.latency_ms = calibrated_ms * slowdown
        finished_ns = self.now_ns + round(self.latency_ms * 1e6)
        frame = Observation(finished_ns, decision.budget, self.latency_ms, calibrated_ms, waited_ms + setup_ms, cut)
        self.state = self.governor.observe(state, frame)
        self.now_ns = max(finished_ns, self.now_ns + self.period_ms * 1_000_000)
        return decision

    def settle(self, *args, **kwargs):
        return [self.frame(*args, **kwargs) for _ in range(30)][-1]


def verdict(decision):
    return decision.budget, decision.reason


@pytest.mark.parametrize(
    ("limits", "slowdown", "expected"),
    [
        ({}, 9, (3, "largest")),
        ({"deadline_ms": 50}, 1, (3, "largest")),
        ({"deadline_ms": 50}, 2, (1, "deadline")),
        ({"deadline_ms": 50}, 6, (0, "deadline at risk")),
        ({"deadline_ms": 50}, 11, (0, "deadline unmet")),
        ({"deadline_ms": 50, "min_budget": 2}, 2, (2, "deadline at risk")),
        ({"deadline_ms": 500, "rate_hz": 30}, 1, (2, "rate")),
        ({"rate_hz": 200}, 1, (0, "rate unmet")),
    ],
)
def test_picks_the_largest_budget_that_fits(limits, slowdown, expected):
    assert verdict(Loop(**limits).settle(slowdown)) == expected


def test_plans_for_the_worst_route_however_cheap_recent_ones_were():
    decision = Loop(deadline_ms=35).settle(route=0.3)
    assert decision.budget == 2
    assert decision.slowdown == pytest.approx(1.04)


def test_keeps_a_noise_margin_where_the_guard_has_nothing_to_cut():
    unguarded = Calibration(FAST.worst_ms, FAST.worst_ms)
    assert Loop(deadline_ms=41).settle().budget == 3
    assert Loop({None: unguarded}, deadline_ms=41).settle().budget == 2


def test_time_before_launch_comes_off_the_deadline():
    assert Loop(deadline_ms=50).frame(waited_ms=25).budget == 1
    assert Loop(deadline_ms=50).settle(setup_ms=15).budget == 2


def test_steps_are_pure():
    loop = Loop(deadline_ms=50, power_cap_w=13, temp_limit_c=90)
    loop.settle(1.5, power_w=12.0, temp_c=50.0)
    before = repr(loop.state)
    sample, frame = Sample(14.0, 60.0, time_ns=loop.now_ns), Observation(loop.now_ns, 1, 90, 20, cut=True)
    assert loop.governor.decide(loop.state, loop.now_ns, sample) == loop.governor.decide(
        loop.state, loop.now_ns, sample
    )
    assert loop.governor.observe(loop.state, frame) == loop.governor.observe(loop.state, frame)
    assert repr(loop.state) == before


@pytest.mark.parametrize("period_ms", [50, 100, 250])
@pytest.mark.parametrize("slowdowns", [(1.8, 2.2), (1.0, 3.0)], ids=["steady", "bursty"])
def test_rides_out_a_competing_load_and_recovers_within_two_seconds(period_ms, slowdowns):
    rng, loop = random.Random(0), Loop(deadline_ms=50, period_ms=period_ms)
    loop.settle()
    misses = fixed_misses = 0
    for _ in range(300):
        slowdown = rng.uniform(*slowdowns)
        loop.frame(slowdown)
        misses += loop.latency_ms > 50
        fixed_misses += FAST.worst_ms[-1] * slowdown > 50
    assert misses * 10 <= fixed_misses
    ended_ns = loop.now_ns
    while loop.frame().budget < 3:
        assert loop.now_ns - ended_ns < 2e9


def test_a_slow_frame_after_a_pause_changes_nothing():
    loop = Loop(deadline_ms=50)
    loop.settle()
    loop.now_ns += 3_000_000_000
    loop.frame(8, cut=True)
    assert [loop.frame().budget for _ in range(5)] == [3] * 5


def test_slow_frames_count_at_a_rate_so_low_that_every_gap_is_long():
    loop = Loop(deadline_ms=50, period_ms=2000)
    loop.settle()
    assert [loop.frame(2).budget for _ in range(2)] == [3, 1]


def test_a_lone_spike_is_forgotten_within_half_a_second():
    loop = Loop(deadline_ms=50)
    loop.settle()
    loop.frame(2)
    budgets = [loop.frame().budget for _ in range(6)]
    assert (budgets[0], budgets[-1]) == (1, 3)


def test_noise_at_a_threshold_does_not_flap_the_budget():
    loop = Loop(deadline_ms=40)
    loop.settle(1.1)
    assert {loop.frame(slowdown).budget for slowdown in [0.997, 1.003] * 50} == {2}


def test_a_cut_is_overload_even_when_latency_looks_normal():
    loop = Loop(deadline_ms=50)
    loop.settle()
    loop.frame(cut=True)
    assert verdict(loop.frame()) == (2, "cut")
    assert loop.settle().budget == 3


def test_a_manual_budget_wins_and_still_feeds_the_estimate():
    loop = Loop(deadline_ms=50)
    assert verdict(loop.settle(2, budget=3)) == (3, "manual")
    assert loop.frame(2).budget == 1


def test_a_low_manual_budget_does_not_hold_the_next_frame_down():
    loop = Loop(deadline_ms=50)
    loop.settle()
    loop.frame(budget=0)
    assert loop.frame().budget == 3


def test_a_mode_switch_acts_before_any_slow_frame():
    loop = Loop({"fast": FAST, "slow": SLOW}, deadline_ms=50)
    loop.settle(mode="fast")
    decision = loop.frame(mode="slow")
    assert (decision.budget, decision.calibration) == (1, "slow")
    assert loop.settle().calibration == "slow"  # a silent sensor is no mode switch


def test_a_lower_clock_cap_acts_before_any_slow_frame_but_an_idle_clock_does_not():
    loop = Loop(deadline_ms=50)
    loop.settle(gpu_cap_mhz=1200.0)
    assert loop.frame(gpu_cap_mhz=1200.0, gpu_mhz=300.0).budget == 3
    assert loop.frame(2, gpu_cap_mhz=600.0).budget == 1


def test_an_uncalibrated_mode_starts_from_the_smallest_budget_and_learns():
    loop = Loop({"fast": FAST}, deadline_ms=50)
    loop.settle(mode="fast")
    decisions = [loop.frame(1.5, mode="other") for _ in range(10)]
    assert verdict(decisions[0]) == (0, "learning")
    assert verdict(decisions[-1]) == (2, "deadline")
    assert max(decision.budget for decision in decisions) == 2


@pytest.mark.parametrize("calibrated_w", [FAST.power_w, None])
@pytest.mark.parametrize("true_w", [(12, 14, 16, 18), (6, 12, 18, 24)], ids=["mostly idle", "all work"])
def test_mean_power_settles_just_under_a_cap_between_two_budgets(calibrated_w, true_w):
    loop = Loop({None: Calibration(FAST.worst_ms, FAST.mandatory_ms, calibrated_w)}, power_cap_w=17)
    drawn_w = [3.0]
    for _ in range(300):
        drawn_w.append(true_w[loop.frame(power_w=drawn_w[-1]).budget])
    means_w = [sum(drawn_w[start : start + 50]) / 50 for start in range(1, 250)]
    assert max(means_w) <= 17 * 1.02
    assert means_w[-1] >= 17 * 0.9


def test_says_so_when_the_smallest_budget_is_over_a_slow_limit():
    assert verdict(Loop(power_cap_w=8).settle(power_w=10.0)) == (0, "power unmet")
    assert verdict(Loop(temp_limit_c=80).frame(temp_c=81.0)) == (0, "temperature unmet")


def test_backs_off_earlier_when_the_temperature_is_rising():
    assert Loop(temp_limit_c=80).settle(temp_c=78.0).budget == 3
    loop = Loop(temp_limit_c=80)
    rising = [loop.frame(temp_c=68 + tenth / 10) for tenth in range(101)]
    assert (rising[0].budget, verdict(rising[-1])) == (3, (0, "temperature"))


@pytest.mark.parametrize(
    ("limits", "reason"),
    [({"power_cap_w": 99}, "power unknown"), ({"temp_limit_c": 99}, "temperature unknown")],
)
def test_unknown_is_neither_cold_nor_idle(limits, reason):
    loop, readings = Loop(**limits), {"power_w": 16.0, "temp_c": 40.0}
    assert verdict(loop.frame()) == (0, reason)
    assert verdict(loop.frame(gpu_mhz=900.0)) == (0, reason)
    assert loop.settle(**readings).budget == 3
    assert verdict(loop.settle(**readings, time_ns=loop.now_ns)) == (0, reason)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Limits(deadline_ms=0), "deadline_ms"),
        (lambda: Limits(power_cap_w=float("nan")), "power_cap_w"),
        (lambda: Calibration((1.0, 2.0), (1.0,)), "mandatory_ms"),
        (lambda: Governor(Limits(), {}), "at least one calibration"),
        (lambda: Loop(min_budget=4), "from 0 to 3"),
        (lambda: Loop().frame(budget=-1), "from 0 to 3"),
    ],
)
def test_refuses_bad_arguments(build, cause):
    with pytest.raises(InputError, match=cause):
        build()
