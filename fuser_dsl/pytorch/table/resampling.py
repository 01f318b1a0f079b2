"""Entries for `interpolate` and its gradient. Every mode resamples one axis after another."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property, reduce
from typing import Any

import torch
from torch.fx import Node

from fuser_dsl.language import ops
from fuser_dsl.pytorch import interpolation, nodes
from fuser_dsl.pytorch.table.entries import Site, entry
from fuser_dsl.pytorch.table.windows import (
    Line,
    along,
    ceildiv,
    clamped,
    fold,
    known,
    only_if,
    wide,
)

_FINEST = 2**24  # the denominator of the ratio that stands for a factor
_EXACT = 256  # floats hold multiples of 1 / this without rounding, for any length of an axis


class _Resampler:
    """Takes `size` elements to `count`, of which the nth lies at (step * n + shift) / unit.

    That ratio of integers says which elements are read, so addresses are index arithmetic. Their
    weights come from floats, which round as PyTorch's do.
    """

    first: Any  # the first element read, from the one at or before the point
    taps: Any
    margin = 0  # for what rounding may move

    def __init__(self, size: Any, count: Any, factor: float, origin: str, dtype: Any) -> None:
        """The `origin` is at the "edge" of the first element, its "middle" or its "corner"."""
        self.size, self.count, self._origin, self._dtype = size, count, origin, dtype
        old, new = (size - 1, ops.maximum(count - 1, 1)) if origin == "corner" else (size, count)
        if factor:
            self.scale = ops.cast(ops.truediv(1, factor), dtype)
            new, old = Fraction(factor).limit_denominator(_FINEST).as_integer_ratio()
        else:
            self.scale = ops.cast(old, dtype) / ops.cast(new, dtype)
        self.is_exact = self.is_identity = False
        if known(old) is not None and known(new) is not None:
            old, new = Fraction(known(old) or 0, known(new)).as_integer_ratio()
            self.is_exact, self.is_identity = _EXACT % new == 0 and old < _EXACT, old == new
        self.step, self.unit = 2 * old, 2 * new
        self.shift = old - new if origin == "middle" else 0

    def point(self, n: Any) -> Any:
        n = ops.cast(n, self._dtype)
        return self.scale * (n + 0.5) - 0.5 if self._origin == "middle" else self.scale * n

    def floor(self, n: Any) -> Any:
        return (self.step * n + self.shift) // self.unit

    def fraction(self, n: Any) -> Any:
        if self.is_exact:
            return ops.cast((self.step * n + self.shift) % self.unit, self._dtype) * (1 / self.unit)
        return self.point(n) - ops.cast(self.floor(n), self._dtype)

    def weights(self, n: Any) -> list[Any]:
        raise NotImplementedError

    def _reads(self, n: Any) -> list[tuple[Any, Any]]:
        start = self.floor(n) + self.first
        return [(clamped(start + k, self.size), w) for k, w in enumerate(self.weights(n))]

    def sample(self, line: Line, n: Any) -> Any:
        return reduce(ops.add, (wide(line(i)) * weight for i, weight in self._reads(n)))

    def share(self, grad: Any, n: Any, i: Any) -> Any:
        """What element `i` gets of the gradient of sample `n`."""
        weight = reduce(ops.add, (only_if([read == i], w) for read, w in self._reads(n)))
        return only_if([weight != 0], grad * weight)

    def gradient(self, line: Line, i: Any) -> Any:
        # Sample n reads element i if floor(n) + first <= i < floor(n) + first + taps.
        step, lowest = ops.maximum(self.step, 1), i - self.first - self.taps + 1
        start = ceildiv(lowest * self.unit - self.shift, step) - self.margin
        start = ops.maximum(start, 0) if known(self.step) in (0, None) else start
        length = ceildiv(self.taps * self.unit, step) + 2 * self.margin

        def term(point: Sequence[Any]) -> Any:
            n = start + point[0]
            inside = clamped(n, self.count)
            return only_if([n >= 0, n < self.count], self.share(wide(line(inside)), inside, i))

        return fold("sum", [length], term)


class _Nearest(_Resampler):
    """Rounding decides which element is read, so floats choose it unless they are exact."""

    first, taps = 0, 1

    def __init__(self, size: Any, count: Any, factor: float, origin: str) -> None:
        super().__init__(size, count, factor, origin, torch.float32)
        self.shift = self.step // 2 if origin == "middle" else 0
        self.margin = int(not self.is_exact)

    def _source(self, n: Any) -> Any:
        if self.is_exact:
            return clamped(self.floor(n), self.size)
        point = (ops.cast(n, self._dtype) + 0.5 * (self._origin == "middle")) * self.scale
        return clamped(ops.cast(point, torch.int32), self.size)

    def sample(self, line: Line, n: Any) -> Any:
        return line(self._source(n))

    def share(self, grad: Any, n: Any, i: Any) -> Any:
        return only_if([self._source(n) == i], grad)


class _Linear(_Resampler):
    first, taps = 0, 2

    def weights(self, n: Any) -> list[Any]:
        t = self.fraction(n)
        return [1 - t, t]


class _Cubic(_Resampler):
    first, taps = -1, 4

    def weights(self, n: Any) -> list[Any]:
        return cubic_weights(self.fraction(n))


def cubic_weights(t: Any) -> list[Any]:
    """For the four elements around a point that lies `t` beyond the second."""
    return [_far(t + 1, -0.75), _near(t, -0.75), _near(1 - t, -0.75), _far(2 - t, -0.75)]


def _near(distance: Any, a: float) -> Any:
    """Keys's cubic, up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Any, a: float) -> Any:
    """Keys's cubic, from 1 to 2."""
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


