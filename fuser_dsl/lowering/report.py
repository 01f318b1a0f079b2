"""The trade that a schedule makes for each tensor: how much is stored, and how much computed."""

from __future__ import annotations

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.schedule import MemoryType, Schedule
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.footprint import elements
from fuser_dsl.lowering.nest import Storage
from fuser_dsl.lowering.storage import Allocator


def tensors(schedule: Schedule, context: Context, storage: Allocator) -> dict[int, Storage]:
    found = {}
    # For an inlined stage, each place it is computed: the stage with the loops, and the indices.
    sites: dict[int, set[tuple[int, tuple[Expr, ...]]]] = {n: set() for n in schedule.math.stages}

    def visits(number: int) -> Expr:
        return elements(context, [*context.stages[number].roots, *context.phantoms(number)])

    for number, stage in reversed(list(schedule.math.stages.items())):
        if stage.is_input:
            found[number] = Storage(MemoryType.global_, context.size.each(stage.shape), index.ZERO)
        elif number in context.stages:
            home, sites[number] = storage.homes[number], {(number, stage.axes)}
            shape = [context.extent(axis) for axis in home.axes]
            shape[: home.slots > 1] = [index.lift(home.slots)] * (home.slots > 1)
            computed = elements(context, [*context.stages[number].axes, *context.phantoms(number)])
            found[number] = Storage(home.memory, tuple(shape), computed)
        elif sites[number]:
            found[number] = Storage(
                None, (), index.add(*(visits(host) for host, _ in sites[number]))
            )
        for host, indices in sites[number]:
            moved = Rewriter(dict(zip(stage.axes, indices, strict=True)))
            for read in stage.reads:
                sites[read.value.stage].add((host, moved.each(read.args[1:])))
    return dict(reversed(found.items()))
