"""Decisions for PyTorch models. Each skips for real in eager mode, mixes softly in training, and exports."""

from edgerun.nn.control import check, gated, repeat, switch
from edgerun.nn.selection import pruned, top_mask

__all__ = ["check", "gated", "pruned", "repeat", "switch", "top_mask"]
