"""Rewrites that let attention, however it is written, run without storing its scores."""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule, Node

from fuser_dsl.pytorch import rewrites
from fuser_dsl.pytorch.attention import gradients, layouts, maxima, scores, sinks, standard


def prepare(module: GraphModule) -> None:
    """For a graph that is about to be cut into regions."""
    graph = module.graph
    if standard.hand_to_library(graph) | scores.rewrite_each(graph, sinks.split, maxima.share):
        rewrites.prepare(module)
    scores.rewrite_each(graph, scores.own_masks, scores.store_shared_masks)


def prepare_joint(joint: GraphModule, outputs: int) -> None:
    """For a graph that is about to be parted. The first of its `outputs` are forward's."""
    graph = joint.graph
    is_handed = standard.hand_to_library(graph, gradients.Backward(graph, outputs))
    backward = gradients.Backward(graph, outputs)
    steps = scores.draw_apart, backward.drop_cancelled, sinks.split
    if scores.rewrite_each(graph, *steps, only=backward.remakes) or is_handed:
        rewrites.share_sizes(graph)
        rewrites.simplify(joint)
    backward = gradients.Backward(graph, outputs)
    scores.rewrite_each(graph, backward.recompute, only=backward.remakes)
    for product in graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
        if product in backward:
            layouts.turn_back(product)
    graph.eliminate_dead_code()


def left_to_library(graph: Graph) -> dict[Node, str]:
    """The results of attention that was handed over, each with the reason."""
    return {x: x.meta[standard.REASON] for x in graph.nodes if standard.REASON in x.meta}
