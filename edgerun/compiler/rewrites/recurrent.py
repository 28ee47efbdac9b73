"""LSTM, GRU and RNN as loops over their steps. TensorRT would make loops of its own, which cannot be captured."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.loops import scan
from edgerun.compiler.rewrites.sequences import stack
from edgerun.compiler.rewrites.table import Call, rewrites

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_PLAIN_ACTIVATIONS = frozenset({"Relu", "Sigmoid", "Tanh"})


@dataclass(frozen=True)
class _Cell:
    """One direction's step. `driven` is the input's share of every gate, computed for all steps at once."""

    build: Builder
    weights: Value
    bias: Value
    activations: list[str]
    resets_after_product: bool

    def _split(self, gates: Value, count: int) -> list[Value]:
        return self.build.emit("Split", [gates], {"axis": -1, "num_outputs": count}, count)

    def _recurrent(self, hidden: Value) -> Value:
        return self.build.op("Add", self.build.op("MatMul", hidden, self.weights), self.bias)

    def rnn(self, driven: Value, hidden: Value) -> list[Value]:
        return [self.build.op(self.activations[0], self.build.op("Add", driven, self._recurrent(hidden)))]

    def lstm(self, driven: Value, hidden: Value, cell: Value) -> list[Value]:
        op, (gate, squash, squash_output) = self.build.op, self.activations
        admit, show, keep, candidate = self._split(op("Add", driven, self._recurrent(hidden)), 4)
        cell = op("Add", op("Mul", op(gate, keep), cell), op("Mul", op(gate, admit), op(squash, candidate)))
        return [op("Mul", op(gate, show), op(squash_output, cell)), cell]

    def gru(self, driven: Value, hidden: Value) -> list[Value]:
        op, (gate, squash) = self.build.op, self.activations
        new, old = self._split(driven, 3), self._split(self._recurrent(hidden), 3)
        keep, reset = (op(gate, op("Add", new[part], old[part])) for part in (0, 1))
        if self.resets_after_product:
            recalled = op("Mul", reset, old[2])
        else:
            weights, bias = (self._split(whole, 3)[2] for whole in (self.weights, self.bias))
            recalled = op("Add", op("MatMul", op("Mul", reset, hidden), weights), bias)
        candidate = op(squash, op("Add", new[2], recalled))
        return [op("Add", candidate, op("Mul", keep, op("Sub", hidden, candidate)))]


@rewrites(*_ACTIVATIONS)
def _recurrent(build: Builder, call: Call) -> list[Value]:
    direction, batch_first = call.attributes.get("direction", "forward"), call.attributes.get("layout")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    per_cell = len(_ACTIVATIONS[call.type])
    activations = call.attributes.get("activations", _ACTIVATIONS[call.type] * len(backwards))

    def swapped(value: Value) -> Value:
        return build.op("Transpose", value, perm=[1, 0, 2]) if batch_first else value

    steps, lengths = swapped(call.inputs[0]), call.optional(4)
    if lengths and (lengths.constant is None or (lengths.constant != steps.shape[0]).any()):
        raise build.refuse(call.type, "has sequences of several lengths; pad them, and mask the outputs")
    if call.optional(7) or {"clip", "input_forget"} & call.attributes.keys() or {*activations} - _PLAIN_ACTIVATIONS:
        reason = "has peepholes, clipping, coupled gates or an unusual activation"
        raise build.refuse(call.type, f"{reason}; write its step with edgerun.nn.repeat")

    _, gate_width, width = call.inputs[2].shape
    zeros = build.constant(np.zeros((len(backwards), steps.shape[1], width)), steps.dtype)
    given = [call.optional(position) for position in ((5, 6) if call.type == "LSTM" else (5,))]
    states = [swapped(state) if state else zeros for state in given]
    biases = call.optional(3) or build.constant(np.zeros((len(backwards), 2 * gate_width)), steps.dtype)
    results = []
    for side, reverse in enumerate(backwards):
        feed, loop, bias, *initial = (
            build.op("Gather", value, build.constant(side, "int64")) for value in (*call.inputs[1:3], biases, *states)
        )
        feed_bias, loop_bias = build.emit("Split", [bias], {"num_outputs": 2}, 2)
        driven = build.op("Add", build.op("MatMul", steps, build.op("Transpose", feed)), feed_bias)
        chosen, late_reset = activations[side * per_cell :][:per_cell], "linear_before_reset" in call.attributes
        cell = _Cell(build, build.op("Transpose", loop), loop_bias, chosen, late_reset)
        results.append(_run(build, call, getattr(cell, call.type.lower()), driven, initial, reverse))
    *finals, hidden = zip(*results, strict=True)
    outputs = stack(build, hidden, 1)
    outputs = build.op("Transpose", outputs, perm=[2, 0, 1, 3]) if batch_first else outputs
    return [outputs, *(swapped(stack(build, final)) for final in finals)]


def _run(
    build: Builder, call: Call, cell: Callable[..., list[Value]], driven: Value, initial: list[Value], reverse: bool
) -> list[Value]:
    def step(state: list[Value], rows: list[Value]) -> list[Value]:
        state = cell(*rows, *state)
        return [*state, state[0]]

    return scan(build, build.module or call.type.lower(), initial, [driven], step, [reverse], [reverse])
