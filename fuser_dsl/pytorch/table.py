"""The one table from ATen ops to ours.

An entry takes a `Site` and the op's arguments, with our tensors and scalars for PyTorch's. The
shape and type of the result are what PyTorch traced, so no rule of promotion is repeated here. The
translator casts whatever an entry returns to that type, which rounds halves after each op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.frontend import ops
from fuser_dsl.frontend.builder import MAX_RANK
from fuser_dsl.frontend.tensor import TensorView
from fuser_dsl.pytorch import nodes, sizes
from fuser_dsl.pytorch.nodes import operand, value

aten, prims = torch.ops.aten, torch.ops.prims

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TYPES = (torch.bool, *_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_PIECES = 8  # of a cat: each element chooses among them all


@dataclass(frozen=True)
class Site:
    """One use of an op."""

    node: Node
    size: Callable[[Any], Any]  # ours for one of PyTorch's

    @property
    def dtype(self) -> torch.dtype:
        return nodes.tensors(self.node)[0].dtype

    @property
    def shape(self) -> list[Any]:
        return list(map(self.size, value(self.node).shape))

    def promoted(self, *operands: Any, dtype: torch.dtype | None = None) -> list[Any]:
        """The tensors among `operands` in the result's type. Numbers follow by themselves."""
        wanted = dtype or self.dtype
        return [ops.cast(x, wanted) if isinstance(x, TensorView) else x for x in operands]


@dataclass(frozen=True)
class Entry:
    translate: Callable[..., Any]
    applies: Callable[[Node], bool]
    takes_data: bool  # whether its numbers may be any at all, and not only sizes


TABLE: dict[Any, Entry] = {}


def covers(node: Node) -> bool:
    """Whether the node can be part of a fusion."""
    if node.target is getitem:
        return isinstance(node.args[0], Node) and covers(operand(node))
    entry = TABLE.get(node.target) if node.op == "call_function" else None
    if entry is None or not (results := nodes.tensors(node)):
        return False
    device = results[0].device
    for x in (node, *node.all_input_nodes):
        if not (tensors := nodes.tensors(x)):
            if not (entry.takes_data or (nodes.is_size(x) and sizes.is_index(value(x)))):
                return False
        elif nodes.depends_on_data(x) or not all(_is_plain(t, device) for t in tensors):
            return False
    return device.type in ("cpu", "cuda") and entry.applies(node)


def _is_plain(x: torch.Tensor, device: torch.device) -> bool:
    return (
        x.layout is torch.strided
        and x.dtype in _TYPES
        and (x.device == device or (x.ndim == 0 and x.device.type == "cpu"))
        and x.ndim <= MAX_RANK
        and all(map(sizes.is_index, x.shape))
    )


def _entry(
    names: str, applies: Callable[[Node], bool] = lambda _: True, takes_data: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Each of `names` is an overload, or stands for all overloads that return a new tensor."""

    def register(translate: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            library = prims if name.startswith("prims.") else aten
            packet, _, overload = name.removeprefix("prims.").partition(".")
            op = getattr(library, packet)
            for found in (getattr(op, x) for x in ([overload] if overload else op.overloads())):
                if overload or not found._schema.is_mutable:
                    TABLE[found] = Entry(translate, applies, takes_data)
        return translate

    return register


def _is_numeric(node: Node) -> bool:
    return value(node).dtype is not torch.bool


# Elementwise ops

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor
    floor_divide fmod frac lgamma log log10 log1p log2 maximum minimum mul neg reciprocal relu
    remainder round.default rsqrt sigmoid sign sin sinh sqrt tan tanh trunc
"""
_RENAMED = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "clamp_max": "minimum",
    "clamp_min": "maximum",
    "sgn": "sign",
}
_PREDICATES = "isinf isnan logical_and logical_not logical_or logical_xor signbit"


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda site, *operands: getattr(ops, name)(*site.promoted(*operands))


def _comparison(name: str) -> Callable[..., Any]:
    def compare(site: Site, a: Any, b: Any) -> Any:
        common = torch.result_type(*(nodes.example(value(x)) for x in site.node.args))
        return getattr(ops, name)(ops.cast(a, common), ops.cast(b, common))

    return compare


def _predicate(name: str) -> Callable[..., Any]:
    return lambda site, *operands: getattr(ops, name)(*operands)


for _name, _ours in (
    {name: name.partition(".")[0] for name in _SAME_NAME.split()} | _RENAMED
).items():
    _entry(_name, takes_data=True)(_arithmetic(_ours))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _entry(_name, takes_data=True)(_comparison(_name))
for _name in _PREDICATES.split():
    _entry(_name)(_predicate(_name))
_entry("pow", _is_numeric, takes_data=True)(_arithmetic("pow"))


