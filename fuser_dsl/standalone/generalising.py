"""The kernels that serve a launch when some of its sizes may be anything."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.planning import host
from fuser_dsl.planning.variants import Variant
from fuser_dsl.runtime.generalisation import limits

_CEILINGS = [2**bits for bits in (30, 24, 20, 15, 12, 10)]


def generalised(launch: host.Launch, sizes: Sequence[Expr]) -> list[Variant]:
    """One with 32-bit indices, then one with limits as high as the grid and memory allow."""
    found, floors = [], [launch.problem.sizes[size] for size in sizes]
    with suppress(ScheduleError):
        found.append(_within(launch, sizes, narrow := limits(launch.problem, sizes)))
        floors = narrow
    for ceiling in _CEILINGS:
        wide = [max(ceiling, floor) for floor in floors]
        if found and wide == floors:
            break
        try:
            variant = _within(launch, sizes, wide)
        except ScheduleError:
            if not found and ceiling == _CEILINGS[-1]:
                raise
        else:
            if all(_memory(other) == _memory(variant) for other in found):
                return [*found, variant]
    return found


def _within(launch: host.Launch, sizes: Sequence[Expr], most: Sequence[int]) -> Variant:
    general = replace(launch.problem, dynamic=tuple(zip(sizes, most, strict=True)))
    schedule, params = launch.choice.schedule, launch.choice.params
    if launch.scheduler and params is not None:
        schedule = launch.scheduler.apply(general, params)
    variant = Variant.of(schedule, general)
    if _overwritten(variant) != _overwritten(launch.variant):
        raise ScheduleError("Whether it can work in place depends on that size.")
    return variant


def _overwritten(variant: Variant) -> list[int | None]:
    return list(map(variant.program.overwritten, variant.program.outputs))


def _memory(variant: Variant) -> tuple[object, ...]:
    """What a kernel needs of its caller, in terms that leave out the limits."""
    program, sizes = variant.program, [size for size, _ in variant.dynamic]
    plain = Rewriter(dict(zip(program.scalars[-len(sizes) :], sizes, strict=True)))
    written = program.buffers[len(program.inputs) :]
    strides = [plain.each(output.strides) for output in program.outputs]
    return [(buffer.dtype, plain(buffer.size)) for buffer in written], strides
