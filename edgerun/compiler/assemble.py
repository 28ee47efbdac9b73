"""Writes a cut model as a bundle: stage files, references from running the examples, and the FP16 placement."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from edgerun import references
from edgerun.backends.onnx_runtime import plain_session, run_session
from edgerun.bundle import REFERENCE_FOLDER, STAGE_FOLDER, WEIGHT_FOLDER, Example
from edgerun.bundle_writer import BundleWriter
from edgerun.compiler import precision, ranges
from edgerun.compiler.cut import Cut
from edgerun.compiler.examples import Interface
from edgerun.compiler.program import Value
from edgerun.compiler.stage import to_onnx
from edgerun.errors import EngineError, ExportError
from edgerun.plan import Array, Plan, Run, Stage, Tensor
from edgerun.progress import Progress

STAGE_REFERENCE_LIMIT_BYTES = 32 << 20  # past it, a stage's reference is computed again when needed


def assemble(
    writer: BundleWriter,
    cut: Cut,
    interface: Interface,
    failures: tuple[str, ...],
    examples: Sequence[dict[str, Array]],
    progress: Progress,
) -> None:
    recorder = _Recorder(writer, cut)
    stages = {
        name: Stage(
            {"fp32": writer.add_stage(name, to_onnx(stage, recorder.store_weight))},
            tuple(value.tensor for value in stage.inputs + stage.weights),
            tuple(value.tensor for value in stage.outputs),
            precision.decided_outputs(stage),
            sum(op.multiply_adds for op in stage.ops),
            stage.kernel,
            len(stage.weights),
        )
        for name, stage in progress(cut.stages.items(), "Writing stages")
    }
    constants = {**cut.constants, **{cut.inputs[name]: examples[0][name] for name in interface.state}}
    plan = Plan(
        tensors=cut.tensors,
        stages=stages,
        steps=cut.steps,
        inputs=cut.inputs,
        outputs=cut.outputs,
        constants={name: writer.add_array(WEIGHT_FOLDER, array) for name, array in constants.items()},
        state=interface.state,
        row_counts=interface.row_counts,
        persistent=interface.persistent,
        budgets=interface.budgets,
        status=cut.status,
        failures=failures,
        setup_step_count=cut.setup_step_count,
    )

    def stored(arrays: dict[str, Array]) -> dict[str, str]:
        return {name: writer.add_array(REFERENCE_FOLDER, array) for name, array in arrays.items()}

    walker = references.Walker(plan, constants, recorder.evaluate)
    recorded = []
    for example in progress(examples, "Running the examples"):
        frame = walker.run(example)
        recorded.append(Example(stored(example), stored(frame.outputs), frame.route, frame.failure))

    half_tensors = precision.place_half(cut, recorder.peaks)
    for name, stage in cut.stages.items():

        def ports(values: list[Value], half_ports: set[Value] = stage.half_ports) -> tuple[Tensor, ...]:
            return tuple(replace(value.tensor, half=value in half_ports) for value in values)

        half_file = writer.add_stage(name, to_onnx(stage, recorder.store_weight, half=True))
        files = {**stages[name].files, "fp16": half_file}
        inputs, outputs = ports(stage.inputs + stage.weights), ports(stage.outputs)
        stages[name] = replace(stages[name], files=files, inputs=inputs, outputs=outputs)
    tensors = {name: replace(tensor, half=name in half_tensors) for name, tensor in cut.tensors.items()}
    writer.finish(replace(plan, tensors=tensors, stages=stages), tuple(recorded), recorder.stage_references)


class _Recorder:
    """Runs stages with a probe on every float, to learn its range, and keeps each call site's first outputs."""

    def __init__(self, writer: BundleWriter, cut: Cut) -> None:
        self.peaks: dict[Value, float] = {}
        self.stage_references: dict[str, tuple[str, ...]] = {}
        self.store_weight = cache(self._store_weight)
        self._writer, self._cut = writer, cut
        self._session = lru_cache(maxsize=64)(self._open_session)
        self._visited: set[str] = set()
        self._room_bytes = STAGE_REFERENCE_LIMIT_BYTES

    def _store_weight(self, value: Value) -> str:
        assert value.constant is not None
        return self._writer.add_array(WEIGHT_FOLDER, value.constant).removeprefix(f"{STAGE_FOLDER}/")

    def _open_session(self, name: str) -> tuple[Any, list[Value]]:
        stage = self._cut.stages[name]
        probes = ranges.probes(stage)
        # A file, so that the weights beside it are found.
        path = self._writer.folder / STAGE_FOLDER / "probe.onnx"
        path.write_bytes(to_onnx(stage, self.store_weight, probes=probes))
        try:
            return plain_session(str(path), threaded=not stage.kernel), list(probes)
        finally:
            path.unlink()

    def evaluate(self, run: Run, inputs: list[Array]) -> list[Array]:
        stage = self._cut.stages[run.stage]
        try:
            session, probes = self._session(run.stage)
            results = run_session(session, inputs)
        except EngineError as error:
            raise ExportError(f"stage '{run.name}' fails on the example inputs: {error}") from error
        outputs, extremes = results[: len(stage.outputs)], np.reshape(results[len(stage.outputs) :], (-1, 2))
        if (found := [array.shape for array in outputs]) != (expected := [value.shape for value in stage.outputs]):
            raise ExportError(f"stage '{run.name}' gives the shapes {found}, where ONNX states {expected}")
        for value, (least, greatest) in zip(probes, extremes.tolist(), strict=True):
            self.peaks[value] = max(self.peaks.get(value, 0.0), ranges.peak_between(least, greatest))
        size_bytes = sum(array.nbytes for array in outputs)
        if run.name not in self._visited and size_bytes <= self._room_bytes:
            self._room_bytes -= size_bytes
            files = tuple(self._writer.add_array(REFERENCE_FOLDER, array) for array in outputs)
            self.stage_references[references.digest(run.stage, inputs[: len(stage.inputs)])] = files
        self._visited.add(run.name)
        return outputs
