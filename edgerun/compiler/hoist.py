"""Computes once what many gates would each compute: an attention mask, the guard of an index, a position code."""

from collections import Counter
from collections.abc import Collection, Hashable

from edgerun.compiler.dead_code import blocks_of
from edgerun.compiler.grouping import is_kernel
from edgerun.compiler.program import Block, Branch, Item, Op, Value
from edgerun.compiler.substitute import substitute

# Hoisted work is done even when every gate stays closed, which two gates would not repay.
_FEWEST_GATES = 3


def hoist_shared_work(block: Block, inputs: Collection[Value]) -> None:
    """What reads one of `inputs` stays in its gate, since a frame may leave that input out."""
    for item in block.items:
        for inner in blocks_of(item):
            hoist_shared_work(inner, inputs)
    numbers: dict[Hashable, int] = {}
    movable = {
        item: _movable(item.taken, inputs, numbers)
        for item in block.items
        if isinstance(item, Branch) and item.kind == "gate"
    }
    gate_counts = Counter(number for ops in movable.values() for number in set(ops.values()))
    hoisted: dict[int, Op] = {}
    replacements: dict[Value, Value] = {}
    items: list[Item] = []
    for item in block.items:
        if isinstance(item, Branch) and item in movable:
            shared = {op: number for op, number in movable[item].items() if gate_counts[number] >= _FEWEST_GATES}
            item.taken.items = [inner for inner in item.taken.items if inner not in shared]
            for op, number in shared.items():
                if hoisted.setdefault(number, op) is op:
                    items.append(op)
                else:
                    replacements.update(zip(op.outputs, hoisted[number].outputs, strict=True))
        items.append(item)
    block.items = items
    if replacements:
        substitute(block, replacements)


def _movable(body: Block, inputs: Collection[Value], numbers: dict[Hashable, int]) -> dict[Op, int]:
    """The light operators that need nothing else from `body`. Those that compute the same get the same number."""
    found: dict[Op, int] = {}
    made_inside = {value for item in body.items for value in item.outputs}

    def number_of(op: Op) -> int | None:
        operands = [value and identity_of(value) for value in op.inputs]
        if any(value and operand is None for value, operand in zip(op.inputs, operands, strict=True)):
            return None
        return numbers.setdefault((op.type, repr(op.attributes), len(op.outputs), *operands), len(numbers))

    def identity_of(value: Value) -> Hashable | None:
        op = value.producer
        if op is None or not (op.floating or value in made_inside):
            return None if value in made_inside or value in inputs else value
        number = number_of(op) if op.floating else found.get(op)
        return None if number is None else (number, op.outputs.index(value))

    for op in body.items:
        if isinstance(op, Op) and not (op.multiply_adds or is_kernel(op)) and (number := number_of(op)) is not None:
            found[op] = number
    return found
