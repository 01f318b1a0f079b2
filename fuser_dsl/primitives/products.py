"""The primitive that takes a matrix product back from the library."""

from __future__ import annotations

from dataclasses import replace

from fuser_dsl.analysis import products
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import scalar
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Placement, Schedule
from fuser_dsl.primitives.editing import fresh_name, next_number, with_stages


def decompose(schedule: Schedule, stage: int) -> Schedule:
    """A new producer sums the products. `stage` adds any bias to that, and rounds it."""
    math, old, number = schedule.math, schedule.math.stages[stage], next_number(schedule)
    if not products.is_product(old):
        raise ScheduleError(
            f"{old.name} is not a matmul or a linear of floats that the library would run."
        )
    if schedule.placements[stage] != Placement.initial(old):
        raise ScheduleError(f"{old.name} has been scheduled already. Decompose it first.")
    total = products.as_sum(math, stage, fresh_name(schedule, f"{old.name}.sum"))
    value = products.finished(math, stage, scalar.read(Ref(number), total.dtypes[0], old.axes))
    rest = replace(old, values=(value,), library=None, loops=total.named_loops[:-1])
    placements = {number: Placement.initial(total), stage: Placement.initial(rest)}
    return with_stages(schedule, {stage: {number: total, stage: rest}}, placements)
