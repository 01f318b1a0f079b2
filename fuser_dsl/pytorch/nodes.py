"""Questions about the nodes of a graph of ATen ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from fuser_dsl.ir.math import closure

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NAMES = "fuser_dsl_names"  # the key in `Node.meta` of what `named` was given
STORED = "fuser_dsl_stored"  # the key that keeps a node out of its readers' regions
REMADE = "fuser_dsl_remade"  # and on one that is made again at each use, whatever that costs


def value(x: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for. Anything else is itself."""
    return x.meta.get("val") if isinstance(x, Node) else x


def tensors(x: Any) -> list[Tensor]:
    """The fake tensors of a node, which may have several results."""
    found = value(x)
    if isinstance(found, Tensor):
        return [found]
    return [leaf for leaf in tree_leaves(found) if isinstance(leaf, Tensor)]


def operand(node: Node, position: int = 0) -> Node:
    found = node.args[position]
    assert isinstance(found, Node), (node, position)
    return found


def placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def results(graph: Graph) -> list[Any]:
    return list(tree_leaves(graph.output_node().args[0]))


def is_view(node: Node) -> bool:
    """Whether the result shares the memory of the first operand."""
    op = node.target
    return isinstance(op, OpOverload) and (op.is_view or op is torch.ops.aten._unsafe_view.default)


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def written_by(node: Node) -> list[Node]:
    """The operands that an op overwrites."""
    if not isinstance(node.target, OpOverload):
        return []
    given = [
        node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name)
        for place, parameter in enumerate(node.target._schema.arguments)
        if parameter.alias_info and parameter.alias_info.is_write
    ]
    return [x for x in tree_leaves(given) if isinstance(x, Node)]


def is_size(node: Node) -> bool:
    """Whether it is a number that follows from the shapes of the graph's inputs."""
    number = value(node)
    return isinstance(number, (*SYMBOLIC, int, float)) and not depends_on_data(node)


def depends_on_data(node: Node) -> bool:
    """Whether the number, or the shape of the tensor, is known only once the graph runs."""
    found = value(node)
    if not isinstance(found, SYMBOLIC):
        found = [x for x in tensors(node) if x._has_symbolic_sizes_strides]
        if not found:
            return False
    return bool(free_unbacked_symbols(found))


def storage(node: Node) -> Node:
    """The node whose memory this one views."""
    while is_view(node) or is_mutation(node):
        if not node.args or not isinstance(node.args[0], Node):
            break
        node = operand(node)
    return node


def example(number: Any) -> Any:
    """The value that a number had when it was traced. Asking does not specialise the trace."""
    if not isinstance(number, SYMBOLIC):
        return number
    return 2 if number.node.hint is None else number.node.hint


def memory_order(tensor: Tensor) -> list[int]:
    """The axes from the slowest-moving to the fastest. Those of extent 1 stay where they are."""
    real = [axis for axis, size in enumerate(tensor.shape) if example(size) != 1]
    ordered = iter(sorted(real, key=lambda axis: -example(tensor.stride(axis))))
    return [next(ordered) if axis in real else axis for axis in range(tensor.ndim)]


def op_name(node: Node) -> str:
    """As users know it: "mm" for an ATen op, and "library.op" for any other."""
    op = node.target
    if isinstance(op, OpOverload):
        return str(op.overloadpacket).removeprefix("aten.")
    return getattr(op, "__name__", str(op))


def recorded(tensor: Tensor) -> Node | None:
    """The node of a tensor in the graph that is being traced, if one is."""
    if (mode := proxy_tensor.get_proxy_mode()) is None:
        return None
    inner = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
    slot = proxy_tensor.get_proxy_slot(inner, mode.tracer, None)
    return None if slot is None else slot.proxy.node


def is_scalar_zero(node: Any) -> bool:
    return node.target is torch.ops.aten.scalar_tensor.default and node.args[0] == 0


def ancestors(ends: Iterable[Node]) -> set[Node]:
    """Those nodes, and all that they need."""
    return closure(ends, lambda node: node.all_input_nodes)


def descendants(starts: Iterable[Node], follows: Callable[[Node, Node], bool]) -> set[Node]:
    """Those nodes, and each user that `follows` one that is found."""
    return closure(starts, lambda node: (x for x in node.users if follows(x, node)))


def views(node: Node) -> set[Node]:
    """It, its views, and theirs in turn."""
    return descendants([node], lambda x, _: is_view(x))


def readers(group: set[Node]) -> set[Node]:
    """The other nodes that use any of those, apart from the ones that only ask for a size."""
    return {x for node in group for x in node.users if not is_size(x)} - group
