"""What the notebook views share: colours that suit light and dark pages, and plain HTML.

Styles are inline, since Jupyter strips style sheets from a notebook that it does not yet trust.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from typing import Self

# For text on the page itself: midway between white and black.
BLUE, GREEN, ORANGE, PURPLE, GREY = "#3b7dd8", "#2a8c55", "#c2611c", "#9a62d0", "#7a7f87"

# For filled shapes, which carry text in INK.
FILLS = "#a9cdf5", "#f8c996", "#a8dfb4", "#f3b0bd", "#cdbbf0", "#efe08f", "#9edfe0", "#d9bfa9"
NEUTRAL, INK = "#e4e6e9", "#1b1e23"


class View(str):
    """Text that shows itself without quotes, and in a notebook as `html`."""

    _html: str

    @classmethod
    def _of(cls, text: str, html: str) -> Self:
        view = cls(text)
        view._html = html
        return view

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def fill(number: int) -> str:
    return FILLS[number % len(FILLS)]


def span(text: str, style: str) -> str:
    return f'<span style="{style}">{escape(text, quote=False)}</span>'


def pre(html: str) -> str:
    return f'<pre style="line-height:1.35;white-space:pre;overflow-x:auto">{html}</pre>'


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def folded(title: str, html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>"


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A cell is text, unless it is a `View`."""

    def line(tag: str, cells: Iterable[object]) -> str:
        shown = (x._repr_html_() if isinstance(x, View) else escape(str(x)) for x in cells)
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{x}</{tag}>' for x in shown) + "</tr>"
        )

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"


def bar(share: float, colour: str = BLUE) -> View:
    """`share` is from 0 to 1."""
    style = f"width:{max(1, round(240 * share))}px;height:12px;background-color:{colour}"
    return View._of(f"{share:.0%}", f'<div style="{style}"></div>')


Bundle = Mapping[str, str]  # a notebook output, by MIME type
