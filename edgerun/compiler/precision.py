"""Places FP16: which operators may run in it and which tensors may be stored in it.

FP16 starts at convolutions and matrix products and spreads forward, so arithmetic on raw inputs and coordinates
stays FP32. FP32 is also kept wherever the references leave FP16's range, and on the way back from each decision,
index, divisor and output to the nearest reduction.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from edgerun.compiler import ranges
from edgerun.compiler.cut import Cut
from edgerun.compiler.grouping import overwrites_rows
from edgerun.compiler.program import CONTRACTIONS, QUANTISERS, Op, Value
from edgerun.compiler.shared_weights import settle_precision
from edgerun.compiler.stage import StageGraph, uniform_fill
from edgerun.plan import Copy, Run, walk

Place = str | tuple[StageGraph, Value]  # a tensor, or a stage's port

# A product within both limits, such as a controller's own layer, costs nothing in FP32.
_SMALL_PRODUCT_MULTIPLY_ADDS = 1 << 22
_SMALL_PRODUCT_OPERAND_ELEMENTS = 1 << 16
_COORDINATE_DEPTH = 4  # a product over so few terms is a geometric transform

_MOVES = frozenset({"Concat", "Gather", "Pad", "Slice", "Transpose"})
_LARGE_ELEMENTS = 1 << 16  # moving fewer costs little in either type
_ACCUMULATORS = frozenset(
    {"GlobalAveragePool", "LRN", "LpNormalization"}
    | {f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Prod", "Sum", "SumSquare")}
)
_REDUCTIONS = _ACCUMULATORS | {"GlobalMaxPool", "InstanceNormalization", "LayerNormalization", "ReduceMax", "ReduceMin"}
_ROUNDING = frozenset({"Ceil", "Floor", "Mod", "Round", "Sign"})
# Operands in which a small error becomes a large one.
_SENSITIVE_OPERANDS = {
    **dict.fromkeys([*_ROUNDING, "Cos", "Exp", "Log", "Pow", "Reciprocal", "Sin", "Sqrt", "Tan"], 0),
    "Div": 1,
    "GridSample": 1,
}


def decides(op: Op) -> bool:
    """It turns floats into a discrete choice."""
    if op.type in ("IsInf", "IsNaN") or not any(value.dtype.kind == "f" for value in op.operands):
        return False
    return op.type in _ROUNDING or any(value.dtype.kind != "f" for value in op.outputs)


def decided_outputs(stage: StageGraph) -> tuple[bool, ...]:
    decided: set[Value] = set()
    for op in stage.ops:
        if not decided.isdisjoint(op.operands):
            decided.update(op.outputs)
        elif decides(op) and any(value.constant is None for value in op.operands):
            decided.update(op.outputs[1:] if op.type == "TopK" else op.outputs)
    return tuple(value in decided for value in stage.outputs)


def place_half(cut: Cut, peaks: Mapping[Value, float]) -> set[str]:
    """Fill in each stage's half operators and ports. Returns the tensors that are stored as FP16."""
    # Tensors and ports that a copy or a call joins must have one type.
    joined: defaultdict[Place, set[Place]] = defaultdict(set)
    for step in walk(cut.steps):
        pairs: list[tuple[Place, Place]] = [(step.source, step.target)] if isinstance(step, Copy) else []
        if isinstance(step, Run):
            stage = cut.stages[step.stage]
            names = step.inputs[: len(stage.inputs)] + step.outputs
            pairs += zip(names, [(stage, port) for port in stage.inputs + stage.outputs], strict=True)
            if overwrites_rows(stage.ops[-1]):
                pairs += [(step.inputs[0], step.outputs[0]), (step.inputs[2], step.outputs[0])]
        for first, second in pairs:
            joined[first].add(second)
            joined[second].add(first)

    def spread(places: set[Place], starts: Iterable[Place]) -> bool:
        pending = [place for place in starts if place not in places]
        grew = bool(pending)
        while pending:
            places.add(place := pending.pop())
            pending += joined[place] - places
        return grew

    stages = cut.stages.values()

    def grow(places: set[Place], ports_of: Callable[[StageGraph], list[Value]]) -> None:
        """Add each stage's ports, round after round, until a round adds none."""
        changed = True
        while changed:
            changed = False
            for stage in stages:
                changed |= spread(places, [(stage, port) for port in ports_of(stage)])

    def float_inputs(stage: StageGraph, left_out: set[Place]) -> set[Value]:
        return {port for port in stage.inputs if (stage, port) not in left_out and port.dtype == "float32"}

    exact: set[Place] = set()  # on the way to a decision or an output
    pinned = {stage: ranges.out_of_range(stage, peaks) for stage in stages}

    def exact_inputs(stage: StageGraph) -> list[Value]:
        wanted = _pin_backwards(stage, {port for port in stage.outputs if (stage, port) in exact}, pinned[stage])
        return [port for port in stage.inputs if port in wanted]

    spread(exact, [output.tensor for output in cut.outputs.values()])
    grow(exact, exact_inputs)

    fine: set[Place] = set()  # may hold more than FP16's digits, as a raw input does
    rough: dict[StageGraph, set[Value]] = {}

    def fine_outputs(stage: StageGraph) -> list[Value]:
        rough[stage] = _rough_values(stage, float_inputs(stage, fine), pinned[stage])
        rough[stage].update(filter(_is_plain_fill, stage.outputs))
        return [port for port in stage.outputs if port not in rough[stage]]

    spread(fine, cut.inputs.values())
    grow(fine, fine_outputs)

    single = set(exact)

    def single_ports(stage: StageGraph) -> list[Value]:
        half_inputs = float_inputs(stage, single)
        if (kernel := stage.kernel) and not kernel.overwrites_rows:
            half_values = half_inputs & {stage.inputs[-1]} if kernel.adds_rows else set()
        else:
            stage.half_ops, half_values = _spread_forwards(stage, half_inputs, rough[stage], pinned[stage])
        half_values.update(filter(_is_plain_fill, stage.outputs))
        ports = stage.inputs + stage.outputs
        stage.half_ports = {port for port in ports if port in half_values and (stage, port) not in single}
        return [port for port in ports if port not in half_values]

    unfit = [name for name, array in cut.constants.items() if not ranges.constant_fits(array)]
    spread(single, [*cut.inputs.values(), *unfit])
    grow(single, single_ports)
    half_weights = settle_precision(stages)
    single.update(name for weight, name in cut.shared_weights.items() if weight not in half_weights)
    single.difference_update(cut.shared_weights[weight] for weight in half_weights)
    return {name for name, tensor in cut.tensors.items() if tensor.dtype == "float32" and name not in single}


