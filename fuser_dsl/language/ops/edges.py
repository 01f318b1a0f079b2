"""For index notation: ways to read a tensor beyond its edges, on every axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language.ops import core, elementwise, notation
from fuser_dsl.language.ops.core import Number, op
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView


@dataclass(frozen=True, eq=False)
class Extended:
    """A tensor that has an element at every index. It adds no stage of its own."""

    tensor: TensorView
    edge: str
    value: Number = 0

    def __post_init__(self) -> None:
        core.as_tensor(self.tensor)

    def __getitem__(self, key: Any) -> Scalar:
        indices = key if isinstance(key, tuple) else (key,)
        return read_beyond(self.tensor, indices, self.edge, self.value)


def constant_edge(tensor: TensorView, value: Number = 0) -> Extended:
    """Reads outside `tensor` give `value`."""
    return Extended(tensor, "constant", value)


def repeat_edge(tensor: TensorView) -> Extended:
    """Reads outside `tensor` give the nearest element: a a | a b c | c c."""
    return Extended(tensor, "repeat")


def mirror_edge(tensor: TensorView) -> Extended:
    """Reads outside `tensor` are reflected once, about its last element: c b | a b c | b a."""
    return Extended(tensor, "mirror")


@op
def read_beyond(tensor: TensorView, indices: Sequence[Any], edge: str, value: Number = 0) -> Scalar:
    """One element of `tensor`, extended by a "constant", "repeat" or "mirror" edge."""
    given = notation.index_operands(core.as_tensor(tensor), core.as_list(indices, "indices"))
    pairs = list(zip(given, tensor.shape(), strict=True))
    if edge == "repeat":
        nearest = [elementwise.clamp(x, 0, size - 1) for x, size in pairs]
        return notation.element_at(tensor, list(map(notation.position, nearest)))
    if edge == "mirror":
        return notation.element_at(tensor, [_mirrored(x, size) for x, size in pairs])
    if edge != "constant":
        raise DefinitionError(f'an edge is "constant", "repeat" or "mirror", not {edge!r}.')
    tests = ((x >= 0) & (x < size) for x, size in pairs)
    inside = reduce(elementwise.logical_and, tests, core.as_scalar(True))
    element = notation.element_at(tensor, list(map(notation.position, given)))
    fill = elementwise.cast(core.as_scalar(value), tensor.dtype())
    return elementwise.where(inside, element, fill)  # type: ignore[no-any-return]


def _mirrored(x: Scalar, size: Scalar) -> Expr:
    if (plain := notation.position(x)).op != "lookup":
        return Expr("mirrored", DataType.Index, (plain,))
    distance = abs(elementwise.cast(x, DataType.Int))
    reflected = elementwise.minimum(distance, 2 * (size - 1) - distance)
    return notation.position(elementwise.clamp(reflected, 0, size - 1))
