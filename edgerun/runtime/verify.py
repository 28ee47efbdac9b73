"""Checks a loaded bundle against its references: each stage alone, then each example as a whole frame."""

from dataclasses import dataclass

from edgerun.bundle import Example
from edgerun.devices import upload
from edgerun.errors import CheckError
from edgerun.plan import BUDGET_INPUT
from edgerun.runtime.runtime import Runtime
from edgerun.runtime.stage_check import TOLERANCES, StageResult, check_stages, relative_errors


@dataclass(frozen=True)
class FrameResult:
    example: int
    error: float | None  # None where the route or the failure differs, so that the outputs cannot be compared
    flipped_gates: list[str]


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
    frames = [_check_frame(runtime, *entry) for entry in enumerate(engine.bundle.manifest.examples)]
    runtime.reset()

    problems = [str(stage) for stage in stages if not stage.passed]
    flips = [f"stage '{stage.name}' flips {stage.flipped} values" for stage in stages if stage.flipped]
    flips += [
        f"example {frame.example} goes another way at '{frame.flipped_gates[0]}'"
        for frame in frames
        if frame.flipped_gates
    ]
    if engine.precision == "fp32":
        problems += flips
    tolerance = max((stage.tolerance for stage in stages), default=TOLERANCES[engine.precision])
    problems += [
        f"example {frame.example} has a relative error of {frame.error:.2g} (tolerance {tolerance:g})"
        for frame in frames
        if frame.error is not None and frame.error > tolerance and not flips
    ]
    return Verification(stages, frames, problems[0] if problems else None)


def _check_frame(runtime: Runtime, position: int, example: Example) -> FrameResult:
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
    except CheckError as error:
        return FrameResult(position, None, [] if str(error) == example.failure else [str(error)])
    flipped = [name for name in {**example.route, **frame.route} if example.route.get(name) != frame.route.get(name)]
    if flipped or example.failure:
        return FrameResult(position, None, flipped or [str(example.failure)])
    errors = [
        relative_errors(frame.outputs[name], bundle.array(file, plan.output_type(name))).max(initial=0)
        for name, file in example.outputs.items()
    ]
    return FrameResult(position, float(max(errors)), [])
