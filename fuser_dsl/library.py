"""The ops that PyTorch runs for us. They work on meta tensors too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuser_dsl.errors import InputError
from fuser_dsl.ir.math import LibraryCall


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    groups = (len(offsets),) if a.ndim == b.ndim else ()
    result = a.new_zeros((*groups, a.size(-2), b.size(-1)))
    ends = [] if offsets.is_meta else offsets.tolist()
    limit = b.size(-1) if a.ndim == 3 else a.size(0 if b.ndim == 3 else 1)
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        if not start <= end <= limit:
            raise InputError(
                f"grouped_mm: the offsets must rise from 0 to {limit}, and are {ends}."
            )
        if b.ndim == 3:
            result[start:end] = a[start:end] @ b[group]
        elif a.ndim == 3:
            result[:, start:end] = a[group] @ b[:, start:end]
        else:
            result[group] = a[:, start:end] @ b[start:end]
    return result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    mask = None if bias is None else bias.expand(*bias.shape[:-2], query.size(-2), key.size(-2))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale
    )


_CALLS: dict[str, Callable[..., Tensor]] = {
    "argsort": torch.argsort,
    "grouped_mm": _grouped_mm,
    "linear": functional.linear,
    "matmul": torch.matmul,
    "sdpfa_fwd": _attention,
    "topk": lambda x, k, **options: torch.topk(x, k, **options).indices,
}


def _filled(template: object, operands: Iterator[object]) -> Any:
    """`template` with the next operand in the place of each `...`."""
    if isinstance(template, tuple):
        return [_filled(item, operands) for item in template]
    return next(operands) if template is ... else template


def _aten(
    name: str,
    *operands: object,
    args: tuple[object, ...] = (),
    kwargs: tuple[tuple[str, object], ...] = (),
) -> Any:
    """Any of PyTorch's own ops, such as "aten.cumsum.default"."""
    remaining = iter(operands)
    positional = _filled(args, remaining)
    named = {key: _filled(template, remaining) for key, template in kwargs}
    return attrgetter(name)(torch.ops)(*positional, **named)


def results(call: LibraryCall, operands: Sequence[Tensor | float | None]) -> tuple[Tensor, ...]:
    """All that `call` gives, in the types that the math declares, even under autocast."""
    function: Callable[..., Any] = _CALLS.get(call.name) or partial(_aten, call.name)
    with torch.no_grad(), torch._C._DisableAutocast():
        given = function(*operands, **dict(call.options))
    return (given,) if isinstance(given, Tensor) else tuple(given)


def run(call: LibraryCall, operands: Sequence[Tensor | float | None]) -> Tensor:
    return results(call, operands)[call.result]


def run_into(call: LibraryCall, operands: Sequence[Any], result: Tensor) -> None:
    """For a product of rows and a matrix. `result` is a matrix, or is contiguous."""
    x, matrix, bias, *_ = (*operands, None)
    factors = x.flatten(0, -2), matrix.t() if call.name == "linear" else matrix
    with torch.no_grad(), torch._C._DisableAutocast():
        if bias is None:
            torch.mm(*factors, out=result.flatten(0, -2))
        else:
            torch.addmm(bias, *factors, out=result.flatten(0, -2))
