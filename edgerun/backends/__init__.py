"""The engines, imported only when asked for."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from edgerun.errors import EngineError, InputError

if TYPE_CHECKING:
    from edgerun.backends.base import Engine

# In the order that `auto` tries them on a GPU.
ENGINES = {
    "tensorrt": ("tensor_rt", "TensorRTEngine"),
    "tensorrt-rtx": ("tensor_rt", "TensorRTRTXEngine"),
    "torch": ("torch_engine", "TorchEngine"),
    "onnxruntime": ("onnx_runtime", "OnnxRuntimeEngine"),
}


def engine_class(name: str) -> type[Engine]:
    if name not in ENGINES:
        raise InputError(f"there is no engine '{name}'; choose auto, {', '.join(ENGINES)}")
    module, attribute = ENGINES[name]
    try:
        found: type[Engine] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    except ImportError as error:
        raise EngineError(f"{error}; install edgerun[export]") from error
    return found
