"""The compiler's form of a model once every shape is known: ONNX operators, branches and loops, in blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from edgerun.plan import Array, Tensor

OPSET = 20  # the highest that TensorRT 10.3 reads
IR_VERSION = 9
CONTRACTIONS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
QUANTISERS = frozenset({"QuantizeLinear", "DequantizeLinear"})


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    constant: Array | None = None
    producer: Op | None = field(default=None, repr=False)
    bounds: tuple[int, int] | None = None  # proven least and greatest value of an integer

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.shape, self.dtype.name)

    def like(self) -> Value:
        return Value(self.shape, self.dtype)

    def made_by(self, op_type: str) -> Op | None:
        return self.producer if self.producer and self.producer.type == op_type else None

    @property
    def storage(self) -> Value:
        """The value whose bytes this one views. Reshapes never chain."""
        reshape = self.made_by("Reshape")
        return reshape.operands[0] if reshape else self


@dataclass(eq=False)
class Op:
    type: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    outputs: list[Value]
    module: str
    # A floating operator belongs to no block: each stage that reads it gets its own copy.
    floating: bool = False
    node: str = ""  # where an ONNX file has it, in words

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def permutation(self) -> list[int]:
        """Of a Transpose."""
        return list(self.attributes.get("perm") or reversed(range(len(self.outputs[0].shape))))

    @property
    def multiply_adds(self) -> int:
        if self.type not in CONTRACTIONS:
            return 0
        first, second = self.operands[0], self.operands[min(1, len(self.operands) - 1)]
        if self.type == "Conv":
            return self.outputs[0].size * math.prod(second.shape[1:])
        if self.type == "ConvTranspose":
            return first.size * math.prod(second.shape[1:])
        if self.type == "Einsum":
            terms = self.attributes["equation"].split("->")[0].split(",")
            extents = zip("".join(terms), [extent for value in self.operands for extent in value.shape], strict=False)
            return math.prod(dict(extents).values())
        return self.outputs[0].size * int(first.shape[0 if self.attributes.get("transA") else -1])


@dataclass(eq=False)
class Block:
    items: list[Item] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    name: str
    kind: Literal["gate", "arm"]
    predicate: Value
    taken: Block
    skipped: Block
    outputs: list[Value]
    undefined: set[Value]  # outputs that need no value when skipped: a later arm of the same switch writes them
    predicate_index: int = 0
    label: int = 0
    optional: bool = False


@dataclass(eq=False)
class Loop:
    """The first carry says whether to go on."""

    name: str
    max_trips: int
    initial: list[Value]
    carries: list[Value]
    body: Block
    outputs: list[Value]


Item = Op | Branch | Loop


@dataclass(eq=False)
class Program:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    status: Value | None
    failures: tuple[str, ...]
    items: list[Item]
