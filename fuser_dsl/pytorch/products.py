"""Which of a graph's matrix products join a region. Its planner has the last word on each.

A product that cannot win stays a plain call, which costs the host least and keeps regions small.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser_dsl import settings
from fuser_dsl.language import ops
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.nodes import example, operand, value
from fuser_dsl.pytorch.rewrites import RESHAPES, call, replace
from fuser_dsl.pytorch.table.entries import has_plain_operands
from fuser_dsl.pytorch.targets import target_of

aten = torch.ops.aten

# Whether the graph is to become a definition, which must have the products that the user wrote.
as_written: ContextVar[bool] = ContextVar("as_written", default=False)

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_HALVES = (torch.bfloat16, torch.float16)
_LEAST_WORK = 2**33  # multiply-adds: some 20 microseconds, which hide the host's work
_MOST_DEPTH = 4096  # beside a longer sum, a pass over the result costs next to nothing
_LEAST_WEIGHTS = 2**22
_MOST_FEATURES, _LEAST_KEYS, _FEW_ROWS = 256, 64, 8
_LEAST_SCORES = 2**19  # on the CPU: fewer stay in its caches
_LONG_ROW = 512  # keys: from there on, our CPU kernel is level with the library's
_MOST_STORED = {"cpu": 2**26, "cuda": 2**29}  # scores


def is_product(node: Node) -> bool:
    """Whether it is one of the language's: of floats, with at most a bias for each column."""
    if node.target not in _PRODUCTS or node.kwargs or not has_plain_operands(node):
        return False
    *bias, _, _ = map(value, node.args)
    is_full = all(x.ndim == 1 and example(x.shape[0]) == _sizes(node)[-2] for x in bias)
    return is_full and value(node).dtype.is_floating_point and 0 not in _sizes(node)


def translate(*operands: Any) -> TensorView:
    *bias, left, right = operands
    return ops.linear(left, ops.permute(right, [1, 0]), *bias) if bias else ops.matmul(left, right)


def share_factors(graph: Graph) -> None:
    """Layers that read one tensor each flatten it for themselves. One view will do for all."""
    first: dict[tuple[Node, str], Node] = {}
    for product in list(filter(is_product, graph.nodes)):
        if (rows := operand(product, -2)).target in RESHAPES:
            product.replace_input_with(
                rows, first.setdefault((operand(rows), str(value(rows).shape)), rows)
            )
    graph.eliminate_dead_code()


def expose_scores(graph: Graph) -> None:
    """baddbmm(x, a, b) = x + bmm(a, b), for the scores of attention, to which `x` is a bias.

    Not in float16, where the product may overflow unless `alpha` has scaled it.
    """
    for node in graph.find_nodes(op="call_function", target=aten.baddbmm.default):
        if value(node).dtype not in (torch.float32, torch.bfloat16):
            continue
        if not (has_plain_operands(node) and joins_chain(node)):
            continue
        add, factors = partial(call, graph), {"alpha": 1, "beta": 1, **node.kwargs}
        with graph.inserting_before(node):
            product = add(aten.bmm.default, *node.args[1:])
            wide = add(aten._to_copy.default, product, dtype=torch.float32)
            total = add(aten.mul.Tensor, wide, factors["alpha"])
            if factors["beta"] != 0:  # or else even NaNs are ignored
                total = add(aten.add.Tensor, total, node.args[0], alpha=factors["beta"])
            replace(node, add(aten._to_copy.default, total, dtype=value(node).dtype))


def why_left(node: Node, after: Sequence[Node], before: Sequence[Node]) -> str | None:
    """Why it joins neither the region that reads it, nor the one that makes its rows."""
    if (setting := settings.matmul()) != "auto":
        return "FUSER_DSL_MATMUL is library" if setting == "library" else None
    result, (*_, columns, depth) = value(node), _sizes(node)
    if not target_of(result.device).is_cuda:
        return "on the CPU, ours are used only when asked for"
    if has_one_row(node):
        is_worth = any(map(_reduces, before)) and columns * depth >= _LEAST_WEIGHTS
        return (
            None if is_worth else "with one row, only a norm before large weights is worth fusing"
        )
    if reason := _why_no_instruction(result):
        return reason
    if not after:
        return "nothing is fused with it"
    if prod(_sizes(node)) < _LEAST_WORK or depth > _MOST_DEPTH:
        return "it is too small, or its sum too long, for fusing to pay"
    leaving = (x for x in after if not set(x.users) <= set(after))
    if any(map(_reduces, after)) and any(elements(x) >= elements(node) for x in leaving):
        return "what comes after it needs whole rows before it can begin"
    return None


def joins_chain(node: Node) -> bool:
    """Whether it is worth a region's while that its result, as scores, need never be stored."""
    if (setting := settings.matmul()) != "auto":
        return setting == "ours"
    result, (*_, rows, columns, depth) = value(node), _sizes(node)
    fits = depth <= _MOST_FEATURES and depth % 8 == 0 and max(rows, columns) >= _LEAST_KEYS
    if not target_of(result.device).is_cuda:
        return fits and result.dtype is torch.float32 and elements(node) >= _LEAST_SCORES
    return fits and (rows <= _FEW_ROWS or _why_no_instruction(result) is None)


def suits_library(node: Node, has_backward: bool) -> bool:
    """Whether standard attention with these scores is faster in PyTorch's own kernel."""
    result, (*_, rows, keys, depth) = value(node), _sizes(node)
    fits = depth <= _MOST_FEATURES and rows > _FEW_ROWS and keys >= _LEAST_KEYS
    if not fits or settings.matmul() != "auto" or as_written.get():
        return False
    if target_of(result.device).is_cuda:
        return result.dtype in _HALVES
    is_level = result.dtype is torch.float32 and keys >= _LONG_ROW and not has_backward
    return elements(node) >= _LEAST_SCORES and not is_level


def is_recomputed(node: Node) -> bool:
    """Whether backward is to make these scores again.

    On the CPU that saves memory, but no time. Nor does it on a GPU with heads so wide that each
    gradient needs a kernel of its own.
    """
    if settings.matmul() == "ours":
        return True
    if not target_of(value(node).device).is_cuda:
        return elements(node) >= _MOST_STORED["cpu"]
    return _sizes(node)[-1] <= _MOST_FEATURES // 2 or elements(node) >= _MOST_STORED["cuda"]


def _why_no_instruction(result: torch.Tensor) -> str | None:
    if not (target := target_of(result.device)).has_tensor_cores:
        return f"we have no matrix instruction for {target.name}"
    if result.dtype not in _HALVES:
        return f"our matrix instruction takes bfloat16 and float16, not {result.dtype}"
    return None


def has_one_row(node: Node) -> bool:
    return prod(_sizes(node)[:-2]) == 1


def _sizes(node: Node) -> list[int]:
    """Those of the result, and then the length of the sum."""
    return [*map(example, value(node).shape), example(value(node.args[-1]).shape[-2])]


def elements(node: Node) -> int:
    return max((prod(map(example, x.shape)) for x in nodes.tensors(node)), default=0)


def _reduces(node: Node) -> bool:
    return any(elements(x) > elements(node) for x in node.all_input_nodes)
