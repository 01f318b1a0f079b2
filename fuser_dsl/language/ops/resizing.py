"""Ops that cut, pad and join axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language.ops import core, elementwise
from fuser_dsl.language.ops.core import Number, Size, op
from fuser_dsl.language.ops.promotion import category
from fuser_dsl.language.tensor import TensorView


class Window(NamedTuple):
    start: Expr
    extent: Expr
    step: int = 1


def wrapped(bound: Expr, size: Expr) -> Expr:
    """`bound`, counted from the end if it is negative."""
    return index.sub(bound, index.mul(index.maximum(index.minimum(bound, 0), -1), size))


def window(size: Expr, start: Size | None, stop: Size | None, step: Size | None) -> Window:
    """What Python's slice takes from an axis. Equal lengths come out as equal expressions."""
    stride = 1 if step is None else core.as_int(step, "a step")
    if stride < 1:
        raise DefinitionError(f"a step must be positive, not {stride}. ops.flip reverses an axis.")
    first = index.ZERO if start is None else wrapped(core.as_offset(start), size)
    given = size if stop is None else core.as_offset(stop)
    # No tensor is this long: it is how PyTorch spells "to the end".
    endless = index.bounds(given)[0] >= 2**62
    last = size if endless else index.minimum(wrapped(given, size), size)
    length = index.maximum(index.minimum(index.sub(last, first), last), 0)
    return Window(index.maximum(first, 0), index.ceildiv(length, stride), stride)


def windowed(arg: TensorView, windows: Mapping[int, Window]) -> TensorView:
    cuts = [windows.get(axis, Window(index.ZERO, size)) for axis, size in enumerate(arg._shape)]

    def element(roots: tuple[Expr, ...]) -> Expr:
        pairs = zip(cuts, roots, strict=True)
        return core.read(arg, (index.add(cut.start, index.mul(i, cut.step)) for cut, i in pairs))

    return core.tabulate("slice", (cut.extent for cut in cuts), element)


@op
def slice(
    arg: TensorView,
    start_indices: Sequence[Size],
    end_indices: Sequence[Size],
    strides: Sequence[int] | None = None,
    manual_normalization: bool = False,
) -> TensorView:
    """`arg[start:end:stride]` on every axis. Constant bounds are not negative.

    With `manual_normalization` nothing is wrapped or clamped, and the bounds must lie in the axis.
    """
    sizes = core.as_tensor(arg)._shape
    starts, ends = core.as_list(start_indices, "starts"), core.as_list(end_indices, "ends")
    steps = core.as_list(strides or [1] * arg.ndim, "strides")
    if not len(starts) == len(ends) == len(steps) == arg.ndim:
        raise DefinitionError(f"give a start, an end and a stride for each of {arg.ndim} axes.")
    windows = {}
    for axis, (size, start, end, step) in enumerate(zip(sizes, starts, ends, steps, strict=True)):
        first, last = core.as_offset(start), core.as_offset(end)
        low, high = index.constant(first), index.constant(last)
        if (low is not None and low < 0) or (high is not None and high < (low or 0)):
            raise DefinitionError(
                f"axis {axis} is cut from {start} to {end}, but constant bounds must have "
                f"0 <= start <= end. Python's own slicing, x[a:b], counts from the end too."
            )
        windows[axis] = cut = window(size, start, end, step)
        if manual_normalization:
            ordered = index.within(first, index.add(last, 1)), index.less(last, index.add(size, 1))
            message = f"{{}}:{{}} is not within axis {axis}, of size {{}}."
            core.require(index.all_of(*ordered), message, first, last, size)
            windows[axis] = Window(first, index.ceildiv(index.sub(last, first), cut.step), cut.step)
    return windowed(arg, windows)


