"""Split parameters, and all that a sharded model keeps about them. Importing this gives `SplitTensor` its rules."""

from . import operations

__all__ = ["operations"]
