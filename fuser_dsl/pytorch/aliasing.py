"""Keeps the memory of a forward pass as eager has it, once the partitioner has had its way."""

from __future__ import annotations

from collections.abc import Sequence, Set
from operator import getitem
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from fuser_dsl.pytorch import nodes, rewrites

aten = torch.ops.aten

UNSAVED = "fuser_dsl_unsaved"  # in `Node.meta`: backward reads it, though eager's would not


def draw_once(joint: Graph) -> None:
    """A checkpoint would draw its random numbers again. What they come to is saved instead.

    That is a mask, or each result of an op that has several, as the library's attention has.
    """
    for node in joint.nodes:
        if nodes.is_random(node) and "recompute" in node.meta:
            is_passed_on = all(x.target in (aten.ge.Scalar, getitem) for x in node.users)
            del node.meta["recompute"]
            for saved in node.users if is_passed_on else [node]:
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def updated_afterwards(graph: Graph) -> dict[Node, Node]:
    """The inputs that AOTAutograd overwrites once the graph has run, by their new values."""
    inputs = {x.meta.get("desc"): x for x in nodes.placeholders(graph)}
    roles = graph.output_node().meta.get("desc", ())
    return {
        new: inputs[role.mutated_input]
        for new, role in zip(nodes.results(graph), roles, strict=False)
        if isinstance(role, InputMutationAOTOutput)
    }


def view_updated_inputs(graph: Graph, is_joint: bool) -> None:
    """Makes each returned view of an input's new value a view of that input.

    AOTAutograd gives the caller what lies at the same offset and strides in the input's storage.
    The partitioner expects no reader of a write.
    """
    homes = updated_afterwards(graph)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        homes[nodes.operand(write, 1)] = nodes.operand(write) if is_joint else write

    def moved(x: Node) -> Node | None:
        source = nodes.operand(x) if nodes.is_view(x) or x.target is getitem else None
        if source is None or (home := homes.get(source) or moved(source)) is None:
            return None
        with graph.inserting_before(graph.output_node()):
            return graph.node_copy(x, lambda y: home if y is source else y)

    if homes:
        output = graph.output_node()
        output.args = map_arg(output.args, lambda x: x if x in homes else moved(x) or x)


def owners(graph: Graph, count: int) -> list[Node | None]:
    """Whose memory each of the first `count` results is."""
    return [_owner(x) for x in nodes.results(graph)[:count]]


def restore(forward: Graph, before: Sequence[Node | None], updated: Set[str]) -> None:
    """Copies results that were apart `before`, and saved values that may be overwritten unseen.

    The partitioner merges equal computations, and takes an input to last until the backward pass.
    `updated` names the inputs that are overwritten after the graph has run.
    """
    picked: dict[object, Node] = {}  # several nodes may pick one result of an op
    for node in forward.nodes:
        is_pick = node.target is getitem and nodes.tensors(node)
        if is_pick and picked.setdefault(node.args, node) is not node:
            node.replace_all_uses_with(picked[node.args])
    results = nodes.results(forward)
    writes = [node for node in forward.nodes if nodes.is_mutation(node)]
    written = {nodes.storage(x) for write in writes for x in nodes.written_by(write)}
    written |= {x for x in nodes.placeholders(forward) if x.name in updated}
    keepers: dict[Node | None, Node | None] = {}
    copies: dict[tuple[Node, Node | None], Node] = {}
    for position, x in enumerate(results):
        if (owner := _owner(x)) is None:
            continue
        if position >= len(before):
            is_shown = owner in map(_owner, results[: len(before)])
            if owner in written or (is_shown and UNSAVED in owner.meta):
                results[position] = _copied(x, None, copies)
        elif keepers.setdefault(owner, before[position]) is not before[position]:
            results[position] = _copied(x, before[position], copies)
    forward.output_node().args = (tuple(results),)


def watch(forward: Graph, backward: Graph, count: int) -> None:
    """Also saves each of the first `count` results that holds a saved value under another name.

    Autograd then refuses the backward pass if the caller has overwritten that result. Another view
    of the same memory would not do, since each view of a repeated call counts its own writes.
    """
    results = nodes.results(forward)
    shown, saved = results[:count], results[count:]
    kept = {owner for owner in map(_owner, saved) if owner and owner.op != "placeholder"}
    for x in dict.fromkeys(y for y in shown if _owner(y) in kept and y not in saved):
        with backward.inserting_before(next(filter(nodes.tensors, nodes.placeholders(backward)))):
            backward.placeholder(f"watched_{x.name}").meta["val"] = nodes.value(x)
        saved.insert(0, x)
    forward.output_node().args = ((*shown, *saved),)


def _owner(x: Any) -> Node | None:
    is_tensor = isinstance(x, Node) and isinstance(nodes.value(x), torch.Tensor)
    return nodes.storage(x) if is_tensor else None


def _copied(x: Node, purpose: Node | None, made: dict[Any, Node]) -> Node:
    """The same view, of the copy of its owner that is made for this purpose."""
    graph = x.graph
    if (x, purpose) not in made:
        if x is nodes.storage(x):
            earliest = nodes.placeholders(graph)[-1] if x.op == "placeholder" else x
            with graph.inserting_after(earliest):
                made[x, purpose] = rewrites.call(graph, aten.clone.default, x)
        else:
            source = _copied(nodes.operand(x), purpose, made)
            with graph.inserting_before(graph.output_node()):
                made[x, purpose] = graph.node_copy(x, lambda y: source if y is x.args[0] else y)
    return made[x, purpose]
