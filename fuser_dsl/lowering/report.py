"""The trade that a schedule makes for each tensor: how much is stored, and how much computed."""

from __future__ import annotations

from fuser_dsl.analysis import inlining
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import MemoryType, Schedule
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.footprint import elements
from fuser_dsl.lowering.nest import Storage
from fuser_dsl.lowering.storage import Allocator


def tensors(schedule: Schedule, context: Context, storage: Allocator) -> dict[int, Storage]:
    found = {}
    sites = inlining.sites(schedule.math, lambda number, _: number in context.stages)

    def visits(number: int) -> Expr:
        return elements(context, [*context.stages[number].roots, *context.phantoms(number)])

    for number, stage in schedule.math.stages.items():
        if stage.is_input:
            found[number] = Storage(MemoryType.global_, context.size.each(stage.shape), index.ZERO)
        elif number in context.stages:
            allocation = storage.allocations[number]
            shape = [context.extent(axis) for axis in allocation.axes]
            shape[: allocation.slots > 1] = [index.lift(allocation.slots)] * (allocation.slots > 1)
            points = stage.roots if stage.update else context.stages[number].axes
            computed = elements(context, [*points, *context.phantoms(number)])
            found[number] = Storage(allocation.memory, tuple(shape), computed)
        elif sites[number]:
            found[number] = Storage(
                None, (), index.add(*(visits(host) for host, _ in sites[number]))
            )
    return found
