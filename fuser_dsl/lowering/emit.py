"""Writes the tree of loops out as statements, for one launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fuser_dsl.analysis.ordering import Nest, Tree, members_of, restricted
from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.problem import dense_strides
from fuser_dsl.ir.reducers import REDUCERS
from fuser_dsl.ir.schedule import BLOCK, GRID, Loop, MemoryType, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.context import Context
from fuser_dsl.lowering.indexing import Point
from fuser_dsl.lowering.nest import Allocate, Body, For, LastBlock, Launch, Statement, Store
from fuser_dsl.lowering.phases import Run
from fuser_dsl.lowering.pipelining import pipeline
from fuser_dsl.lowering.reductions import Partial, across_lanes, across_threads
from fuser_dsl.lowering.storage import Allocation, Allocator

Values = tuple[Expr, ...]  # of the loops that enclose a statement, outermost first


@dataclass(frozen=True)
class _Accumulator:
    allocation: Allocation
    depths: tuple[int, ...]  # the loops that it covers, lanes aside


class Emitter:
    def __init__(self, context: Context, storage: Allocator, run: Run) -> None:
        self._context, self._storage, self._run = context, storage, run
        self._accumulators: dict[int, _Accumulator] = {}
        extents = dict.fromkeys(GRID + BLOCK, index.ONE)
        for stage in run.stages + run.tail:
            for kind, depth in context.bound(stage).items():
                extent = context.extent(context.loops(stage)[depth].axis)
                extents[kind] = index.maximum(extents[kind], extent)
        self._hardware = {kind: index.var(kind.name, extent) for kind, extent in extents.items()}
        self._launched = set(extents)

    def launch(self) -> Launch:
        context, hardware = self._context, self._hardware
        body = self._body(restricted(context.tree, set(self._run.stages)), ())
        if self._run.tail:
            kept = [k for k in GRID if any(k in context.bound(stage) for stage in self._run.tail)]
            self._launched = {*kept, *BLOCK}
            extents = [hardware[kind].args[0] for kind in kept]
            counter = index.add(
                *map(index.mul, map(hardware.__getitem__, kept), dense_strides(extents))
            )
            count = index.mul(*(hardware[kind].args[0] for kind in GRID if kind not in kept))
            self._storage.reserve_counters(index.mul(*extents))
            tail = self._body(restricted(context.tree, set(self._run.tail)), ())
            body += (LastBlock(counter, count, tail),)
        return Launch(tuple(hardware[k] for k in GRID), tuple(hardware[k] for k in BLOCK), body)

    def _body(self, tree: Tree, outer: Values) -> Body:
        statements: list[Statement] = []
        for item in tree:
            members = members_of(item)
            for stage in members:
                if self._allocation_depth(stage) == len(outer):
                    statements += map(Allocate, self._storage.allocations[stage].buffers)
            reductions = [stage for stage in members if self._reduction_depth(stage) == len(outer)]
            for stage in reductions:
                statements += self._initialise(stage, outer)
            statements += (
                self._loop(item, outer) if isinstance(item, Nest) else self._compute(item, outer)
            )
            statements += self._finish(reductions, outer)
        return tuple(statements)

    def _allocation_depth(self, stage: int) -> int | None:
        allocation = self._storage.allocations[stage]
        if allocation.memory is MemoryType.global_:
            return None
        return self._context.position(stage) - (allocation.slots > 1)

    def _reduction_depth(self, stage: int) -> int | None:
        """That of the outermost reduction loop."""
        if self._context.stages[stage].reduction is None:
            return None
        count = len(self._context.loops(stage))
        return next((d for d in range(count) if self._context.reduces(stage, d)), count)

    def _variable(self, loop: Loop, depth: int) -> Expr:
        extent = self._context.extent(loop.axis)
        if loop.kind is ParallelType.vectorize:
            variable = nest.lane(max(1, extent.value))
        elif loop.kind in self._context.hardware:
            variable = self._hardware[loop.kind]
        else:
            variable = index.var(f"v{depth}", extent)
        needless = variable.args[0] is index.ONE and loop.kind is not ParallelType.unswitch
        return index.ZERO if needless else variable

    def _around(self, loop: Loop, variable: Expr, body: Body) -> Body:
        """`body` inside the loop. Lanes and hardware need no statement: guards bound them."""
        if variable.op != "var" or loop.kind in self._context.hardware:
            return body
        special = loop.kind in (ParallelType.unroll, ParallelType.unswitch)
        kind = loop.kind if special else ParallelType.serial
        return (For(variable, index.ZERO, variable.args[0], body, kind),)

    def _loop(self, item: Nest, outer: Values) -> Body:
        context, allocations = self._context, self._storage.allocations
        loop = context.loops(item.members[0])[item.depth]
        ahead = [
            stage
            for stage in item.members
            if allocations[stage].slots > 1 and self._allocation_depth(stage) == item.depth
        ]
        if not ahead:
            variable = self._variable(loop, item.depth)
            return self._around(loop, variable, self._body(item.body, (*outer, variable)))
        loads, rest = (restricted(item.body, s) for s in (ahead, set(item.members) - set(ahead)))
        settings = context.schedule.placements[ahead[0]].pipeline
        assert settings is not None
        return pipeline(
            settings,
            f"v{item.depth}",
            context.extent(loop.axis),
            lambda turn: self._body(loads, (*outer, turn)),
            lambda turn: self._body(rest, (*outer, turn)),
            asynchronous=any(map(self._is_asynchronous, ahead)),
            exchanged=not self._storage.shared_across_threads.isdisjoint(ahead),
            in_registers=any(allocations[stage].memory is MemoryType.local for stage in ahead),
            repeated=any(
                x.kind not in context.hardware for x in context.loops(ahead[0])[: item.depth]
            ),
        )

    def _is_asynchronous(self, stage: int) -> bool:
        allocations, producers = self._storage.allocations, self._context.stages[stage].producers
        to_shared = allocations[stage].slots > 1 and allocations[stage].memory is MemoryType.shared
        from_global = all(
            allocations[producer].memory is MemoryType.global_ for producer in producers
        )
        values = self._context.stages[stage].values  # with what is inlined, more than a copy
        plain = all(value.op == "read" and value.args[0] is TRUE for value in values)
        return self._context.target.is_cuda and to_shared and from_global and plain

    def _lanes(self, values: Iterable[Expr]) -> int:
        return next((int(x.args[0].value) for x in values if x.op == "lane"), 1)

    def _vector(self, stage: int, reduction: bool | None = None) -> int:
        """The stage's lanes, if they lie along a reduction axis, or along another, as asked."""
        context = self._context
        return self._lanes(
            self._variable(loop, depth)
            for depth, loop in enumerate(context.loops(stage))
            if loop.kind is ParallelType.vectorize
            if reduction in (None, context.reduces(stage, depth))
        )

    def _owner(self, memory: MemoryType, taking_part: Iterable[ParallelType]) -> Expr:
        """Along the bindings in which a stage takes no part, only index 0 writes shared data."""
        sharing = {MemoryType.local: (), MemoryType.shared: BLOCK, MemoryType.global_: GRID + BLOCK}
        idle = self._launched.intersection(sharing[memory]).difference(taking_part)
        return index.all_of(*(index.less(self._hardware[kind], 1) for kind in idle))

    def _compute(self, stage: int, values: Values) -> Body:
        context, allocations = self._context, self._storage.allocations
        point = Point(context, stage, values)
        if (reduction := context.stages[stage].reduction) is None:
            return self._store(stage, point, point.values(allocations))
        running = self._accumulators[stage].allocation
        offset = self._accumulated_at(stage, values)
        before = tuple(nest.load(buffer, offset) for buffer in running.buffers)
        after = REDUCERS[reduction.reducer].combine(before, point.values(allocations))
        guard = index.all_of(
            point.guard(reduction=False),
            point.guard(reduction=True),
            point.at(reduction.guard),
            self._owner(allocations[stage].memory, context.bound(stage)),
        )
        return (Store(running.buffers, offset, after, guard, self._vector(stage)),)

    def _store(self, stage: int, point: Point, values: Sequence[Expr]) -> Body:
        """Stores finished values, and copies them to any separate output."""
        context, allocation = self._context, self._storage.allocations[stage]
        lanes, partitioned = self._vector(stage, reduction=False), context.partitioned(stage)
        real, offset = point.guard(reduction=False), allocation.offset(point.at)
        only_once = index.all_of(
            real, self._owner(MemoryType.global_, partitioned), point.is_first_copy()
        )
        exports = [
            (allocation.buffers[ref.component], export)
            for ref, export in self._storage.exports.items()
            if ref.stage == stage
        ]
        direct = any(kept == export.buffers[0] for kept, export in exports)
        guard = (
            only_once if direct else index.all_of(real, self._owner(allocation.memory, partitioned))
        )
        cast = tuple(map(scalar.cast, values, context.stages[stage].dtypes))
        streaming = direct and context.schedule.placements[stage].streaming
        asynchronous = self._is_asynchronous(stage)
        store = Store(allocation.buffers, offset, cast, guard, lanes, 1, asynchronous, streaming)
        copies = (
            Store(
                export.buffers,
                export.offset(point.at),
                (nest.load(kept, offset),),
                only_once,
                lanes,
            )
            for kept, export in exports
        )
        return (store,) if direct else (store, *copies)

    def _accumulated_at(self, stage: int, values: Values) -> Expr:
        accumulator, lanes = self._accumulators[stage], self._vector(stage)
        coordinates = [values[depth] for depth in accumulator.depths]
        coordinates.append(nest.lane(lanes) if lanes > 1 else index.ZERO)
        return index.add(*map(index.mul, coordinates, accumulator.allocation.strides))

    def _each_element(self, stage: int, outer: Values) -> Values:
        """Values for all of a reduction's loops, outside those that reduce."""
        inner = list(enumerate(self._context.loops(stage)))[len(outer) :]
        reduces = self._context.reduces
        return (
            *outer,
            *(index.ZERO if reduces(stage, d) else self._variable(x, d) for d, x in inner),
        )

    def _over_elements(self, stage: int, values: Values, body: Body) -> Body:
        for depth in reversed(self._accumulators[stage].depths):
            body = self._around(self._context.loops(stage)[depth], values[depth], body)
        return body

    def _initialise(self, stage: int, outer: Values) -> Body:
        context, described = self._context, self._context.stages[stage]
        assert described.reduction is not None
        loops, lanes = context.loops(stage), self._vector(stage)
        depths = tuple(
            depth
            for depth in range(len(outer), len(loops))
            if loops[depth].kind not in (*context.hardware, ParallelType.vectorize)
            if not context.reduces(stage, depth)
        )
        shape = [*(context.extent(loops[depth].axis) for depth in depths), index.lift(lanes)]
        dtypes = tuple(value.dtype for value in described.values)
        name, size = f"{described.name}.running", index.mul(*shape)
        buffers = self._storage.temporaries(name, dtypes, MemoryType.local, size)
        self._accumulators[stage] = _Accumulator(
            Allocation(buffers, (), dense_strides(shape)), depths
        )
        values = self._each_element(stage, outer)
        identity = REDUCERS[described.reduction.reducer].identity(dtypes)
        store = Store(buffers, self._accumulated_at(stage, values), identity, lanes=lanes)
        return (*map(Allocate, buffers), *self._over_elements(stage, values, (store,)))

    def _finish(self, stages: Sequence[int], outer: Values) -> Body:
        """Reductions with the same loops finish step by step together, and so share barriers."""
        together: dict[object, list[int]] = {}
        for stage in stages:
            values, loops = self._each_element(stage, outer), self._context.loops(stage)
            key = tuple((values[d], loops[d].kind) for d in self._accumulators[stage].depths)
            together.setdefault(key, []).append(stage)
        statements: list[Statement] = []
        for group in together.values():
            rounds = zip_longest(*(self._finishing_steps(s, outer) for s in group), fillvalue=())
            body = tuple(statement for steps in rounds for step in steps for statement in step)
            statements += self._over_elements(group[0], self._each_element(group[0], outer), body)
        return tuple(statements)

    def _finishing_steps(self, stage: int, outer: Values) -> list[Body]:
        context, reduction = self._context, self._context.stages[stage].reduction
        assert reduction is not None
        reducer, values = REDUCERS[reduction.reducer], self._each_element(stage, outer)
        buffers = self._accumulators[stage].allocation.buffers
        partial = Partial(
            reducer, buffers, self._accumulated_at(stage, values), self._vector(stage)
        )
        steps: list[Body] = []
        if self._vector(stage, reduction=True) > 1:
            folding, partial = across_lanes(partial)
            steps.append(folding)
        reduced = [
            kind in context.bound(stage) and kind not in context.partitioned(stage)
            for kind in BLOCK
        ]
        if any(reduced):
            threads = [self._hardware[kind] for kind in BLOCK]
            wanted = self._owner(
                self._storage.allocations[stage].memory, context.partitioned(stage)
            )
            steps += across_threads(partial, threads, reduced, wanted, self._storage)
        result = partial.values() if reduction.partial else reducer.finish(partial.values())
        return [*steps, self._store(stage, Point(context, stage, values), result)]
