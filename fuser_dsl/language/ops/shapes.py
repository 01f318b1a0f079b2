"""Ops that rearrange or repeat elements. A size is an integer or a scalar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.language.ops import core
from fuser_dsl.language.ops.core import Dims, Size, op
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView

_INFERRED = index.lift(-1)


@op
def shape(arg: TensorView) -> list[Scalar]:
    """The size of each axis."""
    return [Scalar(core.fusion(), extent) for extent in core.as_tensor(arg)._shape]


@op
def size(arg: TensorView, dim: int) -> Scalar:
    """The size of one axis."""
    axis = core.as_axis(dim, arg)
    return Scalar(core.fusion(), arg._shape[axis])


def _placed(name: str, arg: TensorView, sizes: Sequence[Expr], places: Sequence[int]) -> TensorView:
    """A tensor of these `sizes`, whose axes at `places` are those of `arg`."""

    def element(roots: tuple[Expr, ...]) -> Expr:
        return core.read(arg, map(core.following, arg._shape, (roots[n] for n in places)))

    return core.tabulate(name, sizes, element)


@op
def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    """Inserts an axis of size 1 for each flag that is true."""
    flags = core.as_list(is_broadcast_dim, "is_broadcast_dim")
    places = [axis for axis, new in enumerate(flags) if not new]
    if len(places) != core.as_tensor(arg).ndim:
        raise DefinitionError(f"{flags} must be false once for each of the {arg.ndim} axes.")
    own = dict(zip(places, arg._shape, strict=True))
    return _placed("broadcast", arg, [own.get(n, index.ONE) for n in range(len(flags))], places)


@op
def unsqueeze(arg: TensorView, dim: int) -> TensorView:
    """Inserts an axis of size 1."""
    rank = core.as_tensor(arg).ndim + 1
    return broadcast(arg, [axis == core.as_dim(dim, rank) for axis in range(rank)])


def _expanded(name: str, arg: TensorView, shape: list[Size], places: list[int]) -> TensorView:
    own = dict(zip(places, arg._shape, strict=True))
    sizes = []
    for axis, given in enumerate(shape):
        before = own.get(axis, index.ONE)
        wanted = before if core.as_uniform(given)._constant == -1 else core.as_extent(given)
        if before is not index.ONE:
            message = f"only size 1 stretches, and axis {axis} would go from {{}} to {{}}."
            stretches = index.bounds(before)[1] == 1 and wanted is not before
            core.same_size(before, index.ONE if stretches else wanted, message)
        sizes.append(wanted)
    return _placed(name, arg, sizes, places)


@op
def broadcast_in_dim(
    arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
) -> TensorView:
    """`arg` repeated to fill `shape`. Its axes go to `broadcast_dims`, in rising order."""
    sizes, given = core.as_list(shape, "shape"), core.as_list(broadcast_dims, "broadcast_dims")
    places = sorted(core.as_dims(given, len(sizes)))
    if not len(places) == core.as_tensor(arg).ndim <= len(sizes):
        raise DefinitionError(
            f"broadcast_dims must place each of the {arg.ndim} axes among the {len(sizes)} of "
            f"the shape, and is {given}."
        )
    return _expanded("broadcast_in_dim", arg, sizes, places)


@op
def expand(arg: TensorView, shape: Sequence[Size]) -> TensorView:
    """Repeats axes of size 1, and adds leading ones. A size of -1 keeps an axis as it is."""
    sizes = core.as_list(shape, "shape")
    if len(sizes) < core.as_tensor(arg).ndim:
        raise DefinitionError(f"the shape has {len(sizes)} sizes, for {arg.ndim} axes.")
    return _expanded("expand", arg, sizes, list(range(len(sizes) - arg.ndim, len(sizes))))


@op
def squeeze(arg: TensorView, dims: Dims, squeeze_expanded: bool = False) -> TensorView:
    """Drops axes of size 1. With `squeeze_expanded`, also axes that only repeat one element."""
    dropped, sizes = core.as_dims(dims, core.as_tensor(arg).ndim), arg._shape
    for axis in dropped if arg.ndim else ():
        if squeeze_expanded and sizes[axis] is not index.ONE and _may_repeat(arg, axis):
            core.require(index.less(0, sizes[axis]), f"axis {axis} is empty.")
        else:
            core.same_size(sizes[axis], index.ONE, f"axis {axis} has size {{}}, not {{}}.")
    kept = [axis for axis in range(arg.ndim) if axis not in dropped]
    return _rearranged("squeeze", arg, kept)


def _may_repeat(arg: TensorView, axis: int) -> bool:
    """Whether nothing changes along `axis`, if the inputs that it comes from are expanded."""
    pending, seen = [(arg._ref.stage, axis)], set()
    while pending:
        seen.add(place := pending.pop())
        stage = core.draft().stages[place[0]]
        root = stage.axes[place[1]]
        computed = postorder(stage.values, stop=lambda node: node.op == "read")
        indices = [(read, n, x) for read in stage.reads for n, x in enumerate(read.args[1:])]
        if stage.library or root in computed + postorder(x for *_, x in indices if x is not root):
            return False
        pending += {(read.value.stage, n) for read, n, x in indices if x is root} - seen
    return True


def _rearranged(name: str, arg: TensorView, order: Sequence[int]) -> TensorView:
    def element(roots: tuple[Expr, ...]) -> Expr:
        moved = dict(zip(order, roots, strict=True))
        return core.read(arg, (moved.get(axis, index.ZERO) for axis in range(arg.ndim)))

    sizes = arg._shape
    return core.tabulate(name, (sizes[axis] for axis in order), element)


def permutation(given: object, rank: int, what: str) -> list[int]:
    order = core.as_dims(core.as_list(given, what), rank)
    if len(order) != rank:
        raise DefinitionError(f"{what} must have each of {list(range(rank))} once, not {given}.")
    return order


@op
def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    """Axis i of the result is axis `dims[i]` of `arg`."""
    return _rearranged("permute", arg, permutation(dims, core.as_tensor(arg).ndim, "dims"))


@op
def transpose(arg: TensorView, dim0: int = -2, dim1: int = -1) -> TensorView:
    """Swaps two axes."""
    a, b = core.as_axis(dim0, arg), core.as_axis(dim1, arg)
    return permute(arg, [{a: b, b: a}.get(axis, axis) for axis in range(arg.ndim)])


@op
def flip(arg: TensorView, dims: Dims) -> TensorView:
    """Reverses axes."""
    flipped = core.as_dims(dims, core.as_tensor(arg).ndim)

    def place(root: Expr) -> Expr:
        return index.sub(axes.extent(root), index.add(root, 1)) if root.value in flipped else root

    return core.tabulate("flip", arg._shape, lambda roots: core.read(arg, map(place, roots)))


@op
def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    """A copy that, as an output, lies in memory so: each axis has a rank, and 0 is the fastest."""
    roots = axes.roots(core.as_tensor(arg)._shape)
    copy = Stage("", "stride_order", roots, (arg.dtype(),), (core.read(arg, roots),))
    if core.as_list(stride_order, "stride_order"):
        ranks = permutation(stride_order, arg.ndim, "stride_order")
        copy = replace(copy, layout=tuple(sorted(range(arg.ndim), key=lambda n: -ranks[n])))
    return core.add_stage(copy)


@op
def reshape(arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
    """The same elements in the same order. One size may be -1, to have it worked out.

    It drops axes of size 1, then merges and splits the others, then inserts axes of size 1.
    """
    wanted = _completed(core.as_tensor(arg)._shape, core.as_list(new_shape, "new_shape"))
    result = arg
    if ones := [axis for axis, size in enumerate(arg._shape) if size is index.ONE]:
        result = squeeze(result, ones)
    flags = [size is index.ONE for size in wanted]
    solid = tuple(size for size in wanted if size is not index.ONE)
    if solid != result._shape or not (ones or any(flags)):
        result = _regrouped(result, solid)
    return broadcast(result, flags) if any(flags) else result


def _completed(old: Sequence[Expr], given: Sequence[Size]) -> list[Expr]:
    """The new shape, with -1 worked out, whether it is a constant or a scalar input's value."""
    sizes = [core.as_offset(size) for size in given]
    if sizes.count(_INFERRED) > 1:
        raise DefinitionError("only one size may be -1.")
    for size in sizes:
        core.require(index.less(-2, size), "a size cannot be {}.", size)
    result = list(sizes)
    for axis, size in enumerate(sizes):
        if index.bounds(size)[0] < 0:
            rest, others = list(old), []
            for other in sizes[:axis] + sizes[axis + 1 :]:
                rest.remove(other) if other in rest else others.append(index.maximum(other, 0))
            inferred = index.floordiv(index.mul(*rest), index.mul(*others))
            result[axis] = index.sub(
                index.maximum(size, 0), index.mul(index.minimum(size, 0), inferred)
            )
    return result


