"""Scoring through the exported bundle: closed loop on simulated courses, or open loop on recorded drives."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgerun import Frame, Runtime
from edgerun.models.settings import among
from edgerun.models.vla.config import VlaConfig
from edgerun.models.vla.driver import OBSTACLE, STRAIGHT, TURN, Driver
from edgerun.models.vla.drives import Drive
from edgerun.models.vla.exporting import switches
from edgerun.models.vla.trip import Trip, camera_rig
from edgerun.models.vla.vehicle import controls
from edgerun.plan import Array
from edgerun.progress import Progress

METHODS = ("full", "random", "adaptive")
EXPLAINED_EVERY = 10
CLOSE_ENOUGH_M = 0.5

Pilot = Callable[[dict[str, Array], bool], Frame]  # (inputs, whether to explain)


class Step(NamedTuple):
    layers: int
    situation: str | None
    explained_rightly: bool | None  # None if nothing was asked, or there is nothing to compare with


class Outcome(NamedTuple):
    score: float
    steps: list[Step]
    trip: Trip | None = None


@dataclass(frozen=True)
class Row:
    method: str
    condition: str
    budget: int
    score: float
    score_error: float | None  # the standard error over the routes
    layers: float
    straight_layers: float | None
    turn_layers: float | None
    obstacle_layers: float | None
    completion: float | None
    collisions: int | None
    lane_departures: int | None
    explained: float | None  # the share of sentences that are the driver's, word for word
    route_scores: list[float]


def layers_run(frame: Frame, config: VlaConfig) -> Array:
    return np.array([n < config.prefix_layers or bool(frame.route.get(f"drive.{n}")) for n in range(config.layers)])


def drive_course(config: VlaConfig, seed: int, index: int, pilot: Pilot) -> Outcome:
    """The rule-based driver rides along only to name each frame's situation and reason."""
    trip, rig, steps = Trip(seed, index, training=False), camera_rig(config.camera_size), []
    driver = Driver(trip, config)
    while not trip.ended:
        advice, explain = driver.advise(), trip.frames % EXPLAINED_EVERY == 0
        frame = pilot(trip.inputs(rig, config.target_spacing_m), explain)
        steps.append(_step(config, frame, advice.situation, advice.explanation if explain else ""))
        trip.move(*controls(frame.outputs["route_m"], frame.outputs["speed_m"]))
    return Outcome(trip.score, steps, trip)


def replay_drive(config: VlaConfig, drive: Drive, pilot: Pilot) -> Outcome:
    """The score is the share of frames on which both sets of waypoints are, on average, close to the driver's."""
    steps, close = [], []
    for index in range(len(drive)):
        sentence = drive.explanations[index] if index % EXPLAINED_EVERY == 0 else ""
        frame = pilot(drive.inputs(index), bool(sentence))
        steps.append(_step(config, frame, None, sentence))
        misses_m = frame.outputs["route_m"] - drive.route_m[index], frame.outputs["speed_m"] - drive.speed_m[index]
        close.append(all(np.linalg.norm(miss_m, axis=1).mean() < CLOSE_ENOUGH_M for miss_m in misses_m))
    return Outcome(statistics.fmean(close), steps)


def check_choices(config: VlaConfig, methods: Sequence[str], budgets: Sequence[str]) -> None:
    among("method", methods, METHODS)
    among("budget", budgets, [*map(str, config.budgets)])


def score_methods(
    runtime: Runtime,
    config: VlaConfig,
    routes: Sequence[Callable[[Pilot], Outcome]],
    methods: Sequence[str],
    budgets: Sequence[int],
    seed: int,
    progress: Progress,
) -> Iterator[Row]:
    """`random` draws each frame's budget from all those that `adaptive` spent under the same ceiling."""

    def drive_all(method: str, choose: Callable[[], int]) -> list[Outcome]:
        def pilot(inputs: dict[str, Array], explain: bool) -> Frame:
            return runtime.run(inputs | switches(adaptive=method == "adaptive", explain=explain), budget=choose())

        outcomes = []
        for route in progress(routes, method):
            runtime.reset()
            outcomes.append(route(pilot))
        return outcomes

    def under_ceiling(budget: int) -> Iterator[Row]:
        adaptive, rng = drive_all("adaptive", lambda: budget), np.random.default_rng(seed)
        spent = np.array([step.layers for outcome in adaptive for step in outcome.steps])
        if "random" in methods:
            yield _row("random", budget, drive_all("random", lambda: int(rng.choice(spent))))
        if "adaptive" in methods:
            yield _row("adaptive", budget, adaptive)

    if "full" in methods:
        yield _row("full", config.layers, drive_all("full", lambda: config.layers))
    for budget in budgets if {"random", "adaptive"} & set(methods) else ():
        yield from under_ceiling(budget)


def _step(config: VlaConfig, frame: Frame, situation: str | None, sentence: str) -> Step:
    said = config.vocabulary.decode(frame.outputs["explanation"])
    return Step(int(layers_run(frame, config).sum()), situation, said.split() == sentence.split() if sentence else None)


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _row(method: str, budget: int, outcomes: Sequence[Outcome]) -> Row:
    scores = [outcome.score for outcome in outcomes]
    steps = [step for outcome in outcomes for step in outcome.steps]
    trips = [outcome.trip for outcome in outcomes if outcome.trip]

    def layers_in(situation: str) -> float | None:
        return _mean([step.layers for step in steps if step.situation == situation])

    return Row(
        method=method,
        condition="clean",
        budget=budget,
        score=statistics.fmean(scores),
        score_error=statistics.stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else None,
        layers=statistics.fmean(step.layers for step in steps),
        straight_layers=layers_in(STRAIGHT),
        turn_layers=layers_in(TURN),
        obstacle_layers=layers_in(OBSTACLE),
        completion=_mean([trip.completion for trip in trips]),
        collisions=sum(len(trip.struck) for trip in trips) if trips else None,
        lane_departures=sum(trip.lane_departures for trip in trips) if trips else None,
        explained=_mean([step.explained_rightly for step in steps if step.explained_rightly is not None]),
        route_scores=[round(score, 3) for score in scores],
    )
