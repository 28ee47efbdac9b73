"""The compiler, which runs on a workstation."""

from edgerun.compiler.pipeline import export, to_onnx

__all__ = ["export", "to_onnx"]
