"""One file for each family of operations. Importing them fills the table in `dispatch.py`."""

# ruff: noqa: F401
from . import (
    along,
    attention,
    autograd,
    convolutions,
    elementwise,
    indexing,
    joining,
    lookups,
    losses,
    norms,
    pooling,
    products,
    random,
    reductions,
    resampling,
    shapes,
)
