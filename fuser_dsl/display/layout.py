"""Where a graph's boxes and arrows go. fast-sugiyama finds the layers and the order in each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser_dsl.display.graph import Node

_GAP = 18  # between two boxes of a layer


class Place(NamedTuple):
    x: float
    layer: int


@dataclass
class Layout:
    width: float = 0
    centres: dict[Node, Place] = field(default_factory=dict)
    routes: list[list[Place]] = field(default_factory=list)  # each has a place in every layer


class _Part(NamedTuple):
    """A connected graph. Its vertices are nodes, and the points where an arrow crosses a layer."""

    positions: Mapping[object, tuple[float, float]]  # y runs up
    edges: list[tuple[object, object]]


def layered(widths: Mapping[Node, float]) -> Layout:
    """Producers stand above their consumers, and connected parts side by side."""
    layout = Layout()
    for part in _parts(widths):
        halves = {v: widths[v] / 2 if isinstance(v, Node) else 0 for v in part.positions}
        levels = sorted({y for _, y in part.positions.values()}, reverse=True)
        start = layout.width + _GAP * bool(layout.centres)
        shift = start - min(x - halves[v] for v, (x, _) in part.positions.items())
        places = {v: Place(x + shift, levels.index(y)) for v, (x, y) in part.positions.items()}
        layout.width = max(place.x + halves[v] for v, place in places.items())
        layout.centres |= {v: place for v, place in places.items() if isinstance(v, Node)}
        layout.routes += [[places[v] for v in path] for path in _paths(part)]
    return layout


def _parts(widths: Mapping[Node, float]) -> list[_Part]:
    from fast_sugiyama import from_edges

    edges = [(operand, node) for node in widths for operand in node.operands]
    linked = list(dict.fromkeys(node for edge in edges for node in edge))
    numbers = {node: number for number, node in enumerate(linked)}
    nodes: dict[int | str, Node] = dict(enumerate(linked))
    # It takes all boxes to be one size, and lets an arrow pass at half of their distance.
    spacing = max(widths.values()) + _GAP
    found = from_edges([(numbers[a], numbers[b]) for a, b in edges], vertex_spacing=spacing)
    parts = [
        _Part(
            {nodes.get(n, n): position for n, position in positions},
            [(nodes.get(a, a), nodes.get(b, b)) for a, b in steps or ()],
        )
        for positions, _, _, steps in found
    ]
    return parts + [_Part({node: (0, 0)}, []) for node in widths if node not in numbers]


def _paths(part: _Part) -> Iterator[list[object]]:
    """The vertices along each arrow."""
    onward = dict(part.edges)  # a crossing point has one edge out
    for tail, head in part.edges:
        if isinstance(tail, Node):
            path = [tail, head]
            while not isinstance(path[-1], Node):
                path.append(onward[path[-1]])
            yield path
