"""A tensor's axes, and the splits and merges that turn them into its loops."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from fuser_dsl.display.loops import _size_names, size_text
from fuser_dsl.display.markup import BLUE, GREY, ORANGE, View, pre, span
from fuser_dsl.ir import axes
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import ParallelType, Schedule
from fuser_dsl.lowering.windows import narrowed

Line = tuple[str, str]  # as text, and as HTML


def axis_tree(schedule: Schedule, number: int) -> View:
    """A merge hangs under its inner axis, and its outer axis points there."""
    whole = schedule.math.stages[number]
    if schedule.placements[number].inlined:
        text = f"{whole.name} is inlined, so it has no loops"
        return View._of(text, pre(escape(text)))
    if number in (narrow := narrowed(schedule, {})[0]).placements:
        schedule = narrow  # its loops run over only the window that its consumers read
    stage, placement = schedule.math.stages[number], schedule.placements[number]
    depths = {axis: depth for depth, axis in enumerate(placement.axes)}
    lineage, sizes = axes.lineage(placement.axes), _size_names(schedule)
    names = _names(schedule, number, lineage)

    def lines(axis: Expr, branch: str, indent: str) -> Iterator[Line]:
        label = f"{names[axis]} [{size_text(axes.extent(axis), sizes)}]"
        if axis in depths:
            kind = placement.loops[depths[axis]].kind
            roles = [f"loop {depths[axis]}", *["reduction"] * schedule.math.reduces(number, axis)]
            role = f"  {', '.join(roles)}"
            binding = "" if kind is ParallelType.serial else f", {kind.name}"
            html = span(label, "font-weight:bold") + span(role, f"color:{BLUE}")
            yield branch + label + role + binding, branch + html + span(binding, f"color:{ORANGE}")
            return
        made = [x for x in lineage if axis in axes.children(x)]
        made.sort(key=lambda x: x.op != "outer")
        if made[0].op != "join":
            note = "  split"
        elif made[0].args[0] is axis:
            note, made = f"  merged into {names[made[0]]}", []
        else:
            note = f"  merged with {names[made[0].args[0]]}"
        yield branch + label + note, branch + escape(label) + span(note, f"color:{GREY}")
        yield from under(made, indent)

    def under(children: list[Expr], indent: str) -> Iterator[Line]:
        for child in children:
            branch, below = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
            yield from lines(child, indent + branch, indent + below)

    roots = [x for x in lineage if not axes.children(x)]
    roots.sort(key=lambda x: (x.op != "root", x.value if x.op == "root" else 0))
    shape = ", ".join(size_text(size, sizes) for size in whole.shape)
    title = f"{stage.name}: {stage.dtypes[0].value}[{shape}]"
    texts, htmls = zip((title, escape(title)), *under(roots, ""), strict=True)
    return View._of("\n".join(texts), pre("\n".join(htmls)))


def _names(schedule: Schedule, number: int, lineage: list[Expr]) -> dict[Expr, str]:
    """Loops have names. An axis that is a loop no longer gets the one that it would have had."""
    names = {axis: name for name, axis in schedule.math.stages[number].named_loops}
    names |= {loop.axis: loop.name for loop in schedule.placements[number].loops}
    for axis in lineage:
        sources = [names[source] for source in axes.children(axis)]
        if axis.op in axes.PARTS:
            names.setdefault(axis, f"{sources[0]}.{axis.op}")
        else:
            names.setdefault(axis, "*".join(sources) or "broadcast")
    return names
