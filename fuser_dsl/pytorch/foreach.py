"""The `_foreach` ops, as one op for each tensor. The planner then finds them to be siblings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt
    sub tan tanh trunc
"""


def _scaled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, a, b, value=1: function(x, a, b, value=value)


def _norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, ord, dtype=dtype)
    return norm


_EACH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": _scaled(torch.addcdiv),
    "addcmul": _scaled(torch.addcmul),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "zero": torch.zeros_like,
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    found = {}
    for name, function in _EACH.items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in (getattr(packet, x) for x in packet.overloads()):
            has_numbers_in_a_tensor = name.startswith("addc") and overload._overloadname == "Tensor"
            if not (overload._schema.is_mutable or has_numbers_in_a_tensor):
                found[overload] = _for_each(function)
    return found


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def spelled(*args: Any, **options: Any) -> list[Tensor]:
        lengths = {len(x) for x in args if isinstance(x, list | tuple)}
        if len(lengths) > 1:
            raise RuntimeError(f"the lists must have one length, and have {sorted(lengths)}")
        columns = (x if isinstance(x, list | tuple) else [x] * min(lengths) for x in args)
        return [function(*row, **options) for row in zip(*columns, strict=True)]

    return spelled
