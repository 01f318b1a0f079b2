"""Ops that read at positions given by data.

A negative index counts from the end. One that is still out of range reads the nearest element,
and never memory outside the tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index as arithmetic
from fuser_dsl.ir import scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.language.ops import core, elementwise, notation, reductions, resizing, shapes
from fuser_dsl.language.ops.core import Number, Size, op
from fuser_dsl.language.tensor import TensorView


def as_indices(x: object) -> TensorView:
    if not (tensor := core.as_tensor(x)).dtype().is_integer:
        raise DefinitionError(f"indices are integers, and {tensor.name} is {tensor.dtype().name}.")
    return tensor


def require_indexable(size: Expr, shape: Sequence[Expr]) -> None:
    core.require_unless_empty(arithmetic.sub(1, size), shape, "an empty axis cannot be indexed.")


def position(value: Expr, size: Expr, shape: Sequence[Expr]) -> Expr:
    """A datum as an index into an axis of that `size`, for a result of that `shape`."""
    require_indexable(size, shape)
    wide = scalar.cast(value, DataType.Int)
    if not value.dtype.is_unsigned:
        from_end = scalar.apply("add", wide, scalar.cast(size, DataType.Int))
        wide = scalar.where(scalar.apply("lt", wide, 0), from_end, wide)
    return arithmetic.clamped(wide, size)


def _looked_up(name: str, arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """`arg` with the axes of `index` in the place of its axis `dim`."""
    sizes, end = arg._shape, dim + as_indices(index).ndim
    shape = [*sizes[:dim], *index._shape, *sizes[dim + 1 :]]

    def element(roots: tuple[Expr, ...]) -> Expr:
        place = position(core.read(index, roots[dim:end]), sizes[dim], shape)
        return core.read(arg, (*roots[:dim], place, *roots[end:]))

    return core.tabulate(name, shape, element)


@op
def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """The slices of `arg` along `dim` that a 1-d `index` lists."""
    if as_indices(index).ndim > 1:
        raise DefinitionError(f"the index must have one axis, and has {index.ndim}.")
    listed = index if index.ndim else shapes.unsqueeze(index, 0)
    return _looked_up("index_select", arg, listed, core.as_axis(dim, arg))


@op
def select(arg: TensorView, index: Size | TensorView, dim: int) -> TensorView:
    """One slice of `arg`, without the axis `dim`."""
    axis = core.as_axis(dim, arg)
    if isinstance(index, TensorView):
        if index.ndim:
            raise DefinitionError(f"the index must be one number, and has {index.ndim} axes.")
        return _looked_up("select", arg, index, axis)
    number, sizes = core.as_uniform(index), arg._shape
    if not number.dtype().is_integer:
        raise DefinitionError(f"an index is an integer, not {index!r}.")
    shape, size = sizes[:axis] + sizes[axis + 1 :], sizes[axis]
    if find("datum", number._model):
        place = position(number._value, size, shape)
    else:
        place = resizing.wrapped(given := core.as_offset(number), size)
        message = f"index {{}} is out of range for axis {axis}, of size {{}}."
        core.require(arithmetic.within(place, size), message, given, size)
    return core.tabulate(
        "select", shape, lambda roots: core.read(arg, (*roots[:axis], place, *roots[axis:]))
    )


def _along(
    name: str, arg: TensorView, index: TensorView, axis: int, shape: list[Expr]
) -> TensorView:
    def element(roots: tuple[Expr, ...]) -> Expr:
        indices = list(map(core.following, arg._shape, roots))
        indices[axis] = position(core.stretched(index, roots), arg._shape[axis], shape)
        return core.read(arg, indices)

    return core.tabulate(name, shape, element)


def indexed_axis(arg: TensorView, index: TensorView, dim: int) -> int:
    axis = core.as_axis(dim, arg)
    if as_indices(index).ndim != arg.ndim:
        raise DefinitionError(f"the index must have {arg.ndim} axes, and has {index.ndim}.")
    return axis


def require_no_larger(index: TensorView, arg: TensorView, skipped: int | None = None) -> None:
    for axis, (mine, theirs) in enumerate(zip(index._shape, arg._shape, strict=True)):
        if axis != skipped:
            message = f"axis {axis} of the index has size {{}}, which is more than {{}}."
            core.require(arithmetic.less(mine, arithmetic.add(theirs, 1)), message, mine, theirs)


@op
def gather(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """As `torch.gather`: the result has the shape of `index`."""
    axis = indexed_axis(arg, index, dim)
    require_no_larger(index, arg, axis)
    return _along("gather", arg, index, axis, list(index._shape))


@op
def take_along_axis(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """As `gather`, but the other axes of `arg` and `index` broadcast."""
    axis = indexed_axis(arg, index, dim)
    others = [arithmetic.ONE if n == axis else size for n, size in enumerate(arg._shape)]
    shape = core.broadcast_shape([others, index._shape])
    return _along("take_along_axis", arg, index, axis, shape)


@op
def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: Size | None = None,
    max_norm: Number | None = None,
    norm_type: Number | None = None,
    scale_grad_by_freq: Number | None = None,
    sparse: Number | None = None,
) -> TensorView:
    """The rows of `weight` that `input` lists, scaled down to `max_norm`. `weight` is unchanged.

    The other arguments affect only a gradient.
    """
    if core.as_tensor(weight).ndim != 2:
        raise DefinitionError(f"the weight must have two axes, and has {weight.ndim}.")
    rows = _looked_up("embedding", weight, input, 0)
    if max_norm is None:
        return rows
    order, sizes = core.as_uniform(2.0 if norm_type is None else norm_type), abs(rows)
    if order._constant == float("inf"):
        norm = reductions.max(sizes, -1, keepdim=True)
    else:
        norm = reductions.sum(sizes**order, -1, keepdim=True) ** (1 / order)
    scale = elementwise.where(norm > max_norm, max_norm / (norm + 1e-7), 1)
    return elementwise.cast(rows * scale, weight.dtype())  # type: ignore[no-any-return]


embedding = embedding_fwd


@op
def getitem(arg: TensorView, key: Any) -> Any:
    """`arg[key]`: integers, slices, None, `...` and one tensor of indices, as in PyTorch."""
    items = list(key) if isinstance(key, tuple) else [key]
    if notation.means_element(core.as_tensor(arg), items):
        return notation.element(arg, items)
    items = _spelled_out(arg, items)
    consuming = [item for item in items if item is not None]
    cuts = {
        axis: resizing.window(size, item.start, item.stop, item.step)
        for axis, (size, item) in enumerate(zip(arg._shape, consuming, strict=True))
        if isinstance(item, slice)
        and any(x is not None for x in (item.start, item.stop, item.step))
    }
    result = resizing.windowed(arg, cuts) if cuts else arg
    for axis, item in reversed(list(enumerate(consuming))):
        if isinstance(item, TensorView):
            result = _looked_up("index_select", result, item, axis)
        elif not isinstance(item, slice):
            result = select(result, item, axis)
    flags = [item is None for item in items for _ in range(_axes_made_by(item))]
    return shapes.broadcast(result, flags) if any(flags) else result


def _axes_made_by(item: object) -> int:
    return item.ndim if isinstance(item, TensorView) else item is None or isinstance(item, slice)


def _spelled_out(arg: TensorView, items: list[Any]) -> list[Any]:
    """`items` with a slice for each axis that they leave out."""
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    spare = arg.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or len(dots) > 1:
        raise DefinitionError(f"give at most {arg.ndim} indices and one `...`.")
    if sum(isinstance(item, TensorView) and item.ndim > 0 for item in items) > 1:
        raise DefinitionError("only one index may be a tensor. For more, use ops.compute.")
    place = dots[0] if dots else len(items)
    return [*items[:place], *[slice(None)] * spare, *items[place + 1 :]]
