"""Asks the planner about each region with products, and gives those that it leaves back to PyTorch.

Inside a fusion they would run all the same, but as plain calls they cost the host less.
"""

from __future__ import annotations

from collections.abc import Mapping

import sympy
from torch.fx import Graph, Node

from fuser_dsl import settings
from fuser_dsl.errors import FuserError
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.segmenter import Segmenter
from fuser_dsl.pytorch import products, regions
from fuser_dsl.pytorch.partition import Partition
from fuser_dsl.pytorch.regions import Region
from fuser_dsl.pytorch.targets import target_of
from fuser_dsl.pytorch.translate import translate


def partitioned(graph: Graph, symbols: Mapping[sympy.Symbol, Node]) -> Partition:
    partition, left, reasons = Partition(graph), dict[Node, str](), dict[str, str]()
    for group in partition.with_products if settings.matmul() == "auto" else ():
        region = regions.of_group(group, partition, symbols)
        if (outline := region.outline) not in reasons:
            reasons[outline] = _why_left(region)
        if reasons[outline]:
            left |= dict.fromkeys(filter(products.is_product, group.nodes), reasons[outline])
    return Partition(graph, left) if left else partition


def _why_left(region: Region) -> str:
    """For the sizes that were traced; nothing, if any of its products is taken."""
    try:
        math = translate(region)._builder.math()
        target = target_of(region.device)
        parts = Segmenter(problem_for(math, region.examples(math), target)).parts()
    except FuserError as error:  # a number that depends on data has no good example
        return str(error)
    reasons = [part.reason for part in parts if part.reason]
    return reasons[0] if len(reasons) == sum(map(products.is_product, region.nodes)) else ""