def _is_plain_fill(value: Value) -> bool:
    """Such as an empty cache or a closed gate's zeros, which may take the type of what later stands in their place."""
    copy = value.made_by("Identity")
    fill = uniform_fill(copy.operands[0]) if copy and value.dtype == "float32" else None
    return fill is not None and ranges.constant_fits(fill)


def _is_coordinate_transform(op: Op) -> bool:
    return op.type in ("Einsum", "Gemm", "MatMul") and op.multiply_adds <= _COORDINATE_DEPTH * op.outputs[0].size


def _is_large_product(op: Op) -> bool:
    """Itself a reduction, and where FP16 pays."""
    if op.type not in CONTRACTIONS or _is_coordinate_transform(op):
        return False
    largest_operand = max(value.size for value in op.operands)
    return op.multiply_adds > _SMALL_PRODUCT_MULTIPLY_ADDS or largest_operand > _SMALL_PRODUCT_OPERAND_ELEMENTS


def _pin_backwards(stage: StageGraph, exact_outputs: set[Value], pinned: set[Op]) -> set[Value]:
    """Add to the operators that stay FP32. Returns the values that must reach them unrounded."""
    wanted = set(exact_outputs)
    for op in reversed(stage.ops):
        on_path = not _is_large_product(op) and not wanted.isdisjoint(op.outputs)
        quantised = op.type in QUANTISERS or any(value.made_by("DequantizeLinear") for value in op.operands)
        sensitive = op.operands[_SENSITIVE_OPERANDS[op.type]] if op.type in _SENSITIVE_OPERANDS else None
        if sensitive and (sensitive.constant is None or op.type == "GridSample"):
            pinned.add(op)
            wanted.add(sensitive)
        if on_path or quantised or decides(op) or op.type in {"Cast", *_ACCUMULATORS}:
            pinned.add(op)
        if not quantised and op.type not in _REDUCTIONS and (on_path or decides(op)):
            wanted.update(value for value in op.operands if value.dtype == "float32")
    return wanted


def _starts_half(op: Op) -> bool:
    return op.type in CONTRACTIONS and not _is_coordinate_transform(op)


def _rough_values(stage: StageGraph, rough_inputs: set[Value], pinned: set[Op]) -> set[Value]:
    """What FP16 reaches, and the sums and means of that, such as a pillar's mean of its points' features."""
    rough = set(rough_inputs)
    for op in stage.ops:
        if op not in pinned:
            is_rough = _starts_half(op) or not rough.isdisjoint(op.operands)
        else:
            summed = {"ScatterND": op.operands[-1], "Div": op.operands[0]}.get(op.type)
            is_rough = summed in rough or (op.type in _MOVES | {"Reshape"} and op.operands[0] in rough)
        if is_rough:
            rough.update(value for value in op.outputs if value.dtype == "float32")
    return rough


def _spread_forwards(
    stage: StageGraph, half_inputs: set[Value], rough: set[Value], pinned: set[Op]
) -> tuple[set[Op], set[Value]]:
    half_ops: set[Op] = set()
    half_values = set(half_inputs)
    for op in stage.ops:
        moves_much = op.type in _MOVES and op.operands[0] in rough and op.outputs[0].size >= _LARGE_ELEMENTS
        starts = _starts_half(op) or moves_much
        if op not in pinned and (starts or not half_values.isdisjoint(op.operands)):
            half_ops.add(op)
            half_values.update(value for value in op.outputs if value.dtype == "float32")
    return half_ops, half_values
