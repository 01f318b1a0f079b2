"""The primitive that spells an op out as a reduction, which then has loops to schedule."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from fuser_dsl.analysis import products
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Reduction, Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Placement, Schedule
from fuser_dsl.primitives.editing import fresh_name, next_number, with_stages


def decompose(schedule: Schedule, stage: int) -> Schedule:
    """A new producer does the reducing. `stage` adds any bias to its result, and rounds that."""
    math, old, number = schedule.math, schedule.math.stages[stage], next_number(schedule)
    if products.is_product(old):
        inner = products.as_sum(math, stage, fresh_name(schedule, f"{old.name}.sum"))
        value = products.finished(math, stage, _whole(inner, number))
    elif (place := gathered_axis(old)) is not None:
        inner = _as_search(old, place, fresh_name(schedule, f"{old.name}.search"))
        value = scalar.cast(_whole(inner, number), old.dtypes[0])
    else:
        raise ScheduleError(
            f"{old.name} is neither a matmul or a linear of floats, nor a gather of floats along "
            f"one axis."
        )
    if schedule.placements[stage] != Placement.initial(old):
        raise ScheduleError(f"{old.name} has been scheduled already. Decompose it first.")
    rest = replace(old, values=(value,), library=None, loops=inner.named_loops[:-1])
    placements = {number: Placement.initial(inner), stage: Placement.initial(rest)}
    return with_stages(schedule, {stage: {number: inner, stage: rest}}, placements)


def gathered_axis(stage: Stage) -> int | None:
    """The one axis of its source along which data says what the stage takes."""
    read = stage.values[0] if stage.is_elementwise and not stage.values[1:] else TRUE
    if read.op != "read" or read.args[0] is not TRUE or not read.dtype.is_float:
        return None
    chosen = [n for n, x in enumerate(read.args[1:]) if find("read", x)]
    return chosen[0] if len(chosen) == 1 and read.args[1 + chosen[0]].op == "clamped" else None


def _as_search(gather: Stage, axis: int, name: str) -> Stage:
    """The greatest element along the axis, with -inf for each but the one that is wanted."""
    read = gather.values[0]
    indices, wanted = list(read.args[1:]), read.args[1 + axis]
    each = indices[axis] = axes.root(len(gather.axes), axes.extent(wanted))
    value = scalar.read(read.value, read.dtype, tuple(indices))
    value = scalar.cast(value, DataType.Float) if value.dtype.is_narrow else value
    is_wanted = scalar.apply("eq", *(scalar.cast(x, DataType.Int) for x in (each, wanted)))
    value = scalar.where(is_wanted, value, scalar.const(-inf, value.dtype))
    reduction = Reduction("max", (each,), support=index.equal(each, wanted))
    return Stage(name, "max", gather.axes, (value.dtype,), (value,), reduction)


def _whole(stage: Stage, number: int) -> Expr:
    return scalar.read(Ref(number), stage.dtypes[0], stage.axes)
