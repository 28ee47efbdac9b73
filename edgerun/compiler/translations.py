"""PyTorch operators that its exporter lacks, or writes in a form that engines cannot use."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20

from edgerun.compiler.attention import plain_attention

op: Any = opset20


def translations() -> dict[Any, Any]:
    """The exporter's table. A library's own operators exist only once the model has imported them."""
    table: dict[Any, Any] = {torch.ops.aten.scaled_dot_product_attention.default: plain_attention}
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        table[torch.ops.transformers.grouped_mm_fallback.default] = grouped_product
    return table


def grouped_product(input: Any, weight: Any, offs: Any) -> Any:
    """A mixture of experts' product: the rows before `offs[e]`, and after the earlier experts', meet `weight[e]`."""
    (row_count, _), (expert_count, _, width) = input.shape, weight.shape
    rows = op.Constant(value=ir.tensor(np.arange(row_count, dtype=offs.dtype.numpy())[:, None]))
    experts = op.ReduceSum(op.Cast(op.GreaterOrEqual(rows, offs), to=ir.DataType.INT64), [1], keepdims=0)
    chosen = op.Min(experts, op.Constant(value_int=expert_count - 1))
    # Shapes are static, so either each row fetches its expert's weights, or every expert sees every row.
    if row_count <= expert_count:
        products = op.Squeeze(op.MatMul(op.Unsqueeze(input, [1]), op.Gather(weight, chosen)), [1])
    else:
        places = op.Add(op.Mul(chosen, op.Constant(value_int=row_count)), op.Constant(value_ints=range(row_count)))
        products = op.Gather(op.Reshape(op.MatMul(input, weight), [expert_count * row_count, width]), places)
    zero = op.Constant(value=ir.tensor(np.zeros((), input.dtype.numpy())))
    return op.Where(op.Unsqueeze(op.Equal(experts, chosen), [1]), products, zero)
