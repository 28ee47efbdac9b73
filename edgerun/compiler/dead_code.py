"""Removes operators, branch outputs and loop carries that no result depends on."""

from collections.abc import Iterable

from edgerun.compiler.program import Block, Branch, Item, Loop, Op, Value


def sources(values: Iterable[Value]) -> list[Value]:
    """The computed values behind `values`, seen through floating operators."""
    found: list[Value] = []
    for value in values:
        if value.producer and value.producer.floating:
            found += sources(value.producer.operands)
        elif value.constant is None:
            found.append(value)
    return found


def remove_dead_code(block: Block) -> None:
    _sweep(block, _live(block, block.results))


def _live(block: Block, results: Iterable[Value]) -> set[Value]:
    live = set(sources(results))
    for item in reversed(block.items):
        wanted = [position for position, output in enumerate(item.outputs) if output in live]
        if not wanted:
            continue
        if isinstance(item, Op):
            live.update(sources(item.operands))
        elif isinstance(item, Branch):
            live.update(sources([item.predicate]))
            for side in (item.taken, item.skipped):
                live |= _live(side, [side.results[position] for position in wanted])
        else:
            live |= _live_in_loop(item, {0, *wanted})
    return live


def _live_in_loop(loop: Loop, wanted: set[int]) -> set[Value]:
    while True:
        live = _live(loop.body, [loop.body.results[position] for position in wanted])
        read = {position for position, carry in enumerate(loop.carries) if carry in live}
        if read <= wanted:
            starts = sources(loop.initial[position] for position in wanted)
            return live | {*starts, *(loop.outputs[position] for position in wanted)}
        wanted |= read


def _sweep(block: Block, live: set[Value]) -> None:
    block.items = [item for item in block.items if not live.isdisjoint(item.outputs)]
    for item in block.items:
        if not isinstance(item, Op):
            _sweep_control(item, live)


def _sweep_control(item: Branch | Loop, live: set[Value]) -> None:
    kept = [position for position, output in enumerate(item.outputs) if output in live]
    blocks = blocks_of(item)
    columns = [item.outputs, *(block.results for block in blocks)]
    for column in columns + ([item.initial, item.carries] if isinstance(item, Loop) else []):
        column[:] = [column[position] for position in kept]
    for block in blocks:
        _sweep(block, live)


def blocks_of(item: Item) -> list[Block]:
    if isinstance(item, Op):
        return []
    return [item.taken, item.skipped] if isinstance(item, Branch) else [item.body]
