"""Bounds inference: a producer inside its consumers' loops covers only what they read there.

Where a read is shifted, strided, clamped or mirrored, replay leaves the producer's axis whole,
inside phantom loops. This pass replaces such an axis by a window, of constant width, whose start
depends on those loops. Consumers go first, so halos add up through any number of stages.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser_dsl.analysis import domains
from fuser_dsl.analysis.axis_maps import reads_of, refitted
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.ordering import loop_tree, nests
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import FALSE, TRUE, Expr, find
from fuser_dsl.ir.rewrite import Rewriter, substitute
from fuser_dsl.ir.schedule import ParallelType, Schedule
from fuser_dsl.lowering.sliding import Slide, loop_variable, slide_of

Sizes = Mapping[Expr, Expr]  # what is known of the symbolic ones

_INNER = "inner"  # begins the names of the variables that move while a window stays


class Span(NamedTuple):
    start: Expr
    width: int


class Window(NamedTuple):
    wanted: Expr  # whether an element is in the tensor, and has yet to be computed
    slide: Slide | None


def narrowed(
    schedule: Schedule, sizes: Sizes, hardware: Collection[ParallelType] = ()
) -> tuple[Schedule, dict[int, Window]]:
    """The schedule with windows, and the stages that have them."""
    math = computed(schedule)
    candidates = [
        (number, root)
        for number, stage in reversed(list(math.stages.items()))
        if (placement := schedule.placements[number]).position and math.consumers[number]
        if number not in math.output_stages and not stage.scan
        for root in stage.axes
        if root not in axes.leaves(*placement.axes[: placement.position])
        if find("phantom", *placement.axes)
    ]
    if not candidates:
        return schedule, {}
    narrower = _Narrower(schedule, sizes)
    for number, root in candidates:
        narrower.narrow(number, root)
    placements = {number: narrower.placements[number] for number in math.stages}
    narrow = replace(schedule, math=replace(math, stages=narrower.stages), placements=placements)
    windows = {}
    for number, inside in narrower.inside.items():
        slide = slide_of(placements[number], narrower.starts[number], hardware)
        windows[number] = Window(index.all_of(inside, slide.is_new if slide else TRUE), slide)
    return narrow, windows


class _Narrower:
    def __init__(self, schedule: Schedule, sizes: Sizes) -> None:
        self.math, self.sizes = computed(schedule), sizes
        self.stages, self.placements = dict(self.math.stages), dict(schedule.placements)
        self.inside: dict[int, Expr] = {}
        self.starts: defaultdict[int, dict[Expr, Expr]] = defaultdict(dict)
        self.nests = [nest for nest in nests(loop_tree(schedule)) if len(nest.members) > 1]

    def narrow(self, stage: int, root: Expr) -> None:
        placement, extent = self.placements[stage], substitute(axes.extent(root), self.sizes)
        outer = [
            index.var(loop_variable(depth), substitute(loop.extent, self.sizes))
            for depth, loop in enumerate(placement.loops[: placement.position])
        ]
        if root not in self.stages[stage].axes:  # it has followed a consumer
            return
        window = self._window(stage, root, extent, outer)
        followers = self._followers(stage, root)
        if window is None or followers is None or index.less(window.width, extent) is FALSE:
            return
        narrow = axes.root(root.value, window.width)
        extents = [axes.extent(refitted(axis, root, narrow)) for axis in placement.axes]
        for follower, depths in followers.items():
            if not depths:
                self._replace_axis(follower, root, narrow, window.start, outer)
            for depth in depths:
                old = self.placements[follower].axes[depth]
                self._replace_terms(follower, old, axes.phantom(old.value, extents[depth]))

    def _window(self, stage: int, root: Expr, extent: Expr, outer: Sequence[Expr]) -> Span | None:
        """The indices along `root` that are read during one iteration of the loops `outer`."""
        spans, clamped = [], False
        for consumer in self.math.consumers[stage]:
            loops = self.placements[consumer].axes
            tile = domains.untransformed(list(loops[len(outer) :]), ())
            known = dict(zip(loops, outer, strict=False))
            known |= {x: index.var(f"{_INNER}{n}", axes.extent(x)) for n, x in enumerate(tile)}
            plain = Rewriter(self.sizes, axes.arithmetic)
            values = dict.fromkeys(self.stages[consumer].roots, index.ZERO)
            values |= {axis: plain(value) for axis, value in axes.solve(known).items()}
            at = Rewriter({**self.sizes, **values}, axes.arithmetic)
            for read in reads_of(self.stages[consumer], stage):
                if find("read", place := read.args[1 + root.value]):
                    return None
                free = _unclamped(at(place), extent)
                clamped |= free is not at(place)
                spans.append(_reflected(place, at, self.sizes) if _folds(free) else _span(free))
        window = _union(spans)
        if window is None or not clamped:
            return window
        # A clamped read stays within the window as long as that holds one real element.
        start = index.minimum(window.start, index.sub(extent, 1))
        return Span(index.maximum(start, 1 - window.width), window.width)

    def _followers(self, stage: int, root: Expr) -> dict[int, list[int]] | None:
        """The stages in this one's loops over `root`, with the depths at which they have phantoms.

        Those with none have the same axis, and get the same window. None if any fits neither case.
        """
        found: dict[int, list[int]] = {stage: []}
        mine, real = self.placements[stage].axes, {stage}
        for nest in self.nests:
            if stage not in nest.members or root not in axes.leaves(mine[nest.depth]):
                continue
            for member in set(nest.members) - {stage}:
                theirs = self.placements[member].axes[nest.depth]
                stays = self.placements[member].position > nest.depth
                inner = stays and member in self.math.upstream([stage]) - self.math.output_stages
                inner = inner and not self.stages[member].scan
                if not inner or (theirs.op != "phantom" and theirs is not mine[nest.depth]):
                    return None
                found.setdefault(member, []).extend([nest.depth] * (theirs.op == "phantom"))
                real.update([member] * (theirs.op != "phantom"))
        return None if any(found[member] for member in real) else found

    def _replace_axis(
        self, stage: int, root: Expr, narrow: Expr, start: Expr, outer: Sequence[Expr]
    ) -> None:
        def start_for(number: int) -> Expr:
            return substitute(start, dict(zip(outer, self.placements[number].axes, strict=False)))

        def relative(reader: int) -> Rewriter:
            def rule(x: Expr) -> Expr:
                if x.op != "read" or x.value.stage != stage:
                    return x
                args = list(x.args)
                args[1 + root.value] = index.sub(args[1 + root.value], start_for(reader))
                return Expr("read", x.dtype, tuple(args), x.value)

            return Rewriter(rule=rule)

        old, absolute = self.stages[stage], index.add(start_for(stage), narrow)
        moved = Rewriter({root: absolute})
        own = tuple(narrow if axis is root else axis for axis in old.axes)
        self.stages[stage] = replace(old.evaluating(moved), axes=own)
        real = index.within(absolute, axes.extent(root))
        self.inside[stage] = index.all_of(self.inside.get(stage, TRUE), real)
        self.starts[stage][narrow] = start
        self._replace_terms(stage, root, narrow)
        for reader in self.math.consumers[stage]:
            self.stages[reader] = self.stages[reader].evaluating(relative(reader))

    def _replace_terms(self, stage: int, old: Expr, new: Expr) -> None:
        placement = self.placements[stage]
        loops = tuple(replace(x, axis=refitted(x.axis, old, new)) for x in placement.loops)
        allocation = tuple(refitted(axis, old, new) for axis in placement.allocation)
        assert domains.disjoint([loop.axis for loop in loops])
        self.placements[stage] = replace(placement, loops=loops, allocation=allocation)


def _moves(x: Expr) -> bool:
    return any(var.value.startswith(_INNER) for var in find("var", x))


def _unclamped(x: Expr, extent: Expr) -> Expr:
    """`x` without any clamp to the ends of an axis."""
    for op, end in (("least", index.sub(extent, 1)), ("greatest", index.ZERO)):
        if x.op == op and end in x.args:
            return _unclamped(x.args[x.args[0] is end], extent)
    return x


def _folds(x: Expr) -> bool:
    return x.op in ("least", "greatest") and _moves(x)


def _reflected(x: Expr, at: Rewriter, sizes: Sizes) -> Span | None:
    """The span of a mirrored index: that of the plain one, and as far as the two can differ."""

    def plain(y: Expr) -> Expr:
        if y.op not in ("least", "greatest"):
            return y
        return plain(
            max(
                y.args,
                key=lambda z: sum(k for atom, k in index.terms(z).items() if find("root", atom)),
            )
        )

    def distance(y: Expr) -> tuple[float, float]:
        if y.op not in ("least", "greatest"):
            return index.bounds(substitute(index.sub(y, plain(x)), sizes))
        pick, ends = min if y.op == "least" else max, list(map(distance, y.args))
        return pick(low for low, _ in ends), pick(high for _, high in ends)

    span, (low, high) = _span(at(plain(x))), distance(x)
    if span is None or high - low == float("inf"):
        return None
    return Span(index.add(span.start, int(low)), span.width + int(high - low))


def _span(x: Expr) -> Span | None:
    """Interval arithmetic, with a symbolic start and a constant width."""
    if not _moves(x):
        return Span(x, 1)
    if x.op == "linear":
        start, width = index.ZERO, 1
        for atom, k in index.terms(x).items():
            if (part := _span(atom)) is None:
                return None
            first = index.add(part.start, part.width - 1 if k < 0 else 0)
            start, width = index.add(start, index.mul(first, k)), width + (part.width - 1) * abs(k)
        return Span(start, width)
    if x.op == "quotient" and (d := index.constant(x.args[1])) and (part := _span(x.args[0])):
        most = index.bounds(index.mod(part.start, d))[1] + part.width - 1
        return Span(index.floordiv(part.start, d), int(most) // d + 1)
    low, high = index.bounds(x)
    return Span(index.lift(int(low)), int(high - low) + 1) if high - low < float("inf") else None


def _union(spans: Sequence[Span | None]) -> Span | None:
    """One span that holds them all, if their starts are a constant distance apart."""
    ends: list[int] = []
    for span in spans:
        if (
            not (span and spans[0])
            or (gap := index.constant(index.sub(span.start, spans[0].start))) is None
        ):
            return None
        ends += gap, gap + span.width
    return spans[0] and Span(index.add(spans[0].start, min(ends)), max(ends) - min(ends))
