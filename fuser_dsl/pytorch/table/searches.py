"""Entries for the ops that find where values belong in a sorted sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuser_dsl.language import ops
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import operand, value
from fuser_dsl.pytorch.table.entries import Site, entry
from fuser_dsl.pytorch.table.windows import clamped


def steps_for(length: Any) -> int:
    """How many halvings the sequence that was traced needs."""
    return int(nodes.example(length)).bit_length()


def _sequence(node: Node) -> torch.Tensor:
    found: torch.Tensor = value(operand(node, nodes.op_name(node) == "bucketize"))
    return found


def _is_plain_search(node: Node) -> bool:
    """PyTorch takes those with a sorter, and raises for sides that contradict each other."""
    side, right = node.kwargs.get("side"), node.kwargs.get("right")
    is_valid = side in (None, "right") or (side == "left" and not right)
    length = (_sequence(node).shape or [0])[-1]
    fits = nodes.example(length) > 0 and statically_known_true(length < 2 ** steps_for(length))
    return is_valid and fits and node.kwargs.get("sorter") is None


@entry("searchsorted.Tensor", _is_plain_search)
def _searchsorted(
    site: Site, sequence: Any, values: Any, right: bool = False, side: Any = None, **options: Any
) -> Any:
    """PyTorch's own bisection, step for step, so NaNs and unsorted sequences give the same."""
    common = torch.result_type(*map(value, site.node.args))
    length, steps = sequence.size(-1), steps_for(_sequence(site.node).size(-1))
    comes_after = ops.gt if right or side == "right" else ops.ge

    def element(*i: Any) -> Any:
        sought, row = ops.cast(values[i], common), i[: sequence.ndim - 1]
        end = ops.cast(length, torch.int64)
        start = end * 0
        for _ in range(steps):
            middle = (start + end) >> 1
            found = ops.cast(sequence[(*row, clamped(middle, length))], common)
            stays = comes_after(found, sought) | (start == end)
            start, end = ops.where(stays, start, middle + 1), ops.where(stays, middle, end)
        return start

    return ops.compute(site.shape, element)


@entry("bucketize.Tensor", _is_plain_search)
def _bucketize(site: Site, values: Any, boundaries: Any, **options: Any) -> Any:
    return _searchsorted(site, boundaries, values, **options)
