"""Entries for depthwise convolutions with small windows, which are bound by memory.

PyTorch's libraries are faster at the rest, and where the channels are innermost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import value
from fuser_dsl.pytorch.table.entries import Site, entry, has_fixed_options
from fuser_dsl.pytorch.table.windows import Sliding, each_axis, fold, points, tapped, wide

MOST_TAPS = 9
MOST_CPU_AXES = 1  # of a window: oneDNN is faster on images


def is_depthwise(x: Any, weight: Any, transposed: bool, groups: Any) -> bool:
    """Whether a convolution of these traced tensors is one of ours."""
    filters, depth, *window = weight.shape
    return (
        not transposed
        and x.is_floating_point()
        and x.ndim == weight.ndim
        and nodes.example(depth) == 1
        and nodes.example(filters) == nodes.example(groups) > 1
        and prod(map(nodes.example, window)) <= MOST_TAPS
        and (x.is_cuda or len(window) <= MOST_CPU_AXES)
        and nodes.memory_order(x)[-1] != 1
    )


def _applies(node: Node) -> bool:
    given = node.args if nodes.op_name(node) == "convolution" else node.args[1:-1]
    x, weight, _, *geometry, transposed, _, groups = map(value, given)
    is_fixed = has_fixed_options(*geometry) and not free_symbols(weight.shape[2:])
    return is_fixed and is_depthwise(x, weight, transposed, groups)


def _sliding(x: Any, counts: Sequence[Any], weight: Any, *geometry: Any) -> list[Sliding]:
    options = (each_axis(option, x.ndim - 2) for option in geometry)
    return list(map(Sliding, x.shape()[2:], counts[2:], map(int, weight.shape()[2:]), *options))


@entry("convolution.default", _applies)
def _convolution(site: Site, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    axes = _sliding(x, site.shape, weight, *options[:3])

    def element(sample: Any, channel: Any, *at: Any) -> Any:
        def term(point: Sequence[Any]) -> Any:
            taps = map(Sliding.element, axes, at, point)
            return tapped(x, (sample, channel), taps) * wide(weight[(channel, 0, *point)])

        total = fold("sum", [axis.length for axis in axes], term)
        return total if bias is None else total + wide(bias[channel])

    return ops.compute(site.shape, element)


@entry("convolution_backward.default", _applies)
def _gradients(site: Site, grad: Any, x: Any, weight: Any, bias_shape: Any, *options: Any) -> Any:
    axes = _sliding(x, grad.shape(), weight, *options[:3])
    makers: Sequence[Callable[[], Any]] = (
        lambda: _input_gradient(grad, x, weight, axes),
        lambda: _weight_gradient(grad, x, weight, axes),
        lambda: ops.sum(grad, [0, *range(2, grad.ndim)]),
    )
    return [make() if wanted else None for make, wanted in zip(makers, options[-1], strict=True)]


def _input_gradient(grad: Any, x: Any, weight: Any, axes: Sequence[Sliding]) -> Any:
    def element(sample: Any, channel: Any, *at: Any) -> Any:
        def term(point: Sequence[Any]) -> Any:
            places, windows = (map(f, axes, at, point) for f in (Sliding.place, Sliding.covering))
            factor = wide(ops.repeat_edge(weight)[(channel, 0, *places)])
            return tapped(grad, (sample, channel), windows) * factor

        return fold("sum", [axis.overlap for axis in axes], term)

    return ops.compute(x.shape(), element)


def _weight_gradient(grad: Any, x: Any, weight: Any, axes: Sequence[Sliding]) -> Any:
    """A sum for each point of the window, so that one pass over both tensors makes them all."""

    def total(point: Sequence[int]) -> Any:
        def term(sample: Any, channel: Any, *at: Any) -> Any:
            taps = map(Sliding.element, axes, at, point)
            return wide(grad[(sample, channel, *at)]) * tapped(x, (sample, channel), taps)

        return ops.unsqueeze(ops.sum(ops.compute(grad.shape(), term), [0, *range(2, x.ndim)]), 1)

    totals = map(total, points([axis.length for axis in axes]) or ())
    return ops.reshape(ops.cat(list(totals), 1), weight.shape())
