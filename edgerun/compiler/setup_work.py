"""Takes out of the frame what depends on persistent inputs alone, such as rays from a camera's calibration."""

from collections.abc import Collection

from edgerun.compiler.dead_code import blocks_of, sources
from edgerun.compiler.program import Block, Op, Value


def take_setup_work(main: Block, persistent: Collection[Value]) -> list[Op]:
    """Remove those operators from `main` and the blocks in it. Returns them in an order that can run."""
    always_read = sources(operand for op in main.items if isinstance(op, Op) for operand in op.operands)
    # An input that only gates read may never be given.
    settled = set(persistent).intersection(always_read)
    taken: list[Op] = []

    def visit(block: Block) -> None:
        items, block.items = block.items, []
        for item in items:
            if isinstance(item, Op) and (read := sources(item.operands)) and settled.issuperset(read):
                settled.update(item.outputs)
                taken.append(item)
                continue
            block.items.append(item)
            for inner in blocks_of(item):
                visit(inner)

    if settled:
        visit(main)
    return taken
