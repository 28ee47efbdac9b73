"""One stage as a plain function of tensors. Every shape is known, so nothing is read back from the device."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from edgerun.backends.torch_attention import FUSED, fuse_attention, fused_attention
from edgerun.backends.torch_node import Node
from edgerun.backends.torch_operators import OPERATORS
from edgerun.errors import EngineError

_OPERATORS = {**OPERATORS, FUSED: fused_attention}
_LARGEST_SETTING_ELEMENTS = 16  # pads, axes, limits and scales: an operator may read them as Python numbers


class TorchStage:
    def __init__(self, graph: ir.Graph, device: torch.device) -> None:
        fuse_attention(graph)
        constants: dict[ir.Value, Tensor] = {}
        settings: dict[ir.Value, Any] = {}
        for value in graph.initializers.values():
            assert value.const_value is not None
            array = value.const_value.numpy()
            constants[value] = torch.tensor(array, device=device)
            if array.size <= _LARGEST_SETTING_ELEMENTS:
                settings[value] = array.tolist()

        self._steps: list[tuple[ir.Node, Node]] = []
        for source in graph:
            if source.op_type not in _OPERATORS:
                raise EngineError(f"the torch engine has no {source.op_type}")
            node = Node(
                {name: attribute.value for name, attribute in source.attributes.items()},
                [settings.get(value) if value else None for value in source.inputs],
                [tuple(value.shape.numpy()) if value.shape is not None else () for value in source.outputs],
            )
            if all(value is None or value in constants for value in source.inputs) and source.op_type != "Expand":
                constants.update(_apply(source, node, constants))
            else:
                self._steps.append((source, node))

        read = [value for source, _ in self._steps for value in source.inputs] + list(graph.outputs)
        weights = list(dict.fromkeys(value for value in read if value in constants))
        self.weights = [constants[value] for value in weights if value]
        self._arguments = [*filter(None, weights), *graph.inputs]
        self._outputs = list(graph.outputs)
        last_reader = {value: position for position, (source, _) in enumerate(self._steps) for value in source.inputs}
        self._last_reads = [
            {
                value
                for value in source.inputs
                if value and last_reader[value] == position and not value.is_graph_output()
            }
            for position, (source, _) in enumerate(self._steps)
        ]
        self.structure = repr(
            [
                [(value.name, value.dtype, value.shape) for value in self._arguments + self._outputs],
                [
                    (source.op_type, [value and value.name for value in source.inputs], node)
                    for source, node in self._steps
                ],
            ]
        )

    def run(self, *tensors: Tensor) -> None:
        """Takes the weights, the inputs, and the outputs to write."""
        values = dict(zip(self._arguments, tensors, strict=False))
        for (source, node), last_reads in zip(self._steps, self._last_reads, strict=True):
            values.update(_apply(source, node, values))
            for value in last_reads:
                del values[value]
        for value, target in zip(self._outputs, tensors[len(self._arguments) :], strict=True):
            target.copy_(values[value])


def _apply(source: ir.Node, node: Node, values: dict[ir.Value, Tensor]) -> dict[ir.Value, Tensor]:
    results = _OPERATORS[source.op_type](node, *(values[value] if value else None for value in source.inputs))
    return dict(zip(source.outputs, [results] if isinstance(results, Tensor) else results, strict=False))