@_entry("add sub", takes_data=True)
def _add(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b = site.promoted(a, b)
    if not (isinstance(alpha, int | float) and alpha == 1):
        b = ops.mul(b, bool(alpha) if site.dtype is torch.bool else alpha)
    return (ops.add if nodes.op_name(site.node) == "add" else ops.sub)(a, b)


@_entry("div", takes_data=True)
def _div(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = site.promoted(a, b)
    if rounding_mode == "floor":
        return ops.floor_divide(a, b)
    quotient = ops.div(a, b)
    return ops.trunc(ops.cast(quotient, site.dtype)) if rounding_mode else quotient


@_entry("clamp", takes_data=True)
def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    return ops.clamp(*site.promoted(x, min, max))


@_entry("where.self")
def _where(site: Site, condition: Any, a: Any, b: Any) -> Any:
    return ops.where(ops.cast(condition, torch.bool), *site.promoted(a, b))


def _stays_put(node: Node) -> bool:
    return value(node).device == value(operand(node)).device and not node.kwargs.get("pin_memory")


@_entry("_to_copy prims.convert_element_type clone lift_fresh_copy alias detach", _stays_put)
def _same_values(site: Site, x: Any, *options: Any, **more: Any) -> Any:
    return x


# Reductions


def _dims(x: Any, dims: int | Sequence[int] | None) -> Any:
    """PyTorch takes no axes for all of them."""
    return None if dims is None or dims == [] or not x.ndim else dims


@_entry("sum.default sum.dim_IntList prod.default prod.dim_int")
def _total(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, _dims(x, dim), keepdim, site.dtype)


@_entry("mean.default mean.dim")
def _mean(site: Site, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    is_narrowed = site.dtype.itemsize < 4 and x.dtype().is_float  # only the result is rounded
    return ops.mean(x if is_narrowed else ops.cast(x, site.dtype), _dims(x, dim), keepdim)


@_entry("amax amin max.default min.default")
def _extreme(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return getattr(ops, nodes.op_name(site.node).removeprefix("a"))(x, _dims(x, dim), keepdim)


@_entry("argmax argmin")
def _position(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, _dims(x, dim), keepdim)


@_entry("max.dim min.dim")
def _extreme_and_position(site: Site, x: Any, dim: int, keepdim: bool = False) -> list[Any]:
    name, used = nodes.op_name(site.node), {user.args[1] for user in site.node.users}
    both = enumerate((getattr(ops, name), getattr(ops, f"arg{name}")))
    return [op(x, _dims(x, dim), keepdim) if n in used else None for n, op in both]


@_entry("any.default any.dim any.dims")
def _any(site: Site, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.cast(x, torch.bool) if dim == [] else ops.any(x, _dims(x, dim), keepdim)


@_entry("var.correction var_mean.correction")
def _variance(
    site: Site, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    wide = ops.cast(x, torch.promote_types(site.dtype, torch.float32))
    op = getattr(ops, nodes.op_name(site.node))
    return op(wide, _dims(x, dim), 1 if correction is None else correction, keepdim)


# Views


@_entry("view.default _unsafe_view.default reshape.default")
def _reshape(site: Site, x: Any, shape: Any) -> Any:
    return ops.reshape(x, site.shape)


@_entry("expand")
def _expand(site: Site, x: Any, *shape: Any, **options: Any) -> Any:
    return ops.expand(x, site.shape)


@_entry("unsqueeze")
def _unsqueeze(site: Site, x: Any, dim: int) -> Any:
    return ops.unsqueeze(x, dim)


@_entry("squeeze.default squeeze.dim squeeze.dims")
def _squeeze(site: Site, x: Any, dim: int | Sequence[int] | None = None) -> Any:
    shape = value(operand(site.node)).shape
    asked = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = [axis for axis in asked if shape and nodes.example(shape[axis]) == 1]
    return ops.squeeze(x, ones) if ones else x


@_entry("permute")
def _permute(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return ops.permute(x, dims) if x.ndim > 1 else x


@_entry("transpose.int t")
def _transpose(site: Site, x: Any, dim0: int = 0, dim1: int = -1) -> Any:
    return ops.transpose(x, dim0, dim1) if x.ndim > 1 else x


def _start(x: Any, dim: int, start: Any, traced: Any) -> Any:
    """Where a slice that is not empty begins."""
    if nodes.example(value(traced) or 0) >= 0:
        return 0 if start is None else start
    return ops.maximum(ops.add(x.size(dim), start), 0)


def _argument(node: Node, position: int, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else default


@_entry("slice.Tensor", lambda node: isinstance(_argument(node, 4, 1), int))
def _slice(
    site: Site, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    starts, ends, steps = [0] * x.ndim, x.shape(), [1] * x.ndim
    starts[dim], steps[dim] = _start(x, dim, start, _argument(site.node, 2)), step
    ends[dim] = starts[dim] + (site.shape[dim] - 1) * step + 1
    return ops.slice(x, starts, ends, steps, manual_normalization=True)


@_entry("select.int")
def _select(site: Site, x: Any, dim: int, index: Any) -> Any:
    return ops.select(x, index, dim)


# Other ways to move elements


@_entry("flip")
def _flip(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return ops.flip(x, dims) if x.ndim and dims else x


@_entry("tril triu")
def _triangle(site: Site, x: Any, diagonal: Any = 0) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, diagonal)


@_entry("cat.default", lambda node: len(node.all_input_nodes) <= _MOST_PIECES)
def _cat(site: Site, pieces: Sequence[Any], dim: int = 0) -> Any:
    rank = value(site.node).ndim  # an empty vector may join tensors of any rank
    return ops.cat(site.promoted(*(x for x in pieces if x.ndim == rank)), dim)


@_entry("constant_pad_nd")
def _pad(site: Site, x: Any, widths: Sequence[Any], value: Any = 0) -> Any:
    return ops.pad(x, widths, ops.cast(value, site.dtype))


@_entry("slice_scatter", lambda node: _argument(node, 5, 1) == 1)
def _slice_scatter(
    site: Site, x: Any, piece: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    before = ops.minimum(_start(x, dim, start, _argument(site.node, 3)), x.size(dim))
    inner = [0, 0] * (x.ndim - 1 - dim % x.ndim)
    widths = [*inner, before, x.size(dim) - before - piece.size(dim)]
    inside = ops.pad(ops.full(piece.shape(), True, torch.bool), widths)
    return ops.where(inside, ops.pad(ops.cast(piece, site.dtype), widths), x)


@_entry("select_scatter")
def _select_scatter(site: Site, x: Any, piece: Any, dim: int, index: Any) -> Any:
    here = ops.eq(ops.iota(x.size(dim)), _start(x, dim, index, site.node.args[3]))
    flags = [axis != dim % x.ndim for axis in range(x.ndim)]
    return ops.where(ops.broadcast(here, flags), *site.promoted(ops.unsqueeze(piece, dim), x))


def _has_axes(node: Node) -> bool:
    return all(value(x).ndim for x in node.all_input_nodes)


@_entry("gather.default index_select.default", _has_axes)
def _gather(site: Site, x: Any, dim: int, positions: Any, sparse_grad: bool = False) -> Any:
    return getattr(ops, nodes.op_name(site.node))(x, positions, dim)


@_entry("embedding")
def _embedding(site: Site, table: Any, positions: Any, *gradient_options: Any) -> Any:
    return ops.embedding(positions, table)


def _has_one_integer_index(node: Node) -> bool:
    given: Any = node.args[1]
    indices = [value(x) for x in given if x is not None]
    return len(indices) == 1 and indices[0].dtype in (torch.int32, torch.int64)


@_entry("index.Tensor", _has_one_integer_index)
def _index(site: Site, x: Any, indices: Sequence[Any]) -> Any:
    return x[tuple(slice(None) if positions is None else positions for positions in indices)]


def _overwrites_an_input(node: Node) -> bool:
    """A fusion orders the write after its own reads, and cannot see any through PyTorch's views."""
    views = [operand(node)]
    for view in views:
        views += [user for user in view.users if nodes.is_view(user)]
    return views[0].op == "placeholder" and all(map(covers, views[1:]))


@_entry("copy.default")
@_entry("copy_.default", _overwrites_an_input)
def _copy(site: Site, old: Any, new: Any, non_blocking: bool = False) -> Any:
    fits = list(map(str, value(operand(site.node, 1)).shape)) == [*map(str, value(site.node).shape)]
    return new if fits else ops.expand(new, site.shape)


# Tensors from nothing


@_entry("full.default full_like.default fill.Scalar", takes_data=True)
def _full(site: Site, shape: Any, fill: Any, **options: Any) -> Any:
    return ops.full(site.shape, fill, site.dtype)


@_entry("scalar_tensor", takes_data=True)
def _scalar_tensor(site: Site, fill: Any, **options: Any) -> Any:
    return ops.full([], fill, site.dtype)


@_entry("zeros.default zeros_like.default ones.default ones_like.default zero.default")
@_entry("empty.memory_format empty_like.default new_empty.default")
def _constant(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.full(site.shape, nodes.op_name(site.node).startswith("ones"), site.dtype)


@_entry("arange.default arange.start arange.start_step")
def _arange(site: Site, *bounds: Any, **options: Any) -> Any:
    start, step = bounds[0] if len(bounds) > 1 else None, bounds[2] if len(bounds) > 2 else None
    is_whole = not any(isinstance(x, float) for x in (start, step))
    return ops.iota(site.shape[0], start, step, torch.int64 if is_whole else torch.float64)


@_entry("prims.iota")
def _iota(site: Site, length: Any, start: Any, step: Any, **options: Any) -> Any:
    return ops.iota(length, start, step)


@_entry("rand.default rand_like.default")
def _uniform(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.uniform(0, 1, site.shape, dtype=site.dtype)


@_entry("randn.default randn_like.default")
def _normal(site: Site, *shape: Any, **options: Any) -> Any:
    return ops.normal(0, 1, site.shape, dtype=site.dtype)
