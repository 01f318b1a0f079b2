"""The one table from ATen ops to ours.

An entry takes a `Site` and the op's arguments, with our tensors and scalars for PyTorch's. The
shape and type of the result are what PyTorch traced, so no rule of promotion is repeated here. The
translator casts whatever an entry returns to that type, which rounds halves after each op.
"""

from fuser_dsl.pytorch.table import (  # noqa: F401
    convolutions,
    elementwise,
    factories,
    pooling,
    rearrangements,
    reductions,
    resampling,
    sampling,
    scans,
    searches,
    shapes,
    updates,
)
from fuser_dsl.pytorch.table.entries import TABLE, Entry, Site, covers

__all__ = ["TABLE", "Entry", "Site", "covers"]
