"""What an entry of the table is, and which nodes the entries cover."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuser_dsl.ir.dtypes import FLOATS
from fuser_dsl.language import ops
from fuser_dsl.language.builder import MAX_RANK
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.pytorch import nodes, sizes
from fuser_dsl.pytorch.nodes import operand, value

_LIBRARIES = ("prims", "fuser_dsl")  # whose ops are named with a prefix
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_TYPES = (torch.bool, *_INTEGERS, *(dtype.torch_dtype for dtype in FLOATS))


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
    return bool(entry and has_plain_operands(node, entry.takes_data) and entry.applies(node))


def has_plain_operands(node: Node, takes_data: bool = False) -> bool:
    """Whether its tensors and numbers are ones that a fusion can have."""
    if not (results := nodes.tensors(node)):
        return False
    device = results[0].device
    for x in (node, *node.all_input_nodes):
        if not (tensors := nodes.tensors(x)):
            if not (takes_data or (nodes.is_size(x) and sizes.is_index(value(x)))):
                return False
        elif nodes.depends_on_data(x) or not all(_is_plain(t, device) for t in tensors):
            return False
    return device.type in ("cpu", "cuda")


def _is_plain(x: torch.Tensor, device: torch.device) -> bool:
    return (
        x.layout is torch.strided
        and x.dtype in _TYPES
        and (x.device == device or (x.ndim == 0 and x.device.type == "cpu"))
        and x.ndim <= MAX_RANK
        and all(map(sizes.is_index, x.shape))
    )


def has_fixed_options(*options: Any) -> bool:
    """Whether these lists of numbers are the same in every call."""
    return all(isinstance(number, int) for option in options for number in option)


def is_dense(node: Node) -> bool:
    """Whether the elements fill their memory, in some order of the axes."""
    x, step = value(node), 1
    for axis in reversed(nodes.memory_order(x)):
        if nodes.example(x.shape[axis]) != 1 and not statically_known_true(x.stride(axis) == step):
            return False
        step *= x.shape[axis]
    return True


def entry(
    names: str, applies: Callable[[Node], bool] = lambda _: True, takes_data: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Each of `names` is an overload, or stands for all overloads that return a new tensor."""

    def register(translate: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            library = next((x for x in _LIBRARIES if name.startswith(f"{x}.")), "aten")
            packet, _, overload = name.removeprefix(f"{library}.").partition(".")
            op = getattr(getattr(torch.ops, library), packet)
            for found in (getattr(op, x) for x in ([overload] if overload else op.overloads())):
                if overload or not found._schema.is_mutable:
                    TABLE[found] = Entry(translate, applies, takes_data)
        return translate

    return register
