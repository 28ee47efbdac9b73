"""Takes out of the frame what depends on persistent inputs alone, such as rays from a camera's calibration."""

from collections.abc import Collection, Iterator

from edgerun.compiler.dead_code import blocks_of, sources
from edgerun.compiler.program import Block, Op, Value


def take_setup_work(main: Block, persistent: Collection[Value]) -> list[Op]:
    """Remove those operators from `main` and the blocks in it. Returns them in an order that can run."""
    always_read = sources(operand for op in main.items if isinstance(op, Op) for operand in op.operands)
    # An input that only gates read may never be given.
    derived = set(persistent).intersection(always_read)
    unchanging = set(derived)  # and what large constants give, which was not folded
    movable: list[Op] = []
    for op in _operators(main):
        if unchanging.issuperset(read := sources(op.operands)):
            movable.append(op)
            unchanging.update(op.outputs)
            if not derived.isdisjoint(read):
                derived.update(op.outputs)
    # Work on constants alone moves only to serve the rest, since what moves is held for good.
    for op in reversed(movable):
        if not derived.isdisjoint(op.outputs):
            derived.update(sources(op.operands))
    taken = [op for op in movable if not derived.isdisjoint(op.outputs)]
    _remove(main, set(taken))
    return taken


def _operators(block: Block) -> Iterator[Op]:
    for item in block.items:
        if isinstance(item, Op):
            yield item
        for inner in blocks_of(item):
            yield from _operators(inner)


def _remove(block: Block, ops: set[Op]) -> None:
    block.items = [item for item in block.items if item not in ops]
    for item in block.items:
        for inner in blocks_of(item):
            _remove(inner, ops)
