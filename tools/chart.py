"""Draw the README's chart, docs/speed.svg, from the tables in docs/performance.md."""

from __future__ import annotations

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fuser_dsl.display.markup import BLUE, GREY, ORANGE

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {  # by the heading of each machine's section
    "H100": "H100: speedup over torch.compile",
    "CPU": "CPU: over the faster of eager and torch.compile",
}
COLOURS = {"bfloat16": BLUE, "float32": ORANGE}
STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "xtick.color", "ytick.color"), GREY),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "ytick.left": False,
}

Speedups = dict[str, float]  # by workload


def speedups(page: str, machine: str, dtype: str) -> Speedups:
    """The "Heuristic" column of a table, without its summary rows."""
    section = page.split(f"\n## {machine}\n")[1].split(f"\n### {dtype}\n")[1]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)
    assert table, f"no table for {dtype} on the {machine}"
    headings, _, *rows = (re.split(r"\s*\|\s*", line)[1:-1] for line in table[0].splitlines())
    column = headings.index("Heuristic")
    return {row[0]: float(row[column]) for row in rows if row[0].isidentifier()}


def panel(axes: Axes, title: str, series: dict[str, Speedups]) -> None:
    """Bars start at 1, so that a loss points left."""
    for offset, (dtype, ratios) in zip((-0.21, 0.21), series.items(), strict=True):
        values = list(ratios.values())
        rows, lengths = [n + offset for n in range(len(values))], [x - 1 for x in values]
        bars = axes.barh(rows, lengths, 0.4, left=1, color=COLOURS[dtype], label=dtype)
        axes.bar_label(bars, [f"{x:.2f}" for x in values], padding=2, fontsize=7)
        axes.set_yticks(range(len(values)), list(ratios))
    axes.axvline(1, color=GREY, linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.01)
    axes.set_title(title, fontsize=9, fontweight="bold")


def draw(path: Path) -> None:
    page = (DOCS / "performance.md").read_text()
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(10, 4.6), layout="constrained")
        panels = figure.subplots(1, len(TITLES), sharey=True)
        for axes, (machine, title) in zip(panels, TITLES.items(), strict=True):
            panel(axes, title, {dtype: speedups(page, machine, dtype) for dtype in COLOURS})
        panels[0].invert_yaxis()
        panels[0].legend(loc="upper right", frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(DOCS / "speed.svg")