def _groups(old: Sequence[Expr], new: Sequence[Expr]) -> list[tuple[int, int]]:
    """The lengths of the shortest runs of old and new axes that are known to hold as much."""

    def leading(a: Sequence[Expr], b: Sequence[Expr]) -> list[tuple[int, int]]:
        for i, j in sorted(product(range(1, len(a)), range(1, len(b))), key=sum):
            if index.mul(*a[:i]) is index.mul(*b[:j]) is not index.ZERO:
                return [(i, j), *leading(a[i:], b[j:])]
        return []

    head = leading(old, new)
    old, new = old[sum(i for i, _ in head) :], new[sum(j for _, j in head) :]
    tail = leading(old[::-1], new[::-1])[::-1]
    middle = len(old) - sum(i for i, _ in tail), len(new) - sum(j for _, j in tail)
    return [*head, middle, *tail]


def _regrouped(arg: TensorView, new: Sequence[Expr]) -> TensorView:
    groups, sizes = _groups(arg._shape, new), list(new)
    olds, news = iter(arg._shape), iter(new)
    for i, j in groups:
        totals = (
            index.mul(*(next(olds) for _ in range(i))),
            index.mul(*(next(news) for _ in range(j))),
        )
        core.same_size(*totals, "axes that hold {} elements cannot become axes that hold {}.")

    def element(roots: tuple[Expr, ...]) -> Expr:
        indices: list[Expr] = []
        for i, j in groups:
            indices += _split(roots[:j], arg._shape[len(indices) : len(indices) + i])
            roots = roots[j:]
        return core.read(arg, indices)

    return core.tabulate("reshape", sizes, element)


def _split(roots: Sequence[Expr], sizes: Sequence[Expr]) -> list[Expr]:
    """`roots` merged into one axis, and split into axes of these `sizes`."""
    if not roots or not sizes:
        return [index.ZERO] * len(sizes)
    total, whole = core.draft().sizes.resolve(index.mul(*sizes)), roots[0]
    for root in roots[1:]:
        whole = axes.merge(whole, root, total if root is roots[-1] else None)
    inners = []
    for count in range(len(sizes) - 1, 0, -1):
        whole, inner = axes.split(whole, index.mul(*sizes[:count]), sizes[count])
        inners.append(inner)
    return [whole, *reversed(inners)]
