"""Fused attention as the four operators that engines fuse again: product, mask, softmax, product.

The exporter's own form masks with FP32's lowest number, which FP16 cannot hold, and gives a row with no visible key
the mean of all values where PyTorch gives zeros.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset20

op: Any = opset20


def plain_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporter's translation of `scaled_dot_product_attention`."""
    if dropout_p:
        raise ValueError("attention has dropout in evaluation mode")
    (*leading, rows, width), columns = query.shape, key.shape[-2]

    def number(constant: float) -> Any:
        return op.Constant(value=ir.tensor(np.array(constant, query.dtype.numpy())))

    if enable_gqa:
        key, value = (_repeat_heads(part, leading[-1]) for part in (key, value))
    rank = len(query.shape if enable_gqa else key.shape)
    keys = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.MatMul(op.Mul(query, number(width**-0.5 if scale is None else scale)), keys)
    if is_causal:
        scores = op.Add(scores, op.Trilu(op.Expand(number(-math.inf), [rows, columns]), op.Constant(value_int=1)))
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores), value)
    bias = op.Where(attn_mask, number(0), number(-math.inf)) if attn_mask.dtype == ir.DataType.BOOL else attn_mask
    blind = op.IsInf(op.ReduceMax(bias, [-1]))
    weights = op.Softmax(op.Add(scores, op.Where(blind, number(0), bias)))
    return op.Where(blind, number(0), op.MatMul(weights, value))


def _repeat_heads(part: Any, head_count: int) -> Any:
    *batch, heads, rows, width = part.shape
    repeated = op.Expand(op.Unsqueeze(part, [-3]), [*batch, heads, head_count // heads, rows, width])
    return op.Reshape(repeated, [*batch, head_count, rows, width])
