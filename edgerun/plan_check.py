"""Refuses a plan that contradicts itself or passes a limit. Executors trust a plan with raw addresses."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import get_args

from edgerun.plan import (
    BUDGET_INPUT,
    MAX_LOOP_TRIPS,
    Copy,
    If,
    Plan,
    Precision,
    Run,
    Stage,
    Step,
    Tensor,
    While,
    walk,
    writes,
)
from edgerun.stage_file import DTYPES

MAX_STEPS = 100_000
MAX_NESTING = 100
MAX_TENSOR_BYTES = 32 << 30
_MAX_AXES = 32  # NumPy's
_MAX_LABEL = 2**31 - 2  # a route word holds the label plus one
_DTYPES = frozenset(DTYPES.values())
_KERNEL_DTYPES = ("float32", "int32", "int64")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # neither C nor UTF-8 can carry these


def check_plan(plan: Plan) -> None:
    """Raises ValueError with the first fault."""
    _check_counts(plan.steps)
    for name, tensor in plan.tensors.items():
        _check_tensor(f"tensor '{name}'", tensor)
    for name, stage in plan.stages.items():
        _check_stage(f"stage '{name}'", stage)
    _check_block(plan, plan.steps, in_loop=False)
    names = Counter(step.name for step in walk(plan.steps) if isinstance(step, Run))
    for name, count in names.items():
        require(count == 1, f"{count} steps are named '{name}'")
    _check_interface(plan)
    require(len(plan.setup_steps) == plan.setup_step_count, "a set-up step is not a stage")
    decisions = (step.name for step in walk(plan.steps) if isinstance(step, If | While))
    for text in (*plan.inputs, *plan.outputs, *plan.stages, *names, *decisions, *plan.failures):
        require(not _NOT_TEXT.search(text), f"the name {text!r} holds a character that is not text")


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        require(name in known, f"there is no {what} '{name}'")


def check_step_count(count: int) -> None:
    require(count <= MAX_STEPS, f"the plan is over the limit of {MAX_STEPS:,} steps")


def _check_counts(steps: Sequence[Step]) -> None:
    count, depth = 0, 0
    while steps:
        count += len(steps)
        check_step_count(count)
        require(depth <= MAX_NESTING, f"decisions nest past the limit of {MAX_NESTING} levels")
        steps, depth = [inner for step in steps if isinstance(step, If | While) for inner in step.body], depth + 1


def _check_tensor(what: str, tensor: Tensor) -> None:
    require(tensor.dtype in _DTYPES, f"{what} has the type {tensor.dtype!r:.40}")
    require(tensor.dtype == "float32" or not tensor.half, f"{what} is {tensor.dtype}, which has no half")
    require(len(tensor.shape) <= _MAX_AXES, f"{what} is over the limit of {_MAX_AXES} axes")
    require(min(tensor.shape, default=0) >= 0, f"{what} has a negative extent")
    # An empty axis must not hide a huge one.
    size_bytes = math.prod(filter(None, tensor.shape)) * tensor.numpy_dtype().itemsize
    require(size_bytes <= MAX_TENSOR_BYTES, f"{what} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.half, math.prod(first.shape)) == (second.dtype, second.half, math.prod(second.shape))


def _check_stage(what: str, stage: Stage) -> None:
    for port in stage.inputs + stage.outputs:
        _check_tensor(f"a port of {what}", port)
    require(len(stage.files) == len(get_args(Precision)), f"{what} lacks the file of a precision")
    require(len(stage.decided) == len(stage.outputs), f"{what} does not say of each output whether it is decided")
    require(stage.multiply_adds >= 0, f"{what} has a negative amount of work")
    require(0 <= stage.shared_weights <= len(stage.inputs), f"{what} has more shared weights than inputs")
    if stage.kernel:
        require(_fits_kernel(stage), f"{what} has ports or options that the {stage.kernel.name} kernel does not take")


def _fits_kernel(stage: Stage) -> bool:
    assert stage.kernel is not None
    name, options, inputs, outputs = stage.kernel.name, stage.kernel.options, stage.inputs, stage.outputs
    if not inputs or not outputs:
        return False
    first, result = inputs[0], outputs[0]
    if name == "compact":
        places = Tensor(first.shape, "int64")
        wanted = (places, places, Tensor((), "int64"))
        fit = len(outputs) == len(wanted) and all(map(_same_bytes, outputs, wanted))
        return fit and not options and len(inputs) == len(first.shape) == 1 and first.dtype == "bool"
    computes = len(outputs) == 1 and result.dtype in _KERNEL_DTYPES and not result.half
    if name == "prefix_sum":
        flags = options.keys() == {"exclusive", "reverse"} and {*options.values()} <= {0, 1}
        return computes and flags and inputs == outputs and len(first.shape) == 3
    item_bytes, fill_bits = result.numpy_dtype().itemsize, options.get("fill_bits", 0)
    overwrites = options == {"reduction": "none"} and len(outputs) == 1 and item_bytes > 1
    reduces = computes and options.get("reduction") in ("add", "mul", "max", "min")
    rows, table = inputs[-1].shape[:1], () if "fill_bits" in options else (result,)
    updates = replace(result, half=inputs[-1].half) if stage.kernel.adds_rows else result
    return (
        (overwrites or reduces)
        and options.keys() <= {"reduction", "fill_bits"}
        and isinstance(fill_bits, int)
        and 0 <= fill_bits < 1 << 8 * item_bytes
        and len(result.shape) == 2
        and len(rows) == 1
        and inputs == (*table, Tensor((*rows, 1), "int64"), replace(updates, shape=(*rows, result.shape[1])))
    )


def _check_block(plan: Plan, steps: Sequence[Step], in_loop: bool) -> None:
    for previous, step in zip([None, *steps], steps, strict=False):
        if isinstance(step, Run):
            _check_run(plan, step)
        elif isinstance(step, Copy):
            require_known("tensor", (step.source, step.target), plan.tensors)
            fits = _same_bytes(plan.tensors[step.source], plan.tensors[step.target])
            require(fits, f"'{step.source}' is copied to '{step.target}', which has another size or type")
        else:
            _check_decision(plan, step, previous, in_loop)
            _check_block(plan, step.body, in_loop or isinstance(step, While))


def _check_run(plan: Plan, run: Run) -> None:
    require_known("stage", [run.stage], plan.stages)
    require_known("tensor", run.inputs + run.outputs, plan.tensors)
    stage = plan.stages[run.stage]
    for names, ports in ((run.inputs, stage.inputs), (run.outputs, stage.outputs)):
        require(len(names) == len(ports), f"step '{run.name}' has {len(names)} tensors for {len(ports)} ports")
        for name, port in zip(names, ports, strict=True):
            if not _same_bytes(plan.tensors[name], port):
                raise ValueError(f"step '{run.name}' puts '{name}' ({plan.tensors[name]}) where its stage has {port}")
    # A scatter may update its table in place.
    scatters_into_input = stage.kernel and stage.kernel.name == "scatter" and "fill_bits" not in stage.kernel.options
    only_read = run.inputs[1:] if scatters_into_input else run.inputs
    apart = len(set(run.outputs).difference(only_read)) == len(run.outputs)
    require(apart, f"an output of step '{run.name}' overlaps another of its tensors")


def _check_decision(plan: Plan, step: If | While, previous: Step | None, in_loop: bool) -> None:
    require_known("tensor", [step.predicate], plan.tensors)
    predicate, index = plan.tensors[step.predicate], step.index if isinstance(step, If) else 0
    is_flag = predicate.dtype == "bool" and 0 <= index < math.prod(predicate.shape)
    require(is_flag, f"'{step.name}' decides by entry {index} of {predicate}, which is not a bool")
    if isinstance(step, While):
        require(
            0 <= step.max_trips <= MAX_LOOP_TRIPS, f"loop '{step.name}' is over the limit of {MAX_LOOP_TRIPS:,} trips"
        )
        return
    require(0 <= step.label <= _MAX_LABEL, f"an arm of '{step.name}' has the label {step.label}")
    require(not (step.optional and in_loop), f"gate '{step.name}' is optional inside a loop")
    if step.optional and step.kind == "else":
        require(isinstance(previous, If) and previous.guarded, f"the other side of '{step.name}' follows no such gate")


def _check_interface(plan: Plan) -> None:
    require(plan.outputs, "the plan has no output")
    require_known("tensor", [*plan.inputs.values(), *plan.constants, *plan.results], plan.tensors)
    require_known("input", [*plan.state, *plan.persistent, *plan.row_counts, *plan.row_counts.values()], plan.inputs)
    require_known("output", plan.state.values(), plan.outputs)
    for tensor in (*plan.inputs.values(), *plan.results):
        require(not plan.tensors[tensor].half, f"tensor '{tensor}' is half, though the host reads or writes it")
    # The host fills the next frame's inputs, and the state, while it still holds this frame's results.
    require(set(plan.results).isdisjoint(plan.inputs.values()), "an input is also a result, with no copy between")
    written = {tensor for step in walk(plan.steps) for tensor in writes(step)}
    for tensor in plan.results:
        require(tensor in written or tensor in plan.constants, f"no step writes the result '{tensor}'")
    for name, output in plan.outputs.items():
        _check_tensor(f"output '{name}'", plan.output_type(name))
        require(_same_bytes(plan.output_type(name), plan.tensors[output.tensor]), f"output '{name}' has another size")
    types = {name: plan.tensors[tensor] for name, tensor in plan.inputs.items()}
    for name, source in plan.state.items():
        require(plan.inputs[name] in plan.constants, f"state '{name}' has no initial value")
        require(_same_bytes(types[name], plan.output_type(source)), f"state '{name}' does not fit '{source}'")
    for name in plan.row_counts:
        require(types[name].shape and all(types[name].shape), f"input '{name}' has a capacity, but no rows")
    require(not plan.budgets or BUDGET_INPUT in types, f"the plan has budgets, but no input '{BUDGET_INPUT}'")
    require(all(abs(budget) < 2**63 for budget in plan.budgets), "a budget is out of range")
    for name in (*plan.row_counts.values(), *([BUDGET_INPUT] if plan.budgets else [])):
        require(name not in plan.state, f"input '{name}' is filled by the runtime, and cannot be state")
    if plan.status is not None:
        require_known("tensor", [plan.status], plan.tensors)
        require(_same_bytes(plan.tensors[plan.status], Tensor((), "int32")), "the status is not one int32")
