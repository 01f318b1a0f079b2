"""Finds small regions that can share a launch, such as the casts of weights under autocast.

A chore is a region of elementwise ops and sums that waits for nothing, or that nothing waits for.
So it can run with others at any time. On a GPU, most take less time than their launch does.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING

from torch import Tensor
from torch.fx import Graph, Node

from fuser_dsl.pytorch import nodes, rewrites

if TYPE_CHECKING:
    from fuser_dsl.pytorch.partition import Group

_FEWEST, _MOST = 3, 64  # chores in a batch
# What a batch may keep alive for longer: these, or this share of the bytes of the graph's inputs.
_HELD_BYTES, _HELD_SHARE = 2**20, 0.02


def batches(graph: Graph, groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Runs of chores of one kind. A fusion of such independent parts is one kernel."""
    kinds: dict[Hashable, list[Group]] = {}
    for group in groups:
        is_loose = not (group.ancestors and group.dependants)
        if group.ours and is_loose and all(map(_is_light, group.nodes)):
            kinds.setdefault((not group.ancestors, *map(_kind, group.nodes)), []).append(group)
    budget = max(_HELD_BYTES, _HELD_SHARE * sum(map(_bytes, nodes.placeholders(graph))))
    for alike in kinds.values():
        yield from (run for run in _runs(alike, budget) if len(run) >= _FEWEST)


def is_counter(group: Group) -> bool:
    """Whether all it does is to step one number, which beside its readers would take a copy."""
    return any(map(nodes.is_mutation, group.nodes)) and all(
        _is_light(node) and nodes.example(nodes.value(node).numel()) == 1 for node in group.nodes
    )


def _runs(alike: Sequence[Group], budget: float) -> Iterator[list[Group]]:
    run: list[Group] = []
    total = 0
    for group in alike:
        if (held := sum(map(_bytes, _held(group)))) > budget:
            continue
        if total + held > budget or len(run) == _MOST:
            yield run
            run, total = [], 0
        run.append(group)
        total += held
    yield run


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _is_light(node: Node) -> bool:
    is_simple = rewrites.is_elementwise(node) or nodes.op_name(node) in ("copy_", "sum")
    return is_simple and _is_on_gpu(nodes.value(node))


def _kind(node: Node) -> Hashable:
    """Shapes matter only if elements change places."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in nodes.tensors(each)]
    layouts = [f"{x.shape} {x.stride()}" for x in tensors]
    is_flat = len({(str(x.shape), *nodes.memory_order(x)) for x in tensors}) == 1
    return node.target, *((x.dtype, x.device) for x in tensors), *([] if is_flat else layouts)


def _held(group: Group) -> Iterator[Node]:
    """What it reads and writes, but for the graph's inputs and results, which live in any case."""
    inside = set(group.nodes)
    reads = {x for node in inside for x in node.all_input_nodes} - inside
    for x in reads | {x for x in inside if x.users.keys() - inside}:
        if nodes.storage(x).op == "call_function" and not rewrites.is_returned(x):
            yield x


def _bytes(node: Node) -> int:
    return sum(prod(map(nodes.example, x.shape)) * x.element_size() for x in nodes.tensors(node))
