"""The errors that PyTorch raises on the CPU for bad values, where a kernel would carry on.

On CUDA a check would have to wait for the device, so there is none: an index is clamped, and a
division by zero gives an unspecified integer, as it does in PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fuser_dsl.errors import InputError
from fuser_dsl.pytorch.nodes import is_scalar_zero, operand, recorded, value
from fuser_dsl.pytorch.rewrites import CASTS
from fuser_dsl.pytorch.sizes import expression
from fuser_dsl.pytorch.targets import target_of

aten = torch.ops.aten

_DIVISIONS = (aten.floor_divide, aten.div, aten.remainder, aten.fmod)
_IGNORED = "fuser_dsl_ignored_class"  # a key in `Node.meta`
_ALONG_AN_AXIS = (
    *(aten.gather, aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce),
)
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_FEW_POSITIONS = 32  # which Python looks through sooner than an op starts
_SAME_VALUES = (aten.view, aten.unsqueeze, aten.squeeze, aten.expand, aten.permute, aten.clone)


class OutOfRangeError(InputError, IndexError):
    """PyTorch raises an IndexError for some ops, and a RuntimeError for others."""


class Check(NamedTuple):
    function: Callable[..., None]
    subject: Any  # a node, or a number
    arguments: tuple[Any, ...] = ()

    def limits(self, inputs: Sequence[Node], tensors: Sequence[Tensor]) -> list[Any]:
        """The arguments as plain values, in a call whose first inputs are `tensors`."""
        known = {
            expression(symbol): size
            for node, x in zip(inputs, tensors, strict=False)
            for symbol, size in zip(value(node).shape, x.shape, strict=True)
        }
        return [
            int(expression(x).xreplace(known)) if isinstance(x, torch.SymInt) else x
            for x in self.arguments
        ]


def expect_classes(chosen: Tensor, ignored: int) -> None:
    """Marks `arange(n) == labels` as a loss's gradient, whose graph may lack the loss itself."""
    if (node := recorded(chosen)) is not None:
        node.meta[_IGNORED] = ignored


def checks_of(node: Node) -> Iterator[Check]:
    result = value(node)
    if not isinstance(result, Tensor) or target_of(result.device).is_cuda:
        return
    op = getattr(node.target, "overloadpacket", None)
    args: Any = node.args
    if op in _DIVISIONS and not result.is_floating_point():
        if isinstance(args[1], Node) or args[1] == 0:
            yield Check(nonzero, _values(args[1]))
    elif op in _ALONG_AN_AXIS:
        yield _range_check(args[2], (value(args[0]).shape or [1])[args[1]])
    elif _IGNORED in node.meta and op is aten.eq:
        size = value(args[0]).shape[0]
        yield Check(in_range, _values(args[1]), (size, False, node.meta[_IGNORED]))
    elif op is aten.embedding:
        yield _range_check(args[1], value(args[0]).shape[0])
    elif op is aten.index_fill:
        yield Check(in_range, _values(args[2]), (value(args[0]).shape[args[1]], True, None))
    elif op in (aten.index, aten.index_put):
        for positions, size in zip(args[1], value(args[0]).shape, strict=False):
            if positions is not None and value(positions).itemsize > 1:  # not a mask
                yield Check(in_range, _values(positions), (size, True, None))


def _values(x: Any) -> Any:
    """The earliest node that holds the same values."""
    while isinstance(x, Node) and _keeps_values(x):
        x = operand(x)
    return x


def _keeps_values(node: Node) -> bool:
    if node.target in CASTS and value(node).dtype is torch.int64:
        return value(node.args[0]).dtype in _NARROW and value(node.args[0]).is_cpu
    op = getattr(node.target, "overloadpacket", None)
    return op in _SAME_VALUES and node.target is not aten.view.dtype


def _range_check(positions: Node, size: Any) -> Check:
    """A loss reads `where(labels != ignored, labels, 0)`. Its labels are in memory already."""
    positions = _values(positions)
    if positions.target is aten.where.self:
        kept, labels, otherwise = (operand(positions, n) for n in range(3))
        if is_scalar_zero(otherwise) and kept.target is aten.ne.Scalar and kept.args[0] is labels:
            return Check(in_range, _values(labels), (size, False, kept.args[1]))
    return Check(in_range, positions, (size, False, None))


def nonzero(divisor: Tensor | int) -> None:
    if not (divisor.all() if isinstance(divisor, Tensor) else divisor):
        raise InputError("ZeroDivisionError: an integer is divided by zero.")


def in_range(positions: Tensor, size: int, from_end: bool, ignored: int | None) -> None:
    if ignored is not None:
        positions = positions[positions != ignored]
    if positions.ndim == 1 and positions.numel() <= _FEW_POSITIONS:
        suspects = positions.tolist()
    else:
        suspects = [int(x) for x in torch.aminmax(positions)] if positions.numel() else []
    for position in suspects:
        if not -size * from_end <= position < size:
            raise OutOfRangeError(f"index {position} is out of bounds for a size of {size}.")
