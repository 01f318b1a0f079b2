"""Which outputs can be written over an input: each element must be read before it is written."""

from __future__ import annotations

from collections.abc import Iterator

from fuser_dsl.analysis.inlining import computed
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import MemoryType, Schedule
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.phases import Phases
from fuser_dsl.primitives.editing import with_stages


def without_copied_bases(schedule: Schedule, problem: Problem) -> Schedule:
    """An update whose base only copies an input that it may overwrite takes that input instead."""
    for ref, given in _allowed(schedule, problem):
        math = computed(schedule)
        if update := math.stages[ref.stage].update:
            base = update.base.value.stage
            if math.stages[base].is_copy and _readers(math, given) == [base]:
                stage = schedule.math.stages[ref.stage].redirected({base: given})
                schedule = with_stages(schedule, {ref.stage: {ref.stage: stage}}, {})
    return schedule


def overwritten(context: Context, phases: Phases) -> dict[Ref, int]:
    """The outputs that take an input's place, each with that input."""
    return {
        ref: given
        for ref, given in _allowed(context.schedule, context.problem)
        if _is_read_first(context, phases, given, ref.stage)
    }


def _allowed(schedule: Schedule, problem: Problem) -> Iterator[tuple[Ref, int]]:
    """`problem.overwrites`, with each output as the schedule has it."""
    before, after = schedule.original, schedule.math
    now = dict(
        zip(
            (*before.outputs, *before.updates.values()),
            (*after.outputs, *after.updates.values()),
            strict=True,
        )
    )
    return ((now[ref], given) for ref, given in problem.overwrites)


def _readers(math: Math, given: int) -> list[int]:
    live = math.upstream(math.output_stages)
    return [reader for reader in math.consumers[given] if reader in live]


def _is_read_first(context: Context, phases: Phases, given: int, writer: int) -> bool:
    """So it is if each element is read once, and the one written in its place depends on that."""
    readers = context.consumers(given)
    if update := context.stages[writer].update:
        return bool(update.base.value.stage == given)
    if not readers:
        return True
    reader, stage = readers[0], context.stages[readers[0]]
    reads = [read for read in stage.reads if read.value.stage == given]
    if readers[1:] or not all(_is_own(context, stage, read) for read in reads):
        return False
    # A local stage runs in every thread along the bindings that it lacks.
    everywhere = phases.kinds(context.stages) <= context.bound(reader).keys()
    if context.phantoms(reader) or not (everywhere or phases.memory[reader] is MemoryType.global_):
        return False
    dependent = {reader}
    for number, later in context.stages.items():
        if any(r.value.stage in dependent and _is_own(context, later, r) for r in later.reads):
            dependent.add(number)
    return writer in dependent


def _is_own(context: Context, stage: Stage, read: Expr) -> bool:
    """Whether each element of `stage` reads the element with its own indices."""
    source = context.math.stages[read.value.stage]
    if not stage.is_elementwise or source.shape != stage.shape or read.args[0] is not TRUE:
        return False
    pairs = zip(read.args[1:], stage.axes, strict=True)
    return all(x is root or axes.extent(root) is index.ONE for x, root in pairs)
