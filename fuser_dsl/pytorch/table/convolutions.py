"""Entries for depthwise convolutions with small windows, which are bound by memory.

PyTorch's libraries are faster at the rest, and where the channels are innermost.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from torch.fx import Node

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import value
from fuser_dsl.pytorch.table.entries import Site, entry
from fuser_dsl.pytorch.table.windows import Sliding, each_axis, fold, tapped, wide

MOST_TAPS = 9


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
        and nodes.memory_order(x)[-1] != 1
    )


def _applies(node: Node) -> bool:
    x, weight, _, *geometry, transposed, _, groups = map(value, node.args)
    is_fixed = all(isinstance(number, int) for option in geometry for number in option)
    return is_fixed and is_depthwise(x, weight, transposed, groups)


def _sliding(x: Any, counts: Sequence[Any], weight: Any, *geometry: Any) -> list[Sliding]:
    options = (each_axis(option, x.ndim - 2) for option in geometry)
    return list(map(Sliding, x.shape()[2:], counts[2:], weight.shape()[2:], *options))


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
