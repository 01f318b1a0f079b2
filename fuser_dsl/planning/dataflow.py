"""What the segmenter knows of a fusion before it asks any scheduler."""

from __future__ import annotations

from collections.abc import Set
from functools import cached_property

from fuser_dsl.ir.expr import TRUE, find, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.problem import Layout, Problem
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning import layouts, views
from fuser_dsl.planning.segments import operands, wanted
from fuser_dsl.planning.views import StridedView

TABLE = "table"  # the op of a stage that the planner would rather store than repeat
# The ops whose results are stored, each with the reason.
BOUNDARIES = {
    "segment_set": "segment_set asks for a cut at {}",
    TABLE: "{} is read too often to be computed each time",
}
_TRIVIAL_NODES = 24  # the largest expression of no tensor that counts as cheap: an iota, a mask


class Dataflow:
    """The live stages of a problem: which must reach memory, and which are cheaper made again."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.math = problem, problem.math
        live = self.math.upstream(ref.stage for ref in wanted(self.math))
        self.stages = {n: stage for n, stage in self.math.stages.items() if n in live}
        self.calls = [number for number, stage in self.stages.items() if stage.library]
        handed = (ref for s in self.stages.values() if s.library for ref in operands(s))
        self.required = frozenset((*wanted(self.math), *handed))
        self.orders = self._orders()
        self.windows: dict[int, StridedView] = {}
        for number, stage in self.stages.items():
            if read := views.moved(stage):
                source = self.windows.get(read.value.stage) or self.window(read.value)
                if window := views.through(problem, number, source):
                    self.windows[number] = window

    @cached_property
    def donors(self) -> dict[Ref, Ref]:
        """For a result, the tensor whose memory it would best take over."""
        found = {ref: Ref(number) for number, ref in self.math.updates.items()}
        for base, update in self.math.bases.items():
            if self.math.stages[base].is_copy:
                source = self.math.stages[base].reads[0].value
                is_kept = self.math.stages[source.stage].is_input
                if source.stage in self.math.updates or not is_kept:
                    found[Ref(update)] = source
        return found

    def is_given(self, number: int) -> bool:
        """Whether the stage is in memory without any kernel of ours."""
        return self.stages[number].is_input or self.stages[number].library is not None

    def bytes(self, ref: Ref) -> int:
        return self.problem.elements(ref.stage) * self._itemsize(ref)

    def domain(self, number: int) -> int:
        """How many times the stage evaluates its values."""
        return self.problem.points(self.stages[number].roots)

    def layout(self, ref: Ref) -> Layout:
        """How a tensor is expected to lie, if it is stored."""
        if ref.stage in self.problem.layouts:
            return self.problem.layouts[ref.stage]
        order = self.stages[ref.stage].layout or self.orders.get(ref.stage)
        return layouts.packed(self.problem.shape(ref.stage), order)

    def window(self, ref: Ref) -> StridedView:
        return StridedView(ref, self.problem.shape(ref.stage), self.layout(ref).strides)

    def views(self, relabelling: bool) -> dict[Ref, Ref]:
        """The required tensors to take as views, each with a base that costs no more to store.

        A view that only gives a computed tensor another shape could as well be the output of its
        kernel. `relabelling` says whether those count.
        """
        windows = {ref: w for ref in sorted(self.required) if (w := self.windows.get(ref.stage))}
        stored = set(self.required)
        for window in windows.values():
            whole = window.distinct == self.problem.elements(window.base.stage)
            if whole and (relabelling or not layouts.is_packed(window.shape, window.strides, None)):
                stored.add(window.base)
        bases = {ref: window.base for ref, window in windows.items()}
        return {ref: x for ref, x in bases.items() if x in stored or self.is_given(x.stage)}

    def cheap(self, stored: Set[Ref], pinned: Set[int]) -> dict[int, Ref | None]:
        """The stages, `pinned` aside, that each reader makes anew, with the tensor behind each.

        They move or widen one tensor, or come from none, so storing them could save nothing.
        """
        found: dict[int, Ref | None] = {}
        for number, stage in self.stages.items():
            if number in pinned or not _is_trivial(stage):
                continue
            ref = stage.reads[0].value if stage.reads else None
            source = found.get(ref.stage, ref) if ref else None
            # A part of a tensor is worth storing only if that spares storing the whole.
            at_hand = source and (source in stored or self.is_given(source.stage))
            weight = self._itemsize if at_hand else self.bytes
            if source is None or weight(Ref(number)) >= weight(source):
                found[number] = source
        return found

    def _itemsize(self, ref: Ref) -> int:
        return self.stages[ref.stage].dtypes[ref.component].itemsize

    def _orders(self) -> dict[int, tuple[int, ...]]:
        """Layouts for intermediates: like the input whose axes they share, as channels-last is."""
        found: dict[int, tuple[int, ...]] = {}
        for number, stage in self.stages.items():
            if stage.is_input:
                order = layouts.axis_order(self.problem.layouts[number].strides)
                if list(order) != sorted(order):
                    found[number] = order
            for read in stage.reads:
                if read.value.stage in found and read.args == (TRUE, *stage.axes):
                    found.setdefault(number, found[read.value.stage])
        fixed = {ref.stage for ref in self.required} | self.math.bases.keys()
        fixed |= {p for s in self.stages.values() if views.moved(s) for p in s.producers}
        return {number: order for number, order in found.items() if number not in fixed}


def _is_trivial(stage: Stage) -> bool:
    if not stage.is_elementwise or stage.values[1:] or stage.reads[1:] or stage.op in BOUNDARIES:
        return False
    if not stage.reads:
        return len(postorder(stage.values)) <= _TRIVIAL_NODES
    value = stage.values[0]
    while value.op == "cast":
        value = value.args[0]
    return value.op == "read" and not find("clamped", value)
