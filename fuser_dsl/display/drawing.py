"""Draws a graph as SVG."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from importlib.util import find_spec
from itertools import pairwise

from fuser_dsl.display.graph import Graph, Node
from fuser_dsl.display.layout import Place, layered
from fuser_dsl.display.markup import GREY, INK, Bundle

MOST_NODES = 200
_HEIGHT, _LAYER, _MARGIN, _LETTER, _LEGEND_ROW = 34, 58, 4, 7.3, 22

Point = tuple[float, float]


def picture(graph: Graph) -> Bundle:
    """Nothing, so that a notebook shows the text, if it is too large or cannot be laid out."""
    if not 0 < len(graph.nodes) <= MOST_NODES or find_spec("fast_sugiyama") is None:
        return {}
    layout = layered({node: _width(node) for node in graph.nodes})
    top = _MARGIN + len(graph.legend) * _LEGEND_ROW + _MARGIN * bool(graph.legend)

    def point(place: Place) -> Point:
        return _MARGIN + place.x, top + _HEIGHT / 2 + place.layer * _LAYER

    centres = {node: point(layout.centres[node]) for node in graph.nodes}
    width = max(layout.width, _legend_width(graph)) + 2 * _MARGIN
    height = max(y for _, y in centres.values()) + _HEIGHT / 2 + _MARGIN
    parts = [*_legend(graph), *(_arrow([*map(point, route)]) for route in layout.routes)]
    parts += [_node(node, *centre) for node, centre in centres.items()]
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="monospace" font-size="12" '
        f'text-anchor="middle" fill="{INK}"><marker id="head" markerWidth="6" markerHeight="6" '
        f'refX="6" refY="3" orient="auto"><path d="M0 0L6 3L0 6z" fill="{GREY}"/></marker>'
        f"{''.join(parts)}</svg>"
    )
    return {"image/svg+xml": svg}


def _width(node: Node) -> float:
    return _LETTER * max(len(node.name), len(node.detail) * 10 / 12) + 16


def _arrow(route: Sequence[Point]) -> str:
    """It slants only in the gaps between layers, so it passes through no box."""
    half = _HEIGHT / 2
    legs = (f"{x:.0f} {y + half:.0f}L{u:.0f} {v - half:.0f}" for (x, y), (u, v) in pairwise(route))
    return f'<path d="M{"L".join(legs)}" fill="none" stroke="{GREY}" marker-end="url(#head)"/>'


def _node(node: Node, x: float, y: float) -> str:
    width, border = _width(node), ' stroke-width="3"' * node.is_output
    return (
        f'<g transform="translate({x:.0f} {y:.0f})"><rect x="{-width / 2:.0f}" '
        f'y="{-_HEIGHT // 2}" width="{width:.0f}" height="{_HEIGHT}" rx="6" fill="{node.fill}" '
        f'stroke="{GREY}"{border}/><text y="-2" font-weight="bold">{escape(node.name)}</text>'
        f'<text y="11" font-size="10">{escape(node.detail)}</text></g>'
    )


def _legend_width(graph: Graph) -> float:
    return _LETTER * max((len(text) for _, text in graph.legend), default=0) + 16


def _legend(graph: Graph) -> Iterator[str]:
    """It stands above the graph, where a wide one cannot push it out of sight."""
    x, width = _MARGIN, _legend_width(graph)
    for row, (colour, text) in enumerate(graph.legend):
        y = _MARGIN + row * _LEGEND_ROW
        yield (
            f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="19" fill="{colour}"/>'
            f'<text x="{x + 8:.0f}" y="{y + 14}" text-anchor="start">{escape(text)}</text>'
        )
