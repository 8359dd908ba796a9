"""The table of PyTorch's operations that have native forms, with one module for each family of them.

An operation that is not here is traced through PyTorch's own decomposition into simpler ones, if it has one.
"""

from repertory.core.programs.operations import (
    arithmetic,
    convolutions,
    indexing,
    layers,
    products,
    reductions,
    shapes,
)
from repertory.core.programs.operations.table import OPERATIONS

__all__ = [
    "OPERATIONS",
    "arithmetic",
    "convolutions",
    "indexing",
    "layers",
    "products",
    "reductions",
    "shapes",
]
