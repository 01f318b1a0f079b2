"""The statements of a scan.

Serial loops carry a prefix along. Lanes scan themselves, and then take the carry. Where threads
share the axis out, each first scans its own tile; the threads then scan their totals, by shuffles
and through shared memory, and each puts what came before it in front of its tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from fuser_dsl.analysis.scans import scanning
from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Scan
from fuser_dsl.ir.reducers import Reducer
from fuser_dsl.ir.schedule import BLOCK, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.frames import Frame, Values
from fuser_dsl.lowering.indexing import Point
from fuser_dsl.lowering.nest import Allocate, Body, For, Statement, Store
from fuser_dsl.lowering.reductions import Partial, Subgroups
from fuser_dsl.lowering.registers import Registers

UNROLLED_SUBGROUPS = 32


class Scanner:
    def __init__(self, frame: Frame, stage: int, scan: Scan) -> None:
        self._frame, self._stage, self._scan = frame, stage, scan
        context = frame.context
        loops, along = context.loops(stage), scanning(context.schedule, stage)
        reducer = Reducer(lambda _: tuple(x.value for x in scan.identity), scan.combine)
        self._lanes_scan = any(loops[depth].kind is ParallelType.vectorize for depth in along)

        def registers(start: int, scanned_too: bool) -> Registers:
            depths = (d for d in range(start, len(loops)) if scanned_too or d not in along)
            lanes = frame.lanes(stage) if scanned_too or not self._lanes_scan else 1
            return Registers(frame, stage, reducer, depths, lanes)

        threaded = [depth for depth in along if loops[depth].kind in context.hardware]
        self._threads = [any(loops[depth].kind is kind for depth in threaded) for kind in BLOCK]
        self._first = min(along, default=len(loops))
        self._inside = threaded[0] + 1 if threaded else None  # the depth of a thread's tile
        self._carry = registers(self._first, scanned_too=False)
        self._tile = registers(self._inside or len(loops), scanned_too=True)
        self._total = registers(self._inside, scanned_too=False) if self._inside else self._carry
        self._before = Registers(frame, stage, reducer, (), self._total.lanes)
        self._theirs = Registers(frame, stage, reducer, (), self._total.lanes)

    def start(self, outer: Values) -> Body:
        """What comes before the stage's loop, or its statement, inside the loops `outer`."""
        body: Body = ()
        if len(outer) == self._first:
            body += self._cleared(self._carry, "carry", outer)
        if len(outer) == self._inside:
            body += self._cleared(self._total, "total", outer) + self._tile.allocate("tile")
        return body

    def step(self, values: Values) -> Body:
        point, terms, counts = self._frame.evaluate(self._stage, values)
        body: list[Statement] = [] if self._inside else [*self._tile.allocate("tile")]
        tile, running = self._tile.at(values), self._total.at(values)
        if self._lanes_scan:
            body += [tile.clear(), tile.set(terms, counts), *self._across_lanes(tile)]
            body += [self._behind(running, tile), running.set(tile.within(tile.lanes - 1).values())]
        else:
            body += [running.absorb(terms, counts), tile.set(running.values())]
        if not self._inside:
            body += self._frame.store(self._stage, point, tile.values())
        return tuple(body)

    def finish(self, outer: Values) -> Body:
        """What comes after the stage's loop, or its statement, inside the loops `outer`."""
        if len(outer) != self._inside:
            return ()
        values = self._values(outer)
        prefix = self._scan.combine(self._total.at(values).values(), self._tile.at(values).values())
        point = Point(self._frame.context, self._stage, values)
        return (
            *self._before.allocate("before"),
            *self._theirs.allocate("theirs"),
            *self._total.each(values, self._across_threads(values)),
            *self._tile.each(values, self._frame.store(self._stage, point, prefix)),
        )

    def _across_lanes(self, tile: Partial) -> Iterator[Store]:
        """Scalars take turns. In a vector, each step joins all neighbouring runs of lanes."""
        if not self._frame.context.platform.has_vector_registers:
            yield from (
                self._behind(*pair) for pair in pairwise(map(tile.within, range(tile.lanes)))
            )
            return
        lane = nest.lane(tile.lanes)
        for run in (1 << level for level in range((tile.lanes - 1).bit_length())):
            within = index.mod(lane, 2 * run)
            first_end = index.minimum(index.add(index.sub(lane, within), run - 1), tile.lanes - 1)
            joined = self._scan.combine(tile.permuted(first_end), tile.values())
            yield tile.set(_either(index.less(within, run), tile.values(), joined))

    def _across_threads(self, values: Values) -> Body:
        """Turns each thread's total into the prefix before its tile, and moves the carry on."""
        subgroups = Subgroups(self._frame.threads, self._threads)
        total, before, carry = (x.at(values) for x in (self._total, self._before, self._carry))
        combine = self._scan.combine
        theirs = self._theirs.at(values)
        body: list[Statement] = [before.clear()]
        for level, distance in enumerate(subgroups.distances):
            half = index.mod(index.floordiv(subgroups.rank, 1 << level), 2)
            earlier, later = index.less(half, 1), index.less(0, half)
            body += [
                theirs.set(total.shuffled(distance)),
                before.set(
                    _either(later, combine(theirs.values(), before.values()), before.values())
                ),
                total.set(
                    combine(
                        _either(earlier, total.values(), theirs.values()),
                        _either(earlier, theirs.values(), total.values()),
                    )
                ),
            ]
        if subgroups.count == 1:
            return (
                *body,
                self._behind(carry, before),
                carry.absorb(total.values()),
                total.set(before.values()),
            )
        board = subgroups.board(total, self._frame.storage, subgroups.count)
        turn = index.var("subgroup", subgroups.count)
        few = subgroups.count <= UNROLLED_SUBGROUPS
        walk = (
            total.set(combine(carry.values(), before.values()), index.equal(turn, subgroups.mine)),
            carry.absorb(subgroups.posted(total, board, turn).values()),
        )
        mine_posted = subgroups.posted(total, board, subgroups.mine)
        return (
            *body,
            *map(Allocate, board),
            mine_posted.set(total.values(), index.less(subgroups.rank, 1)),
            For(
                turn,
                index.ZERO,
                turn.args[0],
                walk,
                ParallelType.unroll if few else ParallelType.serial,
            ),
        )

    def _behind(self, earlier: Partial, later: Partial) -> Store:
        return later.set(self._scan.combine(earlier.values(), later.values()))

    def _cleared(self, registers: Registers, role: str, outer: Values) -> Body:
        allocations, values = registers.allocate(role), self._values(outer)
        return allocations + registers.each(values, (registers.at(values).clear(),))

    def _values(self, outer: Values) -> Values:
        inner = list(enumerate(self._frame.context.loops(self._stage)))[len(outer) :]
        return (*outer, *(self._frame.variable(loop, depth) for depth, loop in inner))


def _either(condition: Expr, a: Values, b: Values) -> Values:
    return tuple(scalar.where(condition, *pair) for pair in zip(a, b, strict=True))
