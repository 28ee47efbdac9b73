"""Everything edgerun raises on purpose. A message gives the cause and, where there is one, the remedy."""


class EdgerunError(Exception):
    """The base of edgerun's errors."""


class ExportError(EdgerunError):
    """The model cannot become a static plan."""


class BundleError(EdgerunError):
    """A bundle is missing, damaged, of a newer format, or cannot be written."""


class InputError(EdgerunError):
    """An argument or an input does not fit."""


class EngineError(EdgerunError):
    """An engine or a device is unavailable, or refuses a stage."""


class CaptureError(EngineError):
    """A stage cannot be part of the frame's CUDA graph. Host dispatch may still run it."""


class ContextLostError(EdgerunError):
    """A fault ended the CUDA context. No other engine or dispatch can help: only a new process can use the GPU."""


class WaitTimeoutError(EdgerunError):
    """The frame did not end within the timeout. It is still running, and can be waited for again."""


class CheckError(EdgerunError):
    """A frame failed a check, or an engine missed its references. The runtime stays usable."""


def first_line(error: BaseException) -> str:
    """The part of another library's error that fits in one of ours."""
    return str(error).strip().partition("\n")[0]
