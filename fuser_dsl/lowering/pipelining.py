"""The loop of a circular buffer: each turn loads for a later one.

    for k in range(prefetch):  load(k)                          # prologue
    for i in range(n):         wait; load(i + prefetch); use(i)

Loads past the end are masked by their own guards, so the loop may be shorter than the prologue.
The guard pass then splits off the last turns, which load nothing: the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.schedule import ParallelType, Pipeline
from fuser_dsl.lowering.nest import Barrier, Body, Commit, For, Wait


def pipeline(
    settings: Pipeline,
    name: str,
    extent: Expr,
    load: Callable[[Expr], Body],
    use: Callable[[Expr], Body],
    *,
    asynchronous: bool,
    exchanged: bool,
    in_registers: bool,
    repeated: bool,
) -> Body:
    """`exchanged`: threads read each other's loads. `repeated`: an outer loop runs all this again.

    One barrier a turn is enough. It publishes this turn's slot, and shows that every thread has
    left the previous turn, whose slot is the youngest that the next load can overwrite.
    """
    ahead = settings.prefetch
    commit: Body = (Commit(),) if asynchronous else ()
    barrier: Body = (Barrier(),) if exchanged else ()
    arrive: Body = (Wait(max(0, ahead - 1)), *barrier) if asynchronous else barrier

    def turn(i: Expr) -> Body:
        fetch = load(index.add(i, ahead)) + commit
        return (arrive + fetch if ahead else fetch + arrive) + use(i)

    def loop(suffix: str, count: Expr, body: Callable[[Expr], Body], kind: ParallelType) -> Body:
        var = index.var(name + suffix, count)
        return (For(var, index.ZERO, count, body(var), kind),)

    unroll, serial = ParallelType.unroll, ParallelType.serial
    prologue = loop("", index.lift(ahead), lambda k: load(k) + commit, unroll) if ahead else ()
    if in_registers:
        # Registers have no addresses, so one trip goes through every slot.
        slots = index.lift(settings.stages)

        def trip(number: Expr) -> Body:
            return loop("s", slots, lambda s: turn(index.add(index.mul(number, slots), s)), unroll)

        main = loop("", index.ceildiv(extent, slots), trip, serial)
    else:
        main = loop("", extent, turn, serial)
    return prologue + main + (barrier if repeated else ())
