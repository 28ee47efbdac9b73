"""Times entrants in turns, so that whatever disturbs the machine falls on all of them."""

import itertools
import os
import statistics
import time
from collections.abc import Mapping, Sequence

from benchmarks.race.terms import Case, Entrant, Track

_TURN_MS = 50.0
_FEWEST_ROUNDS = 3
_IDLE_PROBE_S = 0.004
_LONGEST_SETTLE_S = 0.3
_TRIAL_S = 1.0

TimesMs = dict[str, dict[float, list[float]]]  # entrant -> budget -> frames; equal positions met the same input


def time_ms(entrant: Entrant, case: Case) -> float:
    run = entrant(case)
    began_ns = time.perf_counter_ns()
    run()
    return (time.perf_counter_ns() - began_ns) / 1e6


def settle() -> None:
    """Wait until this process is idle: a thread pool keeps spinning after its work, on the next entrant's cores."""
    give_up_s = time.monotonic() + _LONGEST_SETTLE_S
    while time.monotonic() < give_up_s:
        used_s = time.process_time()
        time.sleep(_IDLE_PROBE_S)
        if time.process_time() - used_s < _IDLE_PROBE_S / 4:
            return


def interleave(entrants: Mapping[str, Entrant], budgets: Sequence[float], frame_count: int, seconds: float) -> TimesMs:
    """Rounds in which each entrant takes a turn at each budget, on the same frames. The order shifts each round."""
    names, first = list(entrants), next(iter(entrants.values()))
    turn_frames = {budget: max(int(_TURN_MS / time_ms(first, Case(budget, 0))), 1) for budget in budgets}
    times_ms: TimesMs = {name: {budget: [] for budget in budgets} for name in names}
    end_s = time.monotonic() + seconds
    for round_number in itertools.count():
        if round_number >= _FEWEST_ROUNDS and time.monotonic() >= end_s:
            break
        shift = round_number % len(names)
        for budget, name in itertools.product(budgets, names[shift:] + names[:shift]):
            done, count = len(times_ms[name][budget]), min(turn_frames[budget], 2 * frame_count)
            cases = [Case(budget, (done + offset) % frame_count) for offset in range(count)]
            settle()
            if count > 1:  # a short frame would feel the caches and clocks that the pause left
                time_ms(entrants[name], cases[-1])
            times_ms[name][budget] += [time_ms(entrants[name], case) for case in cases]
    return times_ms


def paired_ratio(times_ms: Sequence[float], base_ms: Sequence[float]) -> float:
    """The median over frames, each against the same frame of the same round."""
    return statistics.median(time / base for time, base in zip(times_ms, base_ms, strict=True))


def thread_counts(track: Track) -> list[int]:
    """Worth trying on the CPU: a small model can be faster on one thread."""
    cores = len(os.sched_getaffinity(0))
    return [1] if track.on_gpu else sorted({1, cores})


def fastest(track: Track, variants: Sequence[Entrant]) -> Entrant:
    """The best of one peer's settings, by a short trial at the middle budget."""
    if len(variants) == 1:
        return variants[0]
    budget = track.workload.budgets[len(track.workload.budgets) // 2]
    named = {str(position): variant for position, variant in enumerate(variants)}
    trial = interleave(named, [budget], len(track.workload.frames), _TRIAL_S)
    return named[min(trial, key=lambda name: statistics.median(trial[name][budget]))]
