"""Groups a block's operators into stages.

Branches, loops and kernels are barriers. Operators that wait for the same barriers form one stage. So all of a
controller's predicates come from one stage, and two sensors' branches stay apart until they really meet.
"""

from collections import defaultdict

from edgerun import markers
from edgerun.compiler.dead_code import blocks_of, sources
from edgerun.compiler.program import Block, Branch, Item, Loop, Op, Value

Group = list[Op]


def is_kernel(op: Op) -> bool:
    """What TensorRT 10.3 lacks, may not capture, or cannot do in place."""
    return op.type in ("CumSum", markers.COMPACT) or "reduction" in op.attributes


def overwrites_rows(item: Item) -> bool:
    return isinstance(item, Op) and item.attributes.get("reduction") == "none"


def group(block: Block) -> list[Group | Branch | Loop]:
    """The block's stages and control steps, in an order that can run."""
    waits: dict[Value, int] = {}  # bit masks over the barriers
    groups: defaultdict[int, Group] = defaultdict(list)
    barriers: list[Item] = []
    read_by_barriers = set(sources(block.results))
    for item in block.items:
        read, mask = _reads(item), 0
        for value in read:
            mask |= waits.get(value, 0)
        if isinstance(item, Op) and not is_kernel(item):
            groups[mask].append(item)
        else:
            # A cache's keys and values are waited for together, which keeps the attention on them in one stage.
            twins = barriers[-1].outputs if barriers and overwrites_rows(barriers[-1]) and overwrites_rows(item) else []
            mask |= 1 << len(barriers)
            for twin in twins:
                mask = waits[twin] = waits[twin] | mask
            barriers.append(item)
            read_by_barriers.update(read)
        waits.update(dict.fromkeys(item.outputs, mask))
    _merge_light_groups(groups, waits, read_by_barriers)

    # A group runs as soon as its last barrier has.
    ordered: list[tuple[int, int, Group | Branch | Loop]] = [
        (position + 1, -1, [item] if isinstance(item, Op) else item) for position, item in enumerate(barriers)
    ]
    ordered += [(mask.bit_length(), mask, ops) for mask, ops in groups.items()]
    return [entry for _, _, entry in sorted(ordered, key=lambda entry: entry[:2])]


def _merge_light_groups(groups: dict[int, Group], waits: dict[Value, int], read_by_barriers: set[Value]) -> None:
    """A few cheap operators that feed just one other stage are not worth a stage of their own."""
    readers: defaultdict[int, set[int]] = defaultdict(set)
    for mask, ops in groups.items():
        for value in sources(operand for op in ops for operand in op.operands):
            if value.producer and value in waits and not is_kernel(value.producer) and waits[value] != mask:
                readers[waits[value]].add(mask)
    merged_into: dict[int, int] = {}
    for mask in sorted(groups, reverse=True):
        targets = {merged_into.get(reader, reader) for reader in readers[mask]}
        heavy_or_needed = any(op.multiply_adds or not read_by_barriers.isdisjoint(op.outputs) for op in groups[mask])
        if len(targets) == 1 and not heavy_or_needed:
            merged_into[mask] = targets.pop()
            groups[merged_into[mask]] += groups.pop(mask)


def _reads(item: Item) -> list[Value]:
    """Every computed value that an item or anything nested in it reads."""
    if isinstance(item, Op):
        return sources(item.operands)
    found = sources([item.predicate] if isinstance(item, Branch) else item.initial)
    for block in blocks_of(item):
        found += sources(block.results)
        for inner in block.items:
            found += _reads(inner)
    return found


def all_reads(block: Block) -> list[Value]:
    return [*sources(block.results), *(value for item in block.items for value in _reads(item))]
