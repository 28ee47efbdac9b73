"""Cuts a Program at its decisions: stages become Run steps, and values that meet after a decision become Copy steps."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgerun.compiler import copy_back, grouping
from edgerun.compiler.coalesce import UNDEFINED, coalesce
from edgerun.compiler.dead_code import blocks_of, remove_dead_code, sources
from edgerun.compiler.hoist import hoist_shared_work
from edgerun.compiler.in_place import InPlaceWrites
from edgerun.compiler.long_rows import LongRows
from edgerun.compiler.program import Block, Branch, Loop, Op, Program, Value
from edgerun.compiler.setup_work import take_setup_work
from edgerun.compiler.shared_weights import share_weights
from edgerun.compiler.simplify import Simplifier
from edgerun.compiler.stage import StageGraph, collect, kernel_ports
from edgerun.errors import ExportError
from edgerun.memory import SMALL_COPY_BYTES
from edgerun.plan import Array, Copy, If, Output, Run, Step, Tensor, While, reads, walk, writes


@dataclass(frozen=True)
class Cut:
    tensors: dict[str, Tensor]
    stages: dict[str, StageGraph]
    steps: tuple[Step, ...]
    inputs: dict[str, str]
    outputs: dict[str, Output]
    constants: dict[str, Array]
    shared_weights: dict[Value, str]
    status: str | None
    setup_step_count: int


def cut(program: Program, persistent: Collection[str]) -> Cut:
    """`persistent` names the inputs that keep their value from frame to frame."""
    main = Block(program.items, [*program.outputs.values(), *([program.status] if program.status else [])])
    _read_predicates_in_place(main)
    for rewriter in (InPlaceWrites(), Simplifier(), LongRows()):
        rewriter.visit(main)
    remove_dead_code(main)
    setup = Block([*take_setup_work(main, [program.inputs[name] for name in persistent])])
    hoist_shared_work(main, set(program.inputs.values()))
    for block in (setup, main):
        _give_storage(block)

    cutter = _Cutter(program, setup, main, tails=set())
    if tails := copy_back.tail_ops(cutter.steps, cutter.graphs):
        cutter = _Cutter(program, setup, main, tails)
    weights = {weight: cutter.new_constant(weight) for weight in share_weights(cutter.stages.values())}
    by_stage = {name: [weights[weight] for weight in stage.weights] for name, stage in cutter.stages.items()}
    steps = _with_weights(cutter.steps, by_stage)
    used = {*cutter.inputs.values(), *(tensor for step in walk(steps) for tensor in (*reads(step), *writes(step)))}
    return Cut(
        {name: tensor for name, tensor in cutter.tensors.items() if name in used},
        cutter.stages,
        steps,
        cutter.inputs,
        {
            name: Output(result, value.shape)
            for (name, value), result in zip(program.outputs.items(), cutter.results, strict=False)
        },
        cutter.constants,
        weights,
        cutter.results[-1] if program.status else None,
        cutter.setup_step_count,
    )


def _with_weights(steps: Sequence[Step], by_stage: Mapping[str, list[str]]) -> tuple[Step, ...]:
    def completed(step: Step) -> Step:
        if isinstance(step, Run):
            return replace(step, inputs=(*step.inputs, *by_stage[step.stage]))
        return step if isinstance(step, Copy) else replace(step, body=_with_weights(step.body, by_stage))

    return tuple(map(completed, steps))


def _read_predicates_in_place(block: Block) -> None:
    """A gate on `mask[i]` reads that byte of the mask, so a controller's stage has one output and not one a gate."""
    for item in block.items:
        if isinstance(item, Branch) and (gather := item.predicate.storage.made_by("Gather")):
            mask, index = gather.operands
            if index.constant is not None and mask.size == mask.shape[gather.attributes.get("axis", 0)]:
                item.predicate, item.predicate_index = mask, index.constant.item()
        for inner in blocks_of(item):
            _read_predicates_in_place(inner)


def _give_storage(block: Block) -> None:
    """Branches, loops and kernels read the arena, so a floating value that they take is first written there."""
    items = block.items
    block.items = []

    def stored(value: Value) -> Value:
        source = value.storage.producer
        if source is None or not source.floating:
            return value
        copy = Op("Identity", [value], {}, [value.like()], source.module)
        copy.outputs[0].producer = copy
        block.items.append(copy)
        return copy.outputs[0]

    for item in items:
        if isinstance(item, Branch):
            item.predicate = stored(item.predicate)
            for position, output in enumerate(item.outputs):
                if output in item.undefined:
                    item.skipped.results[position] = output
        elif isinstance(item, Loop):
            item.initial = [stored(value) for value in item.initial]
        elif grouping.is_kernel(item):
            for position in kernel_ports(item):
                item.inputs[position] = stored(item.operands[position])
        for inner in blocks_of(item):
            _give_storage(inner)
        block.items.append(item)
    block.results = [stored(value) for value in block.results]


