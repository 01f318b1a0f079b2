"""Windows along one axis, and folds over them: what pooling, convolution and resampling share.

A gradient is a gather too. Each element asks which windows cover it, so nothing is scattered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple, Protocol

import torch

from fuser_dsl.language import ops
from fuser_dsl.language.scalars import Scalar

MOST_UNROLLED = 32  # points of a window. A larger one is a reduction.

Line = Callable[[Any], Any]  # the element at each position along one axis

_COMBINERS = {"sum": ops.add, "max": ops.maximum, "min": ops.minimum}


class Tap(NamedTuple):
    """A position along an axis. It counts only if it lies in the axis, and `holds`."""

    position: Any
    holds: Any = True


class Windows(Protocol):
    """`count` windows along an axis of `size` elements."""

    @property
    def size(self) -> Any: ...

    @property
    def count(self) -> Any: ...

    @property
    def length(self) -> Any:
        """The most elements in a window."""

    @property
    def overlap(self) -> Any:
        """The most windows that cover an element."""

    def element(self, window: Any, k: Any) -> Tap:
        """The window's `k`th element, for `k` below `length`."""

    def nearest(self, window: Any, k: Any) -> Tap:
        """As `element`, but what does not count repeats a neighbour that does, if there is one."""

    def covering(self, element: Any, k: Any) -> Tap:
        """The `k`th window that covers the element, for `k` below `overlap`."""

    def extent(self, window: Any, padded: bool) -> Any:
        """How many elements the window has, with or without those of the padding."""


@dataclass(frozen=True)
class Sliding:
    size: Any
    count: Any
    length: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def overlap(self) -> int:
        return self.length if self.stride == 1 else self._reach // self.stride + 1

    @property
    def _reach(self) -> int:
        return (self.length - 1) * self.dilation

    def element(self, window: Any, k: Any) -> Tap:
        return Tap(window * self.stride - self.padding + k * self.dilation)

    def nearest(self, window: Any, k: Any) -> Tap:
        if self.dilation == 1:
            return Tap(clamped(self.element(window, k).position, self.size))
        start, step = self.element(window, 0).position, self.dilation
        first, last = -(start // step), (self.size - 1 - start) // step
        position = start + ops.clamp(k, first, last) * step
        return Tap(clamped(position, self.size), (position >= start) & (position >= 0))

    def covering(self, element: Any, k: Any) -> Tap:
        offset = self._offset(element, k)
        holds = (offset <= self._reach) & (offset % self.dilation < 1)
        return Tap((element + self.padding - offset) // self.stride, holds)

    def place(self, element: Any, k: Any) -> Any:
        """Where the element lies in the `k`th window that covers it."""
        return self._offset(element, k) // self.dilation

    def _offset(self, element: Any, k: Any) -> Any:
        if self.stride == 1:
            return k * self.dilation
        return (element + self.padding) % self.stride + k * self.stride

    def extent(self, window: Any, padded: bool) -> Any:
        start, margin = self.element(window, 0).position, self.padding * padded
        return ops.minimum(start + self.length, self.size + margin) - ops.maximum(start, -margin)


@dataclass(frozen=True)
class Adaptive:
    """Window w runs from floor(w * size / count) to ceil((w + 1) * size / count)."""

    size: Any
    count: Any

    @property
    def length(self) -> Any:
        size, count = known(self.size), known(self.count)
        if size is None or count is None:
            return self.size // self.count + ops.minimum(self.size % self.count, 2)
        return ceildiv(size + count - gcd(size, count), count)

    @property
    def overlap(self) -> Any:
        return self._transposed.length

    @property
    def _transposed(self) -> Adaptive:
        return Adaptive(self.count, self.size)

    def element(self, window: Any, k: Any) -> Tap:
        return Tap(self._start(window) + k, k < self.extent(window))

    def nearest(self, window: Any, k: Any) -> Tap:
        return Tap(
            clamped(self._start(window) + ops.minimum(k, self.extent(window) - 1), self.size)
        )

    def covering(self, element: Any, k: Any) -> Tap:
        return self._transposed.element(element, k)

    def extent(self, window: Any, padded: bool = False) -> Any:
        return ceildiv((window + 1) * self.size, self.count) - self._start(window)

    def _start(self, window: Any) -> Any:
        return window * self.size // self.count


def known(size: Any) -> int | None:
    """A size as a Python number, if it is the same in every call."""
    return size._constant if isinstance(size, Scalar) else size  # type: ignore[no-any-return]


def ceildiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def clamped(position: Any, size: Any) -> Any:
    return ops.clamp(position, 0, size - 1)


def each_axis(option: int | Sequence[int], rank: int) -> list[int]:
    """PyTorch lets one number stand for all axes."""
    given = [option] if isinstance(option, int) else list(option)
    return given * rank if len(given) == 1 else given


def wide(x: Any) -> Any:
    """In the type that arithmetic on it is done in."""
    return ops.cast(x, torch.float32) if x.dtype().is_half else x


def tapped(x: Any, leading: Iterable[Any], taps: Iterable[Tap]) -> Any:
    """An element of `x`, or zero if one of the taps along its last axes does not count."""
    positions, conditions = zip(*taps, strict=True)
    return only_if(conditions, wide(ops.constant_edge(x)[(*leading, *positions)]))


def only_if(conditions: Iterable[Any], value: Any, otherwise: Any = 0) -> Any:
    open_questions = [holds for holds in conditions if holds is not True]
    if not open_questions:
        return value
    return ops.where(reduce(ops.logical_and, open_questions), value, otherwise)


def points(lengths: Sequence[Any]) -> Iterator[tuple[int, ...]] | None:
    """Each point of a window that is small enough to unroll."""
    counts = [known(length) or MOST_UNROLLED + 1 for length in lengths]
    return product(*map(range, counts)) if prod(counts) <= MOST_UNROLLED else None


def fold(reducer: str, lengths: Sequence[Any], term: Callable[[Sequence[Any]], Any]) -> Any:
    """The "sum", "max" or "min" of `term(point)` over a window.

    A small window is one elementwise expression, which vectorises along any axis of the result.
    """
    if unrolled := points(lengths):
        return reduce(_COMBINERS[reducer], map(term, unrolled))
    point = [ops.reduce_axis(length) for length in lengths]
    return getattr(ops, reducer)(term(point), point)


def along(
    x: Any,
    dim: int,
    size: Any,
    element: Callable[[Line, Any], Any],
    edge: Callable[[Any], Any] = lambda x: x,
) -> Any:
    """Makes each line of `x` along `dim` into one of that `size`. `edge` extends what is read."""
    axis, source = dim % x.ndim, edge(x)

    def at(*i: Any) -> Any:
        return element(lambda position: source[(*i[:axis], position, *i[axis + 1 :])], i[axis])

    return ops.compute([*x.shape()[:axis], size, *x.shape()[axis + 1 :]], at)
