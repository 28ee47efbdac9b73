"""An edge runtime for adaptive networks."""

from edgerun.errors import EdgerunError

__version__ = "0.1.0"
__all__ = ["EdgerunError"]