class _Cutter:
    """Makes the steps, with their needless copies removed. The operators in `tails` run after the rest of a stage."""

    def __init__(self, program: Program, setup: Block, main: Block, tails: set[Op]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, Array] = {}
        self.stages: dict[str, StageGraph] = {}
        self.graphs: dict[str, StageGraph] = {}  # by Run, though equal ones share a stage
        self._preferred: list[Copy] = []  # copies that a skipped branch would pay for
        self._tensor_names: dict[Value, str] = {}
        self._stage_names: dict[Any, str] = {}
        self._name_counts: Counter[str] = Counter()
        self._read_counts = Counter(grouping.all_reads(Block(setup.items + main.items, main.results)))
        self._loop: str | None = None
        self._tails = tails

        self.inputs = {name: self.tensor(value) for name, value in program.inputs.items()}
        setup_steps = self.block(setup, "setup")
        steps = setup_steps + self.block(main, "main")
        results = [self.new_tensor(value) for value in main.results]
        steps += _copies([self.tensor(value) for value in main.results], results)
        read_only = {*self.inputs.values(), *self.constants, *(name for step in setup_steps for name in writes(step))}
        in_place = {name for name, stage in self.stages.items() if grouping.overwrites_rows(stage.ops[-1])}
        self.steps, home = coalesce(steps, results, read_only, self._preferred, in_place)
        self.results, self.setup_step_count = list(map(home, results)), len(setup_steps)

    def new_tensor(self, like: Value) -> str:
        name = f"t{len(self.tensors)}"
        self.tensors[name] = like.tensor
        return name

    def new_constant(self, value: Value) -> str:
        assert value.constant is not None
        self.constants[name := self.new_tensor(value)] = value.constant
        return name

    def tensor(self, value: Value) -> str:
        value = value.storage
        if value not in self._tensor_names:
            self._tensor_names[value] = self.new_tensor(value) if value.constant is None else self.new_constant(value)
        return self._tensor_names[value]

    def block(self, block: Block, name: str) -> list[Step]:
        steps: list[Step] = []
        for entry in grouping.group(block):
            if isinstance(entry, list):
                parts = [op for op in entry if op not in self._tails], [op for op in entry if op in self._tails]
                steps += [self._run(part, name) for part in parts if part]
            else:
                steps += self._branch(entry) if isinstance(entry, Branch) else self._while(entry)
        # Small defaults, such as each gate's clean status, are written first and together.
        return sorted(steps, key=lambda step: not self._is_small_default(step))

    def _is_small_default(self, step: Step) -> bool:
        constant = self.constants.get(step.source) if isinstance(step, Copy) else None
        return constant is not None and constant.nbytes <= SMALL_COPY_BYTES

    def _run(self, members: list[Op], block_name: str) -> Run:
        own_reads = Counter(sources(value for op in members for value in op.operands))
        stage = collect(members, lambda value: self._read_counts[value] > own_reads[value])
        stage.check_for_tensorrt()
        name = stage.module() or block_name
        inputs = stage.inputs
        if kernel := stage.kernel:
            name, inputs = f"{name}.{kernel.name}", [members[0].operands[port] for port in kernel_ports(members[0])]
        elif members[0] in self._tails:
            name = f"{name}.tail"
        self._name_counts[name] += 1
        if self._name_counts[name] > 1:
            name = f"{name}#{self._name_counts[name]}"
        self.graphs[name] = stage
        shared = self._stage_names.setdefault(stage.identity(), name)
        self.stages.setdefault(shared, stage)
        return Run(name, shared, tuple(map(self.tensor, inputs)), tuple(map(self.tensor, stage.outputs)))

    def _branch(self, branch: Branch) -> list[Step]:
        """What one side only passes on is copied before the decision, so most branches need no second If."""
        if branch.optional and self._loop is not None:
            raise ExportError(f"gate '{branch.name}' is optional inside loop '{self._loop}'; leave `optional` out")
        sides = (branch.skipped, branch.taken)
        name = f"{branch.name}[{branch.label}]" if branch.kind == "arm" else branch.name
        made = [{value for item in side.items for value in item.outputs} for side in sides]
        bodies = [self.block(side, name) for side in sides]
        before: list[Step] = []
        for position, output in enumerate(branch.outputs):
            target = self.tensor(output)
            results = [side.results[position].storage for side in sides]
            passing = next((side for side in (0, 1) if results[side] not in made[side]), None)
            if passing is None or output in branch.undefined:
                before.append(Copy(UNDEFINED, target))
            else:
                self._preferred.append(Copy(self.tensor(results[passing]), target))
                before.append(self._preferred[-1])
            for side in (0, 1):
                if side != passing:
                    bodies[side].append(Copy(self.tensor(results[side]), target))
        predicate, index = self.tensor(branch.predicate), branch.predicate_index
        taken = If(
            branch.name,
            branch.kind,
            predicate,
            index,
            tuple(bodies[1]),
            branch.label,
            branch.optional,
        )
        return [*before, taken, *([replace(taken, kind="else", body=tuple(bodies[0]))] if bodies[0] else [])]

    def _while(self, loop: Loop) -> list[Step]:
        carries = [self.tensor(carry) for carry in loop.carries]
        self._tensor_names.update(zip(loop.outputs, carries, strict=True))
        outer, self._loop = self._loop, loop.name
        body = self.block(loop.body, loop.name)
        self._loop = outer
        # Through temporaries, because a step may hand one carry to another.
        temporaries = [self.new_tensor(carry) for carry in loop.carries]
        body += _copies([self.tensor(result) for result in loop.body.results], temporaries) + _copies(
            temporaries, carries
        )
        starts = _copies([self.tensor(start) for start in loop.initial], carries)
        return [*starts, While(loop.name, carries[0], loop.max_trips, tuple(body))]


def _copies(source_names: Sequence[str], target_names: Sequence[str]) -> list[Step]:
    return [Copy(source, target) for source, target in zip(source_names, target_names, strict=True)]
