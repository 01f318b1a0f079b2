"""A traced program as a graph to draw: its fusions, joined by the ops left to PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from operator import getitem

from torch import fx

from fuser_dsl.display import graph
from fuser_dsl.display.drawing import MOST_NODES
from fuser_dsl.display.markup import NEUTRAL
from fuser_dsl.planning.host import HostProgram
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.program import Program


def graph_of(program: Program, plans: Sequence[HostProgram]) -> graph.Graph:
    """`plans` has one for each of the program's fusions. Views between them are left out."""
    drawn, regions = graph.Graph(), [region for region, _ in program.fusions]
    makers = {x: number for number, region in enumerate(regions) for x in region.outputs}
    inside = {x for region in regions for x in region.nodes}

    @cache
    def results_of(number: int) -> list[graph.Node]:
        results = graph.add_program(drawn, plans[number], [*map(node_of, regions[number].inputs)])
        for result in results:
            result.is_output = False
        return results

    @cache
    def node_of(x: fx.Node) -> graph.Node | None:
        if not (tensors := nodes.tensors(x)):
            return None
        if x in makers:
            return results_of(makers[x])[regions[makers[x]].outputs.index(x)]
        if x.target is getitem or nodes.is_view(x) or x in inside:
            return next(map(node_of, x.all_input_nodes), None)
        shape, name = [*map(nodes.example, tensors[0].shape)], x.meta.get(nodes.NAMES, [x.name])[0]
        if x.op != "call_function":
            return drawn.add(name, f"input {shape}", graph.OUTSIDE)
        operands = [*filter(None, map(node_of, x.all_input_nodes))]
        return drawn.add(name, f"{nodes.op_name(x)} {shape}", NEUTRAL, operands)

    for x in program.graph.nodes:  # in order, so that the recursion stays shallow
        if x in makers or x not in inside:
            node_of(x)
        if len(drawn.nodes) > MOST_NODES:
            return drawn
    for number in range(len(regions)):  # one that only updates its inputs
        results_of(number)
    for result in filter(None, map(node_of, nodes.results(program.graph))):
        result.is_output = True
    return graph.with_legend(drawn)
