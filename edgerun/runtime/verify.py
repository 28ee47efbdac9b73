"""Checks a loaded bundle against its references: each stage alone, then each example as a whole frame."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from edgerun.bundle import Example
from edgerun.devices import upload
from edgerun.errors import CheckError
from edgerun.plan import BUDGET_INPUT, Copy, Plan, Run, walk
from edgerun.runtime.runtime import Runtime
from edgerun.runtime.stage_check import TOLERANCES, StageResult, check_stages, relative_errors


@dataclass(frozen=True)
class FrameResult:
    example: int
    error: float | None  # None where the route or the failure differs, so that the outputs cannot be compared
    flipped_gates: list[str]
    flipped: int = 0  # values that differ in outputs behind a threshold or a ranking
    reordered: int = 0  # those that only changed places, as the rows of nearly tied scores do


@dataclass(frozen=True)
class Verification:
    stages: list[StageResult]
    frames: list[FrameResult]
    problem: str | None  # the first thing that fails


def verify(runtime: Runtime) -> Verification:
    """In FP16 a flipped decision is reported and passes, since rounding explains it. In FP32 it fails."""
    engine = runtime.workspace.engine
    with engine.device.active():
        stages = check_stages(engine)
    tolerance = max((stage.tolerance for stage in stages), default=TOLERANCES[engine.precision])
    frames = [_check_frame(runtime, *entry, tolerance) for entry in enumerate(engine.bundle.manifest.examples)]
    runtime.reset()

    problems = [str(stage) for stage in stages if not stage.passed]
    flips = [f"stage '{stage.name}' flips {stage.flipped} values" for stage in stages if stage.flipped]
    flips += [
        f"example {frame.example} goes another way at '{frame.flipped_gates[0]}'"
        for frame in frames
        if frame.flipped_gates
    ]
    flips += [f"example {frame.example} flips {frame.flipped} values" for frame in frames if frame.flipped]
    if engine.precision == "fp32":
        problems += flips
    problems += [
        f"example {frame.example} has a relative error of {frame.error:.2g} (tolerance {tolerance:g})"
        for frame in frames
        if frame.error is not None and frame.error > tolerance and not flips
    ]
    return Verification(stages, frames, problems[0] if problems else None)


def _check_frame(runtime: Runtime, position: int, example: Example, tolerance: float) -> FrameResult:
    space = runtime.workspace
    bundle, plan = space.engine.bundle, space.plan
    arrays = bundle.example_inputs(example)
    with space.device.active():
        for name in plan.state:
            upload(space.device, space.address(plan.inputs[name]), arrays[name])
    # The stored budget went through float32.
    budget = min(plan.budgets, key=lambda offered: abs(offered - arrays[BUDGET_INPUT].item()), default=None)
    try:
        frame = runtime.run(bundle.given_inputs(example), budget=budget)
    except CheckError as failure:
        return FrameResult(position, None, [] if str(failure) == example.failure else [str(failure)])
    flipped = [name for name in {**example.route, **frame.route} if example.route.get(name) != frame.route.get(name)]
    if flipped or example.failure:
        return FrameResult(position, None, flipped or [str(example.failure)])
    decided, error, flipped_values, reordered = _decided_tensors(plan), 0.0, 0, 0
    for name, file in example.outputs.items():
        found, expected = frame.outputs[name], bundle.array(file, plan.output_type(name))
        errors = relative_errors(found, expected)
        is_number = np.isfinite(found) | ~np.isfinite(expected)
        if plan.outputs[name].tensor in decided and is_number.all() and (differing := int((errors > tolerance).sum())):
            if relative_errors(np.sort(found, None), np.sort(expected, None)).max(initial=0) <= tolerance:
                reordered += differing
            else:
                flipped_values += differing
            errors = errors[errors <= tolerance]
        error = max(error, float(errors.max(initial=0)))
    return FrameResult(position, error, [], flipped_values, reordered)


def _decided_tensors(plan: Plan) -> set[str]:
    """Those that a stage writes behind a threshold or a ranking of its own."""
    decided: set[str] = set()
    for step in walk(plan.steps):
        if isinstance(step, Run):
            decided.update(compress(step.outputs, plan.stages[step.stage].decided))
        elif isinstance(step, Copy) and step.source in decided:
            decided.add(step.target)
    return decided
