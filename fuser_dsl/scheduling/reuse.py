"""Which stages are read at several places, so that storing them may save work."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from fuser_dsl.analysis import inlining
from fuser_dsl.analysis.places import are_neighbours
from fuser_dsl.ir import scalar
from fuser_dsl.ir.expr import find, postorder
from fuser_dsl.ir.math import Math
from fuser_dsl.scheduling.structure import is_costly


@dataclass(frozen=True)
class Reused:
    stage: int
    places: int  # at how many indices it is read for one element of its consumers
    work: int  # its ops and reads, with what only it uses inlined
    has_window: bool  # whether a tile of its consumers reads only a window of it
    is_deep: bool = False  # it is costly, and its window spans planes, so tiles would repeat it


@lru_cache(maxsize=64)
def reused_stages(math: Math) -> list[Reused]:
    """Those that compute something and are read at several indices, producers first."""
    work = dict.fromkeys(math.stages, 0)
    computes: dict[int, bool] = {}
    for number, stage in math.stages.items():
        own = any(node.op in scalar.ELEMENTWISE for node in postorder(stage.values))
        computes[number] = own or (
            stage.op == "cast" and any(map(computes.__getitem__, stage.producers))
        )
    found, spanning, costly = {}, set(), set()

    def is_stored(number: int, sites: set[inlining.Site]) -> bool:
        places = {indices for _, indices in sites}
        if computes[number] and len(places) > 1 and len(math.stages[number].axes) >= 2:
            found[number] = len(places), are_neighbours(places)
            if len({x[:-2] for x in places if find("root", *x[:-2])}) > 1:
                spanning.add(number)
        return number in found or number in math.output_stages

    for number, sites in inlining.sites(math, is_stored).items():
        stage = math.stages[number]
        own_work = sum(node.op in scalar.ELEMENTWISE for node in postorder(stage.values))
        stored = number in found or number in math.output_stages
        hosts = [number] if stored else [host for host, _ in sites]
        for host in hosts:
            work[host] += own_work + stage.is_input
        if is_costly(stage.values):
            costly.update(hosts)
    return [
        Reused(n, places, work[n], shift, n in spanning & costly)
        for n, (places, shift) in reversed(found.items())
    ]