class _Antialiased(_Resampler):
    """A filter that widens as the axis shrinks. It stops at the edges, and its weights sum to 1."""

    def __init__(self, radius: int, size: Any, count: Any, *options: Any) -> None:
        super().__init__(size, count, *options)
        self._radius = radius
        if self._origin == "corner":  # which then decides the scale alone
            self.scale = ops.where(count > 1, self.scale, 0)
            self.step = self.step * ops.minimum(count - 1, 1)
        self._origin, self.shift = "middle", (self.step - self.unit) // 2
        reach = ops.maximum(ceildiv(radius * self.step, self.unit), radius)
        self.first, self.taps = 1 - reach, 2 * reach

    def _filter(self, n: Any, i: Any) -> Any:
        offset = ops.cast(i, self._dtype) - self.scale * (ops.cast(n, self._dtype) + 0.5) + 0.5
        distance = abs(offset * ops.reciprocal(ops.maximum(self.scale, 1)))
        if self._radius == 1:
            weight = 1 - distance
        else:
            weight = ops.where(distance < 1, _near(distance, -0.5), _far(distance, -0.5))
        return only_if([distance < self._radius, i >= 0, i < self.size], weight)

    @cached_property
    def _norms(self) -> Any:
        def norm(n: Any) -> Any:
            start = self.floor(n) + self.first
            return ops.reciprocal(fold("sum", [self.taps], lambda k: self._filter(n, start + k[0])))

        return ops.segment_set(ops.compute([self.count], norm))

    def sample(self, line: Line, n: Any) -> Any:
        def term(point: Sequence[Any]) -> Any:
            i = self.floor(n) + self.first + point[0]
            return self.share(wide(line(clamped(i, self.size))), n, i)

        return fold("sum", [self.taps], term)

    def share(self, grad: Any, n: Any, i: Any) -> Any:
        weight = self._filter(n, i)
        return only_if([weight != 0], grad * (weight * self._norms[n]))


def _resampler(
    dtype: torch.dtype, size: Any, count: Any, factor: float, *options: Any
) -> _Resampler:
    mode, align_corners, antialias = options
    if mode.startswith("nearest"):
        return _Nearest(size, count, factor, "edge" if mode == "nearest" else "middle")
    origin, dtype = "corner" if align_corners else "middle", torch.promote_types(dtype, torch.float)
    if antialias:
        return _Antialiased(2 if mode == "bicubic" else 1, size, count, factor, origin, dtype)
    return (_Cubic if mode == "bicubic" else _Linear)(size, count, factor, origin, dtype)


def _has_one_meaning(node: Node) -> bool:
    shapes = [[*map(nodes.example, nodes.value(x).shape[2:])] for x in (node.args[0], node)]
    old, new = shapes[::-1] if nodes.op_name(node).endswith("backward") else shapes
    factors: Any = node.args[2]
    return not any(map(interpolation.is_disputed, old, new, factors))


@entry("fuser_dsl.interpolate.default", _has_one_meaning)
def _interpolate(site: Site, x: Any, sizes: Any, factors: Sequence[float], *options: Any) -> Any:
    for axis in reversed(range(2, x.ndim)):
        count, factor = site.shape[axis], factors[axis - 2]
        resampler = _resampler(site.dtype, x.size(axis), count, factor, *options)
        x = x if resampler.is_identity else along(x, axis, count, resampler.sample)
    return x


@entry("fuser_dsl.interpolate_backward.default", _has_one_meaning)
def _gradient(site: Site, grad: Any, sizes: Any, factors: Sequence[float], *options: Any) -> Any:
    for axis in range(2, grad.ndim):
        size, factor = site.shape[axis], factors[axis - 2]
        resampler = _resampler(site.dtype, size, grad.size(axis), factor, *options)
        grad = grad if resampler.is_identity else along(grad, axis, size, resampler.gradient)
    return grad
