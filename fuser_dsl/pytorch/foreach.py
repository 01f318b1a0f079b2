"""The `_foreach` ops, as one op for each tensor. The planner then finds them to be siblings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


def substitutes() -> dict[Any, Callable[..., Any]]:
    """For the ops that work in place."""
    names = _EACH.keys() - {"norm", "max"}
    return {getattr(torch, f"_foreach_{name}_"): _in_place(name) for name in names}


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def spelled(*args: Any, **options: Any) -> list[Tensor]:
        return [function(*row, **options) for row in _rows(args)]

    return spelled


def _in_place(name: str) -> Callable[..., Any]:
    """Made pure, the op would read all its tensors and then write them, whatever their types.

    Eager takes them in turn, which shows where one row writes what another uses.
    """
    op, each = getattr(torch, f"_foreach_{name}_"), _EACH[name]

    def in_turn(*args: Any, **options: Any) -> Any:
        if not args or options.keys() - {"alpha", "value"} or _are_plain(rows := _rows(args)):
            return op(*args, **options)
        for x, *others in rows:
            if not torch.can_cast((new := each(x, *others, **options)).dtype, x.dtype):
                raise RuntimeError(f"a result of {new.dtype} can't be cast to {x.dtype}")
            x.copy_(new)
        return args[0]

    return in_turn


def _rows(args: Sequence[Any]) -> list[tuple[Any, ...]]:
    lengths = {len(x) for x in args if isinstance(x, list | tuple)}
    if len(lengths) > 1:
        raise RuntimeError(f"the lists must have one length, and have {sorted(lengths)}")
    columns = (x if isinstance(x, list | tuple) else [x] * min(lengths) for x in args)
    return list(zip(*columns, strict=True))


def _are_plain(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether each row writes floats, and uses no memory that an earlier one writes."""
    written: set[int] = set()
    for row in rows:
        memory = [id(x if x._base is None else x._base) for x in row if isinstance(x, Tensor)]
        if not (row[0].is_floating_point() and written.isdisjoint(memory)):
            return False
        written.add(memory[0])
    return True
