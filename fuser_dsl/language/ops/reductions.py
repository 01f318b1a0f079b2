"""Reductions. `dims` is one axis or a list of them, and by default all.

Half types accumulate in float32. A reduction with `keepdim` is still one tensor, to schedule.
In index notation, `where=` says which points count, and a bound in it shortens the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Reduction, Stage
from fuser_dsl.language.ops import core, elementwise, mapping, notation
from fuser_dsl.language.ops.core import AnyType, Dims, Number, op
from fuser_dsl.language.ops.promotion import floating, widened
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView

Terms = Callable[[Expr, Sequence[Expr]], tuple[Expr, ...]]


def chosen_dims(arg: TensorView, dims: object, dim: object = None) -> list[int]:
    if dims is not None and dim is not None:
        raise DefinitionError("give dims or dim, not both.")
    dims, rank = dim if dims is None else dims, core.as_tensor(arg).ndim
    found = list(range(rank)) if dims is None else core.as_dims(dims, rank)
    if dims is not None and not found:
        raise DefinitionError("dims is empty. Name an axis, or leave dims out to reduce all.")
    return sorted(found) if rank else []


def count(arg: TensorView, dims: Sequence[int]) -> Scalar:
    """How many elements each result is made from."""
    return Scalar(core.fusion(), index.mul(*(arg._shape[dim] for dim in dims)))


def reduced(
    name: str,
    reducer: str,
    arg: TensorView,
    dims: Sequence[int],
    keepdim: bool,
    dtypes: tuple[DataType, ...],
    terms: Terms,
) -> list[TensorView]:
    """Folds `terms` of each element and its position. An axis of size 1 is only dropped."""
    shape = arg._shape
    kept = [axis for axis in range(arg.ndim) if keepdim or axis not in dims]
    roots = axes.roots(index.ONE if axis in dims else shape[axis] for axis in kept)
    folded = [axis for axis in dims if shape[axis] is not index.ONE]
    over = {axis: axes.root(len(roots) + n, shape[axis]) for n, axis in enumerate(folded)}
    looped = {axis: root for axis, root in zip(kept, roots, strict=True) if axis not in dims} | over
    element = core.read(arg, (looped.get(axis, index.ZERO) for axis in range(arg.ndim)))
    values = terms(element, list(over.values()))
    if not over:
        return [
            core.tabulate(
                "squeeze", map(axes.extent, roots), _constantly(scalar.cast(value, dtype))
            )
            for value, dtype in zip(values, dtypes, strict=True)
        ]
    loops = tuple((f"{'r' if a in over else 'i'}{a}", looped[a]) for a in sorted(looped))
    reduction = Reduction(reducer, tuple(over.values()))
    first = core.add_stage(Stage("", name, roots, dtypes, values, reduction, loops=loops))
    return [first._handle(first._ref._replace(component=n)) for n in range(len(dtypes))]


def _constantly(value: Expr) -> Callable[[object], Expr]:
    return lambda _: value


class Fold(Protocol):
    def __call__(
        self,
        arg: TensorView | Scalar,
        dims: Dims | Scalar | Sequence[Scalar] | AnyType | None = None,
        keepdim: bool = False,
        dtype: AnyType | None = None,
        *,
        dim: Dims | None = None,
        where: Scalar | None = None,
    ) -> Any: ...


def _fold(
    name: str, reducer: str, result: Callable[[DataType, DataType | None], DataType], meaning: str
) -> Fold:
    def function(
        arg: TensorView | Scalar,
        dims: Any = None,
        keepdim: bool = False,
        dtype: AnyType | None = None,
        *,
        dim: Dims | None = None,
        where: Scalar | None = None,
    ) -> Any:
        if isinstance(dims, DataType | torch.dtype):
            dims, dtype = None, dims
        over = [x for x in core.handles([dims, dim]) if isinstance(x, Scalar) and x._varies]
        x = core.as_operand(arg) if over else core.as_tensor(arg)
        held = result(core.as_dtype(x.dtype()), core.optional_dtype(dtype))

        def term(element: Expr) -> Expr:
            return scalar.cast(scalar.cast(element, held), widened(held))

        if over:
            element = x if isinstance(x, Scalar) else mapping.only_element(x)
            axes_given = dim if dims is None else dims
            return notation.folded(reducer, term(element._value), held, axes_given, where)
        if where is not None:
            raise DefinitionError("where= is for axes from ops.reduce_axis. Mask with ops.where.")
        tensor = core.as_tensor(x)
        found = chosen_dims(tensor, dims, dim)
        return reduced(name, reducer, tensor, found, keepdim, (held,), lambda x, _: (term(x),))[0]

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return op(function)


def _total_type(given: DataType, asked: DataType | None) -> DataType:
    return asked or (given if given.is_float else DataType.Int)


def _own_type(given: DataType, asked: DataType | None) -> DataType:
    if asked:
        raise DefinitionError("it takes no dtype. Cast the operand or the result.")
    return given


def _truth(given: DataType, asked: DataType | None) -> DataType:
    return _own_type(DataType.Bool, asked)


sum = _fold("sum", "sum", _total_type, "The sum, after a cast to `dtype`. Integers give Int.")
prod = _fold("prod", "prod", _total_type, "The product, after a cast to `dtype`.")
max = _fold("max", "max", _own_type, "The greatest value, or NaN if there is one.")
min = _fold("min", "min", _own_type, "The least value, or NaN if there is one.")
any = _fold("any", "max", _truth, "Whether any element is not zero.")
all = _fold("all", "min", _truth, "Whether no element is zero.")


@op
def mean(
    arg: TensorView, dims: Dims | None = None, keepdim: bool = False, *, dim: Dims | None = None
) -> TensorView:
    """The sum over the count, as a float."""
    found = chosen_dims(arg, dims, dim)
    total = sum(arg, found or None, keepdim, floating(arg.dtype()))
    result = core.part(elementwise.truediv(total, count(arg, found)), "mean")
    core.part(total, f"{result.name}.sum")
    return result


def _require_wide_float(arg: TensorView) -> DataType:
    if (dtype := core.as_tensor(arg).dtype()) is not floating(dtype):
        raise DefinitionError(f"it takes Float or Double, not {dtype.name}. Cast {arg.name} first.")
    return dtype


@op
def welford(
    arg: TensorView, dims: Dims | None = None, keepdim: bool = False, *, dim: Dims | None = None
) -> tuple[TensorView, TensorView, TensorView]:
    """The mean, the sum of squared deviations from it, and the count, in one pass."""
    found = chosen_dims(arg, dims, dim)
    average, m2 = _moments(arg, found, keepdim)
    number = scalar.cast(count(arg, found)._value, DataType.Int)
    return average, m2, core.tabulate("full", average._shape, _constantly(number))


def _moments(arg: TensorView, dims: Sequence[int], keepdim: bool) -> list[TensorView]:
    dtype = _require_wide_float(arg)

    def terms(x: Expr, over: Sequence[Expr]) -> tuple[Expr, ...]:
        m2 = scalar.const(0, dtype) if over else scalar.apply("sub", x, x)
        return x, m2, scalar.const(1, dtype)

    return reduced("welford", "welford", arg, dims, keepdim, (dtype,) * 3, terms)[:2]


def _variance(m2: TensorView, number: Scalar, correction: Number) -> TensorView:
    freedom = elementwise.maximum(elementwise.sub(number, core.as_uniform(correction)), 0)
    return core.part(elementwise.truediv(m2, freedom), "var")


@op
def var_mean(
    arg: TensorView,
    dims: Dims | None = None,
    correction: Number = 1,
    keepdim: bool = False,
    *,
    dim: Dims | None = None,
) -> tuple[TensorView, TensorView]:
    """The variance and the mean, in one pass. It divides by max(count - correction, 0)."""
    found = chosen_dims(arg, dims, dim)
    average, m2 = _moments(arg, found, keepdim)
    return _variance(m2, count(arg, found), correction), average


@op
def var(
    arg: TensorView,
    dims: Dims | None = None,
    correction: Number = 1,
    keepdim: bool = False,
    *,
    dim: Dims | None = None,
) -> TensorView:
    """The variance, in two passes. It divides by max(count - correction, 0)."""
    found = chosen_dims(arg, dims, dim)
    centered = elementwise.sub(arg, mean(arg, found or None, keepdim=True))
    m2 = sum(elementwise.mul(centered, centered), found or None, keepdim)
    result = _variance(m2, count(arg, found), correction)
    core.part(centered, f"{result.name}.centered")
    core.part(m2, f"{result.name}.sum")
    return result


def _position(name: str, arg: TensorView, dims: list[int], keepdim: bool) -> TensorView:
    dtype = DataType.UInt8 if arg.dtype() is DataType.Bool else widened(arg.dtype())

    def terms(x: Expr, over: Sequence[Expr]) -> tuple[Expr, ...]:
        flat = index.ZERO
        for root in over:
            flat = index.add(index.mul(flat, axes.extent(root)), root)
        return scalar.cast(x, dtype), scalar.cast(flat, DataType.Int)

    core.require(index.less(0, count(arg, dims)._value), "an empty axis has no extreme element.")
    return reduced(name, name, arg, dims, keepdim, (dtype, DataType.Int), terms)[1]


@op
def argmax(
    arg: TensorView, dim: Dims | None = None, keepdim: bool = False, *, dims: Dims | None = None
) -> TensorView:
    """The position of the first greatest element, or NaN. Several axes count as one, flattened."""
    return _position("argmax", arg, chosen_dims(arg, dims, dim), keepdim)


@op
def argmin(
    arg: TensorView, dim: Dims | None = None, keepdim: bool = False, *, dims: Dims | None = None
) -> TensorView:
    """The position of the first least element, or NaN. Several axes count as one, flattened."""
    return _position("argmin", arg, chosen_dims(arg, dims, dim), keepdim)
