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
    (*leading, rows, width), columns, dtype = query.shape, key.shape[-2], query.dtype.numpy()

    def number(constant: float) -> Any:
        return op.Constant(value=ir.tensor(np.array(constant, dtype)))

    bias = None
    if is_causal:
        bias = op.Trilu(op.Expand(number(-math.inf), [rows, columns]), op.Constant(value_int=1))
    blind = None
    if attn_mask is not None:
        is_bool = attn_mask.dtype == ir.DataType.BOOL
        given = op.Where(attn_mask, number(0), number(-math.inf)) if is_bool else attn_mask
        blind = op.IsInf(op.ReduceMax(given, [-1]))
        given = op.Where(blind, number(0), given)
        bias = given if bias is None else op.Add(given, bias)

    query_shape, value_width = list(query.shape), value.shape[-1]
    groups = leading[-1] // key.shape[-3] if enable_gqa else 1
    # With few queries, as in generation, heads that share their keys stack up as rows, and no cache is repeated.
    mask_shape = [1, 1, 1, *([] if attn_mask is None else attn_mask.shape)]
    alike = list(key.shape)[:-3] == leading[:-1] and list(key.shape)[:-1] == list(value.shape)[:-1]
    stacks = groups > 1 and rows <= 2 * width and mask_shape[-3] == 1 and alike
    if stacks:
        query = op.Reshape(query, [*leading[:-1], leading[-1] // groups, groups * rows, width])
        if bias is not None and (is_causal or mask_shape[-2] > 1):
            bias = op.Concat(*[bias] * groups, axis=-2)
    elif enable_gqa:
        key, value = (_repeat_heads(part, leading[-1]) for part in (key, value))
    rank = len(query_shape if enable_gqa and not stacks else key.shape)
    keys = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.MatMul(op.Mul(query, number(width**-0.5 if scale is None else scale)), keys)
    mixed = op.MatMul(op.Softmax(scores if bias is None else op.Add(scores, bias)), value)
    if stacks:
        mixed = op.Reshape(mixed, [*query_shape[:-1], value_width])
    return mixed if blind is None else op.Where(blind, number(0), mixed)


def _repeat_heads(part: Any, head_count: int) -> Any:
    *batch, heads, rows, width = part.shape
    repeated = op.Expand(op.Unsqueeze(part, [-3]), [*batch, heads, head_count // heads, rows, width])
    return op.Reshape(repeated, [*batch, head_count, rows, width])
