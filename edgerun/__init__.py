"""An edge runtime for adaptive networks: one CUDA graph a frame, with gates set on the GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from edgerun.errors import (
    BundleError,
    CheckError,
    ContextLostError,
    EdgerunError,
    EngineError,
    ExportError,
    InputError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from edgerun.compiler import export
    from edgerun.runtime.api import calibrate, load
    from edgerun.runtime.loading import build
    from edgerun.runtime.runtime import Frame, Runtime

__version__ = "0.1.0"
__all__ = [
    "BundleError",
    "CheckError",
    "ContextLostError",
    "EdgerunError",
    "EngineError",
    "ExportError",
    "Frame",
    "InputError",
    "Runtime",
    "WaitTimeoutError",
    "build",
    "calibrate",
    "export",
    "load",
]

# Imported on first use: a device has no compiler, and `edgerun --help` should not wait for NumPy.
_HOMES = {
    "export": "compiler",
    "build": "runtime.loading",
    "load": "runtime.api",
    "calibrate": "runtime.api",
    "Frame": "runtime.runtime",
    "Runtime": "runtime.runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgerun' has no attribute '{name}'")
    try:
        return getattr(importlib.import_module(f"edgerun.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if name != "export":
            raise
        raise ExportError(f"exporting needs {error.name}; install edgerun[export]") from error
