"""Tensors made from nothing but their shapes."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language.ops import core
from fuser_dsl.language.ops.core import AnyType, Number, Size, op
from fuser_dsl.language.ops.promotion import widened
from fuser_dsl.language.tensor import TensorView


@op
def full(shape: Sequence[Size], fill_value: Number, dtype: AnyType = DataType.Float) -> TensorView:
    """A tensor whose every element is `fill_value`."""
    value = scalar.cast(core.as_uniform(fill_value)._value, core.as_dtype(dtype))
    return core.tabulate("full", core.as_shape(shape), lambda _: value)


@op
def iota(
    length: Size,
    start: Number | None = None,
    step: Number | None = None,
    dtype: AnyType = DataType.Int,
) -> TensorView:
    """`start + step * i` for i in range(length). By default it counts from 0."""
    held = core.as_dtype(dtype)
    given = [
        (name, core.as_uniform(x)) for name, x in (("mul", step), ("add", start)) if x is not None
    ]
    if held is DataType.Bool or (held.is_integer and any(x.dtype().is_float for _, x in given)):
        raise DefinitionError(f"cannot count in {held.name} from {start} in steps of {step}.")

    def element(roots: tuple[Expr, ...]) -> Expr:
        value = scalar.cast(roots[0], widened(held))
        for name, x in given:
            value = scalar.apply(name, value, scalar.cast(x._value, value.dtype))
        return scalar.cast(value, held)

    return core.tabulate("iota", [core.as_extent(length)], element)
