"""Entries for elementwise ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.ir.scalar import bitcast
from fuser_dsl.language import ops
from fuser_dsl.language.ops import core, mapping, pairs
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.entries import Site, entry


def _is_numeric(node: Node) -> bool:
    return value(node).dtype is not torch.bool


_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor
    floor_divide fmod frac gcd lgamma log log10 log1p log2 maximum minimum mul neg reciprocal relu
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
    entry(_name, takes_data=True)(_arithmetic(_ours))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    entry(_name, takes_data=True)(_comparison(_name))
for _name in _PREDICATES.split():
    entry(_name)(_predicate(_name))
entry("pow", _is_numeric, takes_data=True)(_arithmetic("pow"))


@entry("add sub", takes_data=True)
def _add(site: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b = site.promoted(a, b)
    if not (isinstance(alpha, int | float) and alpha == 1):
        b = ops.mul(b, bool(alpha) if site.dtype is torch.bool else alpha)
    return (ops.add if nodes.op_name(site.node) == "add" else ops.sub)(a, b)


@entry("div true_divide.Tensor", takes_data=True)
def _div(site: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = site.promoted(a, b)
    if rounding_mode == "floor":
        return ops.floor_divide(a, b)
    quotient = ops.div(a, b)
    return ops.trunc(ops.cast(quotient, site.dtype)) if rounding_mode else quotient


@entry("clamp", takes_data=True)
def _clamp(site: Site, x: Any, min: Any = None, max: Any = None) -> Any:
    return ops.clamp(*site.promoted(x, min, max))


@entry("fmax fmin")
def _extreme_number(site: Site, a: Any, b: Any) -> Any:
    a, b = site.promoted(a, b)
    extreme = (ops.maximum if nodes.op_name(site.node) == "fmax" else ops.minimum)(a, b)
    return ops.where(ops.isnan(a), b, ops.where(ops.isnan(b), a, extreme))


@entry("hypot")
def _hypotenuse(site: Site, a: Any, b: Any) -> Any:
    return pairs.hypotenuse(ops, *site.promoted(a, b))


@entry("nextafter", lambda node: value(node).dtype.itemsize >= 4)
def _next_after(site: Site, a: Any, b: Any) -> Any:
    return ops.nextafter(*site.promoted(a, b))


@entry("round.decimals", lambda node: value(node).is_floating_point())
def _round(site: Site, x: Any, decimals: int) -> Any:
    scale = 10.0 ** abs(decimals)
    return ops.round(x * scale) / scale if decimals >= 0 else ops.round(x / scale) * scale


@entry("where.self")
def _where(site: Site, condition: Any, a: Any, b: Any) -> Any:
    return ops.where(ops.cast(condition, torch.bool), *site.promoted(a, b))


def _keeps_its_width(node: Node) -> bool:
    old, new = value(operand(node)).dtype, value(node).dtype
    return bool(old.itemsize == new.itemsize) and torch.bool not in (old, new)


@entry("view.dtype", _keeps_its_width)
def _same_bits(site: Site, x: Any, dtype: torch.dtype) -> Any:
    with core.declaring(x._definition, "view"):
        return mapping.over_tensors("bitcast", [x], partial(bitcast, dtype=core.as_dtype(dtype)))


def _stays_put(node: Node) -> bool:
    return value(node).device == value(operand(node)).device and not node.kwargs.get("pin_memory")


@entry("_to_copy prims.convert_element_type clone lift_fresh_copy alias detach", _stays_put)
def _same_values(site: Site, x: Any, *options: Any, **more: Any) -> Any:
    return x
