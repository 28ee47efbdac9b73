"""What each stage should give: the plan run in FP32 on the CPU, with every branch forced once."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from edgerun.backends.onnx_runtime import plain_session, run_session
from edgerun.bundle import Bundle
from edgerun.plan import Array, Copy, If, Plan, Run, Step, While, walk
from edgerun.route import RouteTable

Evaluate = Callable[[Run, list[Array]], list[Array]]


@dataclass(frozen=True)
class ReferenceFrame:
    outputs: dict[str, Array]
    route: dict[str, int]
    failure: str | None


class Walker:
    """Runs frames by `evaluate`. A branch that no frame has taken yet is also run, and its results are dropped."""

    def __init__(self, plan: Plan, constants: Mapping[str, Array], evaluate: Evaluate) -> None:
        self._plan, self._constants, self._evaluate = plan, constants, evaluate
        self._table = RouteTable(plan)
        self._visited: set[str] = set()

    def run(self, inputs: Mapping[str, Array]) -> ReferenceFrame:
        plan, words = self._plan, [0] * self._table.word_count
        arrays = {**self._constants, **{plan.inputs[name]: array for name, array in inputs.items()}}
        self._steps(plan.steps, arrays, words)
        outputs = {
            name: self._read(arrays, output.tensor).reshape(output.shape) for name, output in plan.outputs.items()
        }
        failure = plan.failure(self._read(arrays, plan.status).item()) if plan.status else None
        return ReferenceFrame(outputs, self._table.route(words), failure)

    def _steps(self, steps: Sequence[Step], arrays: dict[str, Array], words: list[int]) -> None:
        for step in steps:
            if isinstance(step, Run):
                ports = self._plan.stages[step.stage].inputs
                inputs = [
                    self._read(arrays, name).reshape(port.shape) for name, port in zip(step.inputs, ports, strict=True)
                ]
                arrays.update(zip(step.outputs, self._evaluate(step, inputs), strict=True))
                self._visited.add(step.name)
            elif isinstance(step, Copy):
                arrays[step.target] = self._read(arrays, step.source)
            else:
                self._control(step, arrays, words)

    def _control(self, step: If | While, arrays: dict[str, Array], words: list[int]) -> None:
        index, wanted, limit = (
            (step.index, step.kind != "else", 1) if isinstance(step, If) else (0, True, step.max_trips)
        )
        trips = 0
        while trips < limit and self._read(arrays, step.predicate).flat[index] == wanted:
            trips += 1
            words[self._table.count_word(step)] += 1
            if isinstance(step, If) and step.kind == "arm":
                words[self._table.extra_word(step)] = step.label + 1
            self._steps(step.body, arrays, words)
        if any(isinstance(inner, Run) and inner.name not in self._visited for inner in walk(step.body)):
            self._steps(step.body, dict(arrays), list(words))

    def _read(self, arrays: Mapping[str, Array], name: str) -> Array:
        # A switch's result is undefined until one of its arms has run, and may be copied before that.
        tensor = self._plan.tensors[name]
        return arrays[name] if name in arrays else np.zeros(tensor.shape, tensor.dtype)


def digest(stage: str, inputs: Sequence[Array]) -> str:
    """Names one call of a stage, so that stored outputs are used only for the very inputs that gave them."""
    hashed = hashlib.sha256(stage.encode())
    for array in inputs:
        hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()[:32]


def visit_references(bundle: Bundle, visit: Callable[[Run, list[Array], list[Array]], None]) -> None:
    """Call `visit(run, inputs, outputs)` once for each call site, in the order in which the examples reach them."""
    plan, stored = bundle.plan, bundle.manifest.stage_references
    visited: set[str] = set()

    @lru_cache(maxsize=64)
    def session(name: str) -> object:
        stage = plan.stages[name]
        return plain_session(str(bundle.file(stage.files["fp32"])), threaded=not stage.kernel)

    def evaluate(run: Run, inputs: list[Array]) -> list[Array]:
        if files := stored.get(digest(run.stage, inputs[: len(plan.stages[run.stage].data_inputs)])):
            outputs = [
                bundle.array(file, port) for file, port in zip(files, plan.stages[run.stage].outputs, strict=True)
            ]
        else:
            outputs = run_session(session(run.stage), inputs)
        if run.name not in visited:
            visited.add(run.name)
            visit(run, inputs, outputs)
        return outputs

    constants = {name: bundle.array(file, plan.tensors[name]) for name, file in plan.constants.items()}
    # The first example reaches every stage, by its own route or by force.
    Walker(plan, constants, evaluate).run(bundle.example_inputs(bundle.manifest.examples[0]))
