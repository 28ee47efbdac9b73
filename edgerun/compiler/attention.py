"""Fused attention as the four operators that engines fuse again: product, mask, softmax, product.

The exporter's own form masks with FP32's lowest number, which FP16 cannot hold, and gives a row with no visible key
the mean of all values where PyTorch gives zeros.
"""

import math

import torch
from torch import Tensor


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    blind = None
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        blind = (~attn_mask if is_bool else attn_mask.isneginf()).all(-1, keepdim=True)
        bias = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype) if is_bool else attn_mask
        scores = scores + torch.where(blind, 0.0, bias)
    weights = scores.softmax(-1)
    result = (torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ value
    return result if blind is None else torch.where(blind, 0.0, result)
