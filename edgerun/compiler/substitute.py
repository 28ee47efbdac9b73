"""Puts one value in another's place, for the passes that change a Program."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from edgerun.compiler.builder import Builder, Scope
from edgerun.compiler.dead_code import blocks_of
from edgerun.compiler.program import Block, Branch, Item, Loop, Op, Value


def substituted(value: Value, replacements: Mapping[Value, Value]) -> Value:
    """`value` or its replacement. Floating operators behind it, which no block lists, are changed on the way."""
    if value not in replacements and value.producer and value.producer.floating:
        substitute_in(value.producer, replacements)
    return replacements.get(value, value)


def substitute_in(item: Item, replacements: Mapping[Value, Value]) -> None:
    """In what the item itself reads, its blocks left out."""
    if isinstance(item, Op):
        item.inputs = [value and substituted(value, replacements) for value in item.inputs]
        if item.type == "Reshape":
            item.inputs[0] = item.operands[0].storage
    elif isinstance(item, Branch):
        item.predicate = substituted(item.predicate, replacements)
    else:
        item.initial = [substituted(value, replacements) for value in item.initial]


def substitute(block: Block, replacements: Mapping[Value, Value]) -> None:
    for item in block.items:
        substitute_in(item, replacements)
        for inner in blocks_of(item):
            substitute(inner, replacements)
    block.results = [substituted(value, replacements) for value in block.results]


class Rewriter(ABC):
    """Walks a Program in order and lets a subclass replace operators. What that leaves unread is dead code."""

    def __init__(self) -> None:
        self.build = Builder()
        self._replacements: dict[Value, Value] = {}

    @abstractmethod
    def rewritten(self, op: Op) -> Value | None:
        """What stands for the operator's one output from here on, emitted through `build`."""

    def visit(self, block: Block) -> None:
        items, block.items = block.items, []
        with self.build.inside(Scope(block)):
            for item in items:
                substitute_in(item, self._replacements)
                block.items.append(item)
                if isinstance(item, Op):
                    self.build.module = item.module
                    if value := self.rewritten(item):
                        self._replacements[item.outputs[0]] = value
                else:
                    self.visit_control(item)
        block.results = [substituted(value, self._replacements) for value in block.results]

    def visit_control(self, item: Branch | Loop) -> None:
        for inner in blocks_of(item):
            self.visit(inner)
