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


class CheckError(EdgerunError):
    """A frame failed a check, or an engine missed its references. The runtime stays usable."""
