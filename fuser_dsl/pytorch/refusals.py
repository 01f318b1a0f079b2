"""Where PyTorch's tracing takes what its kernels refuse, or refuses what they take."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions as pytorch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fuser_dsl.errors import InputError
from fuser_dsl.pytorch import decompositions as ours
from fuser_dsl.pytorch import nodes

aten = torch.ops.aten

# Each converts a number to its tensor's type, and raises if that overflows.
_CONVERTING = """
    clamp.default clamp_max.default clamp_min.default constant_pad_nd.default fill.Scalar
    full.default full_like.default hardtanh.default index_fill.int_Scalar masked_fill.Scalar
    new_full.default scalar_tensor.default scatter.value threshold.default
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Ours, with the checks that eager makes."""
    table = dict(ours.decompositions())
    for name in _CONVERTING.split():
        packet, overload = name.split(".")
        op = getattr(getattr(aten, packet), overload)
        table[op] = partial(_rehearsed, op, table.get(op))
    return table


def _rehearsed(op: Any, spelling: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Given a number that may not fit, the op runs on a few real elements, for its verdict."""
    numbers = [x for x in tree_leaves((args, kwargs)) if type(x) in (int, float)]
    if any(not 0 <= x <= 127 for x in numbers):
        try:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                op(*map(_small, args), **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        except (RuntimeError, IndexError) as error:
            if "without overflow" in str(error):
                raise InputError(f"{op.overloadpacket.__name__}: {error}.") from None
    return spelling(*args, **kwargs) if spelling else NotImplemented


def _small(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.zeros(_small(x.shape), dtype=x.dtype, device="cpu")
    if isinstance(x, list | tuple):
        return [max(0, min(nodes.example(size), 2)) for size in x]
    return 0 if isinstance(x, nodes.SYMBOLIC) else x


def _taking_bytes(loss: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(loss)
    def widened(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        return loss(x, target.long() if target.dtype is torch.uint8 else target, *args, **kwargs)

    return widened


# Eager takes classes as bytes, and this raises for them. Dynamo calls it before any backend has the
# graph, so no entry of our table could take its place.
pytorch._nll_loss_forward = _taking_bytes(pytorch._nll_loss_forward)
