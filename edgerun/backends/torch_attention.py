"""Finds attention in a stage, so that torch runs its fused kernels and never stores the scores."""

import onnx_ir as ir
from torch import Tensor
from torch.nn import functional

from edgerun.backends.torch_node import Node

FUSED = "FusedAttention"


def fuse_attention(graph: ir.Graph) -> None:
    """Replace each MatMul(Softmax(MatMul(query, keys) + mask), values); the mask is optional."""
    for last in graph:
        softmax = _sole_producer(last.inputs[0], "Softmax") if last.op_type == "MatMul" else None
        if softmax is None:
            continue
        masking = _sole_producer(softmax.inputs[0], "Add")
        first = _sole_producer((masking or softmax).inputs[0], "MatMul")
        if first is None:
            continue
        parts = [*first.inputs, last.inputs[1]]
        scores = _shape(softmax.outputs[0])
        alike = all(len(_shape(part)) == len(scores) and _shape(part)[:-2] == scores[:-2] for part in parts)
        over_keys = softmax.attributes.get_int("axis", -1) in (-1, len(scores) - 1)
        if len(scores) >= 3 and alike and over_keys and _shape(first.outputs[0]) == scores:
            fused = ir.node(FUSED, [*parts, masking.inputs[1] if masking else None])
            replaced = [first, *([masking] if masking else []), softmax, last]
            ir.convenience.replace_nodes_and_values(graph, last, replaced, [fused], last.outputs, fused.outputs)


def fused_attention(node: Node, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and mask.dim() < query.dim():
        mask = mask[(None,) * (query.dim() - mask.dim())]
    if mask is not None and query.dim() > 4:
        mask = mask.expand(*query.shape[:-3], *mask.shape[-3:])

    def four_axes(part: Tensor) -> Tensor:
        """The fused kernels take only that."""
        return part[None] if part.dim() == 3 else part.flatten(0, -4)

    query, keys, values = four_axes(query), four_axes(keys.transpose(-1, -2)), four_axes(values)
    mask = None if mask is None else four_axes(mask)
    return functional.scaled_dot_product_attention(query, keys, values, mask, scale=1.0).reshape(node.shape)


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    return tuple(value.shape.numpy()) if value is not None and value.shape is not None else ()


def _sole_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node of this type that made `value`, if nothing else needs it."""
    if value is None or len(value.uses()) != 1 or value.is_graph_output():
        return None
    producer = value.producer()
    return producer if producer is not None and producer.op_type == op_type else None
