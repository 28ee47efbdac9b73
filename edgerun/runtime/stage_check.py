"""Runs each stage alone on its reference inputs, so that an error names the stage that made it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgerun import memory
from edgerun.backends.base import Engine, Site
from edgerun.devices import upload
from edgerun.plan import Array, Precision, Run, Tensor
from edgerun.references import visit_references

TOLERANCES: dict[Precision, float] = {"fp32": 1e-4, "fp16": 1e-2}


@dataclass(frozen=True)
class StageResult:
    name: str
    stage: str
    error: float  # the largest difference over the largest reference value, in the worst output
    tolerance: float
    not_finite: bool  # NaN or infinity where the reference has a number
    flipped: int  # values that differ in outputs behind a threshold or a ranking

    @property
    def passed(self) -> bool:
        return not self.not_finite and self.error <= self.tolerance

    def __str__(self) -> str:
        if self.not_finite:
            return f"stage '{self.name}' gives NaN or infinity"
        return f"stage '{self.name}' has a relative error of {self.error:.2g} (tolerance {self.tolerance:g})"


def relative_errors(found: Array, expected: Array) -> Array:
    """Each value's difference over the largest reference value. Integers and bools are right or infinitely wrong."""
    if expected.dtype.kind != "f":
        return np.where(found == expected, 0.0, math.inf)
    known = np.isfinite(expected)
    wanted = expected[known].astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors: Array = np.abs(found[known] - wanted) / (np.abs(wanted).max(initial=0) or 1)
    return np.nan_to_num(errors, nan=math.inf, posinf=math.inf)


def check_stages(engine: Engine) -> list[StageResult]:
    """One result for each call site, in the plan's order, routes forced."""
    device, precision, stages = engine.device, engine.precision, engine.bundle.plan.stages

    def padded_bytes(ports: Sequence[Tensor]) -> list[int]:
        return [memory.align(port.size_bytes(precision)) for port in ports]

    base = device.allocate(
        max((sum(padded_bytes(stage.inputs + stage.outputs)) for stage in stages.values()), default=0)
    )
    scratch = device.allocate(max(map(engine.prepare, stages), default=0))
    results = []

    def check(run: Run, inputs: list[Array], expected: list[Array]) -> None:
        stage = stages[run.stage]
        starts = np.cumsum([base, *padded_bytes(stage.inputs + stage.outputs)]).tolist()
        site = Site(run, tuple(starts[: len(inputs)]), tuple(starts[len(inputs) : -1]), scratch, 0)
        for array, port, address in zip(inputs, stage.inputs, site.inputs, strict=True):
            upload(device, address, np.asarray(array, port.numpy_dtype(precision), order="C"))
        engine.bind(site)()
        found = [np.empty(port.shape, port.numpy_dtype(precision)) for port in stage.outputs]
        for array, address in zip(found, site.outputs, strict=True):
            device.copy(array.ctypes.data, address, array.nbytes)
        device.synchronize()
        if stage.is_huge:
            engine.release_scratch()

        # A model that is FP16 by itself rounds like one at any precision.
        native_half = any(port.dtype == "float16" for port in stage.inputs + stage.outputs)
        tolerance = TOLERANCES["fp16" if native_half else precision]
        error, flipped, not_finite = 0.0, 0, False
        for array, reference, decided in zip(found, expected, stage.decided, strict=True):
            errors = relative_errors(array, reference)
            not_finite |= bool((np.isfinite(reference) & ~np.isfinite(array)).any())
            if decided:
                flipped += int((errors > tolerance).sum())
                errors = errors[errors <= tolerance]
            error = max(error, float(errors.max(initial=0)))
        results.append(StageResult(run.name, run.stage, error, tolerance, not_finite, flipped))

    visit_references(engine.bundle, check)
    return results
