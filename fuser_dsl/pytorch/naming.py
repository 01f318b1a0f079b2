"""Names for the values inside a traced function."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

# While `fuse` traces a function: what writes a name on the graph.
namer: ContextVar[Callable[[Tensor, str], None] | None] = ContextVar("namer", default=None)


def named(tensor: Tensor, name: str) -> Tensor:
    """Returns `tensor`. Inside a fused function, `fd[name]` then finds it in the definition."""
    if not isinstance(tensor, Tensor) or not isinstance(name, str):
        raise TypeError(
            f"named takes a tensor and a string, got {type(tensor).__name__} "
            f"and {type(name).__name__}."
        )
    if not torch.compiler.is_dynamo_compiling() and (write := namer.get()) is not None:
        write(tensor, name)
    return tensor
