"""A part of a graph that is to become one fusion, with what goes in and what comes out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser_dsl.ir.math import Math
from fuser_dsl.pytorch import nodes, sizes
from fuser_dsl.pytorch.nodes import value
from fuser_dsl.pytorch.partition import Group, Partition
from fuser_dsl.pytorch.rewrites import RESHAPES

aten = torch.ops.aten

# Between library calls, PyTorch takes these views of a region's inputs. That costs next to nothing,
# and leaves the scheduler with tensors of one shape.
_TAKEN_OUTSIDE = (*RESHAPES, aten.slice.Tensor, aten.select.int)


@dataclass(frozen=True, eq=False)
class Region:
    nodes: Sequence[Node]  # operands first
    inputs: Sequence[Node]  # tensors and numbers
    outputs: Sequence[Node]

    @property
    def device(self) -> torch.device:
        return nodes.tensors(self.nodes[-1] if self.nodes else self.inputs[0])[0].device

    @property
    def source(self) -> str:
        """The function or the module that most of its ops are in, as Dynamo saw them."""
        found = Counter(filter(None, map(_source, self.nodes)))
        is_backward = any("fwd_nn_module_stack" in node.meta for node in self.nodes)
        return max(found, key=found.__getitem__, default="") + "_backward" * is_backward

    def needs_seed(self, math: Math) -> bool:
        """Math with random ops takes one more input."""
        return len(math.inputs) > len(self.inputs)

    @property
    def outline(self) -> str:
        """Regions with equal outlines have the same math, as those of a model's layers do."""
        places = {x: place for place, x in enumerate((*self.inputs, *self.nodes))}

        def operand(x: Node) -> Any:
            return ("node", places[x]) if x in places else ("size", _described(value(x)))

        given = [(x.op == "placeholder", _described(value(x))) for x in self.inputs]
        made = [
            (x.target, map_arg((x.args, x.kwargs), operand), _described(value(x)))
            for x in self.nodes
        ]
        names = [x.meta.get(nodes.NAMES) for x in places]
        return repr((given, made, names, [places[x] for x in self.outputs]))

    def examples(self, math: Math) -> list[Any]:
        """Arguments for its math like those that were traced, without data."""
        seed = torch.empty((), dtype=torch.int64, device="meta")
        return [*(meta(value(x)) for x in self.inputs), *[seed] * self.needs_seed(math)]

    def script(self) -> str:
        """A program that runs this region alone, for a bug report."""
        lines = [f"def region({', '.join(x.name for x in self.inputs)}):"]

        def shown(x: Node) -> Any:
            return nodes.example(value(x)) if nodes.is_size(x) else x

        for node in self.nodes:
            args, kwargs = map_arg(node.args, shown), map_arg(node.kwargs, shown)
            spelled = [*map(repr, args), *(f"{k}={v!r}" for k, v in kwargs.items())]
            is_op = isinstance(node.target, torch._ops.OpOverload)
            op = f"torch.ops.{node.target}" if is_op else nodes.op_name(node)
            lines.append(f"    {node.name} = {op}({', '.join(spelled)})")
        lines.append(f"    return {list(self.outputs)}\n\ninputs = [")
        for x in self.inputs:
            if isinstance(given := meta(value(x)), torch.Tensor):
                layout = f"{tuple(given.shape)}, {given.stride()}, {given.dtype}"
                given = f"rand_strided({layout}, {value(x).device.type!r})"
            lines.append(f"    {given},")
        return "\n".join([_PREAMBLE, *lines, "]\nfuser_dsl.fuse(region)(*inputs)\n"])


def _source(node: Node) -> str:
    functions = re.findall(r'", line \d+, in (\S+)', node.meta.get("stack_trace") or "")
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if modules and functions[-1:] in ([], ["forward"]):
        _, kind = [*modules.values()][-1]
        return str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    return "".join(functions[-1:])


_PREAMBLE = """from math import inf, nan
from operator import getitem

import torch
from torch import device
from torch._dynamo.testing import rand_strided

import fuser_dsl
"""


def _described(traced: Any) -> Any:
    if isinstance(traced, list | tuple):
        return list(map(_described, traced))
    if isinstance(traced, torch.Tensor):
        return traced.shape, traced.stride(), traced.dtype, traced.device
    return type(traced), traced


def meta(traced: Any) -> Any:
    """A number as it was traced, or a meta tensor that lies in memory as this one does."""
    if not isinstance(traced, torch.Tensor):
        return nodes.example(traced)
    shape, strides = ([*map(nodes.example, x)] for x in (traced.shape, traced.stride()))
    offset = nodes.example(traced.storage_offset())
    span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
    memory = torch.empty(offset + span, dtype=traced.dtype, device="meta")
    return memory.as_strided(shape, strides, offset)


def whole(graph: Graph, passing_inputs: bool = True) -> Region:
    """All of a graph, library calls included. An input that it returns may be left out."""
    given = nodes.placeholders(graph)
    shown = {sizes.expression(size) for x in given for t in nodes.tensors(x) for size in t.shape}
    inputs = [x for x in given if not _is_among(value(x), shown)]
    outputs = [x for x in nodes.results(graph) if nodes.tensors(x)]
    if not passing_inputs:
        outputs = [x for x in outputs if nodes.storage(x) not in inputs]
    inside = [n for n in graph.nodes if n.op not in ("placeholder", "output") and nodes.tensors(n)]
    return Region(inside, inputs, outputs)


def _is_among(number: Any, known: set[sympy.Expr]) -> bool:
    if not isinstance(number, int | torch.SymInt):
        return False
    size = sizes.expression(number)
    return size in known or size.is_Integer


def of_group(
    group: Group,
    partition: Partition,
    symbols: Mapping[sympy.Symbol, Node],
    also: Iterable[Node] = (),
) -> Region:
    """The group with the views that it reads. Its outputs are what others use, and `also`."""
    members = set(group.nodes)
    written = {x for node in group.nodes for x in nodes.written_by(node)}
    inside: dict[Node, None] = {}
    inputs: dict[Node, None] = {}

    def take(x: Node) -> None:
        source = partition.source(x)
        outside = partition.calls_library and source not in members and source not in written
        if x is source or (outside and (group.is_batch or x.target in _TAKEN_OUTSIDE)):
            if x not in members and not sizes.is_index(value(x), symbols.keys()):
                inputs[x] = None
        else:
            take(nodes.operand(x))
            inside[x] = None

    def escapes(x: Node) -> bool:
        return any(
            escapes(user) if nodes.is_view(user) and partition.is_free(user) else True
            for user in x.users
            if user not in members
        )

    for node in group.nodes:
        for x in node.all_input_nodes:
            take(x)
        inside[node] = None
    wanted = set(also)
    outputs = [x for x in group.nodes if (x in wanted or escapes(x)) and not nodes.is_mutation(x)]
    graph = group.nodes[0].graph
    place = {x: n for n, x in enumerate(dict.fromkeys(nodes.results(graph)))}
    outputs.sort(key=lambda x: place.get(x, len(place)))
    ordered = sorted(inputs, key=partition.position.__getitem__)
    unbound = sizes.unbound(inside, ordered)
    return Region(list(inside), [*ordered, *(symbols[s] for s in unbound)], outputs)