@op
def pad(arg: TensorView, pad_widths: Sequence[Size], value: Number | None = None) -> TensorView:
    """Adds `value` before and after axes, the last axis first, as in PyTorch. Negatives crop."""
    widths = [core.as_offset(width) for width in core.as_list(pad_widths, "pad_widths")]
    if len(widths) % 2 or len(widths) > 2 * core.as_tensor(arg).ndim:
        raise DefinitionError(
            f"give two widths each for up to {arg.ndim} axes, not {len(widths)} widths."
        )
    fill = core.as_uniform(False if value is None else value)
    exact = isinstance(fill._constant, float) and fill._constant.is_integer()
    if (
        category(fill.dtype()) > category(arg.dtype())
        and not exact
        and fill._constant not in (0, 1)
    ):
        raise DefinitionError(f"a {arg.dtype().name} tensor cannot hold the fill {value}.")
    widths += [index.ZERO] * (2 * arg.ndim - len(widths))
    befores, afters, sizes = widths[::2][::-1], widths[1::2][::-1], arg._shape

    def element(roots: tuple[Expr, ...]) -> Expr:
        indices = list(map(index.sub, roots, befores))
        inside = index.all_of(*map(index.within, indices, sizes))
        filler = scalar.cast(fill._value, arg.dtype())
        return scalar.where(inside, core.read(arg, indices, inside), filler)

    return core.tabulate(
        "pad", map(core.nonnegative, map(index.add, befores, sizes, afters)), element
    )


@op
def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """Joins tensors along `dim`. With `manual_padding`, each is padded with zeros already."""
    pieces = [core.as_tensor(piece) for piece in core.as_list(tensors, "tensors")]
    if not pieces:
        raise DefinitionError("there is nothing to join.")
    first = pieces[0]
    along = core.as_axis(dim, first)
    for piece in pieces:
        if (piece.dtype(), piece.ndim) != (first.dtype(), first.ndim):
            raise DefinitionError(
                f"{first.name} is {first.dtype().name} with {first.ndim} axes, "
                f"and {piece.name} is {piece.dtype().name} with {piece.ndim}."
            )
        for axis, sizes in enumerate(zip(first._shape, piece._shape, strict=True)):
            if axis != along or manual_padding:
                core.same_size(*sizes, f"the sizes of axis {axis} differ: {{}} and {{}}.")
    if manual_padding:
        return elementwise.cast(reduce(elementwise.add, pieces), first.dtype())
    shape = list(first._shape)
    shape[along] = index.add(*(piece._shape[along] for piece in pieces))

    def element(roots: tuple[Expr, ...]) -> Expr:
        value, end = None, shape[along]
        for piece in reversed([x for x in pieces if x._shape[along] is not index.ZERO] or [first]):
            start = index.sub(end, piece._shape[along])
            indices = [index.sub(root, start) if root.value == along else root for root in roots]
            here = core.read(piece, indices, index.within(indices[along], piece._shape[along]))
            value = scalar.where(index.less(roots[along], end), here, value) if value else here
            end = start
        assert value
        return value

    return core.tabulate("cat", shape, element)


def _triangle(name: str, arg: TensorView, diagonal: Size) -> TensorView:
    if core.as_tensor(arg).ndim < 2:
        raise DefinitionError(f"it needs two axes or more, and {arg.name} has {arg.ndim}.")
    offset = core.as_offset(diagonal)

    def element(roots: tuple[Expr, ...]) -> Expr:
        above = index.sub(roots[-1], index.add(roots[-2], offset))
        kept = index.less(-1, above) if name == "triu" else index.less(above, 1)
        return scalar.where(kept, core.read(arg, roots), scalar.const(0, arg.dtype()))

    return core.tabulate(name, arg._shape, element)


@op
def triu(arg: TensorView, diagonal: Size = 0) -> TensorView:
    """Zeroes what lies below a diagonal of the last two axes."""
    return _triangle("triu", arg, diagonal)


@op
def tril(arg: TensorView, diagonal: Size = 0) -> TensorView:
    """Zeroes what lies above a diagonal of the last two axes."""
    return _triangle("tril", arg, diagonal)
