"""Combines the partial results of a reduction across lanes, and across a block's threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.problem import WARP
from fuser_dsl.ir.reducers import Reducer, Values
from fuser_dsl.ir.rewrite import substitute
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import Allocate, Body, Buffer, Store
from fuser_dsl.lowering.storage import Allocator

SERIAL_PARTS = 8  # the most results of other threads that one thread reads for itself


@dataclass(frozen=True)
class Partial:
    """A partial result, in each of `lanes` lanes."""

    reducer: Reducer
    buffers: tuple[Buffer, ...]
    offset: Expr
    lanes: int

    def values(self) -> Values:
        return tuple(nest.load(buffer, self.offset) for buffer in self.buffers)

    def set(self, values: Values, guard: Expr = TRUE) -> Store:
        return Store(self.buffers, self.offset, values, guard, self.lanes)

    def absorb(self, values: Values, guard: Expr = TRUE) -> Store:
        return self.set(self.reducer.combine(self.values(), values), guard)


def across_lanes(partial: Partial) -> tuple[Body, Partial]:
    """Folds the upper half of the lanes onto the lower until one is left."""

    def lanes(start: int, count: int) -> Partial:
        lane = index.add(start, nest.lane(count) if count > 1 else 0)
        offset = substitute(partial.offset, {nest.lane(partial.lanes): lane})
        return replace(partial, offset=offset, lanes=count)

    statements, left = [], partial.lanes
    while left > 1:
        half = left // 2
        statements.append(lanes(0, half).absorb(lanes(left - half, half).values()))
        left -= half
    return tuple(statements), lanes(0, 1)


def across_threads(
    partial: Partial,
    threads: Sequence[Expr],
    reduced: Sequence[bool],
    wanted: Expr,
    storage: Allocator,
) -> list[Body]:
    """Leaves the whole result in the threads where it is `wanted`. Barriers fall between steps.

    Threads that are neighbours in a warp form a subgroup, and combine by shuffles. One thread of
    each then publishes its result in shared memory, and each subgroup reads them all back.
    """
    sizes = [int(thread.args[0].value) for thread in threads]
    along = [n for n in range(3) if reduced[n] and sizes[n] > 1]
    if not along:
        return []
    subgroup, distance = _subgroup(sizes, along)
    butterfly = tuple(
        partial.absorb(tuple(nest.shuffle(value, distance << n) for value in partial.values()))
        for n in range(subgroup.bit_length() - 1)
    )
    subgroups = prod(sizes[n] for n in along) // subgroup
    if subgroups == 1:
        return [butterfly]

    apart = [n for n in range(3) if n not in along]
    member, row = _number(threads, along), _number(threads, apart)
    rows = prod(sizes[n] for n in apart)
    size = index.lift(subgroups * rows * partial.lanes)
    name, dtypes = (
        f"{partial.buffers[0].name}.subgroups",
        [buffer.dtype for buffer in partial.buffers],
    )
    board = storage.temporaries(name, dtypes, MemoryType.shared, size)

    def posted(number: Expr) -> Partial:
        lane = nest.lane(partial.lanes) if partial.lanes > 1 else 0
        offset = index.add(index.mul(index.add(index.mul(number, rows), row), partial.lanes), lane)
        return replace(partial, buffers=board, offset=offset)

    mine, rank = index.floordiv(member, subgroup), index.mod(member, subgroup)
    leads = index.less(rank, 1)
    steps: list[Body] = [
        (*map(Allocate, board), *butterfly, posted(mine).set(partial.values(), leads))
    ]
    while subgroups > SERIAL_PARTS * subgroup:
        half = subgroups // 2
        upper = posted(index.add(mine, subgroups - half)).values()
        steps.append((posted(mine).absorb(upper, index.all_of(leads, index.less(mine, half))),))
        subgroups -= half
    if subgroups <= SERIAL_PARTS:
        first, *others = (posted(index.lift(number)).values() for number in range(subgroups))
        return [*steps, (partial.set(first, wanted), *(partial.absorb(x, wanted) for x in others))]
    turns = [index.add(rank, start) for start in range(0, subgroups, subgroup)]
    reads = (partial.absorb(posted(turn).values(), index.less(turn, subgroups)) for turn in turns)
    return [*steps, (partial.set(partial.reducer.identity(tuple(dtypes))), *reads, *butterfly)]


def _subgroup(sizes: Sequence[int], along: Sequence[int]) -> tuple[int, int]:
    """How many threads can combine by shuffles, and how far apart in their warp they are."""
    distance, total = prod(sizes[: along[0]]), prod(sizes)
    if WARP % distance or (total > WARP and total % WARP):
        return 1, 1
    run = 1
    for n in range(along[0], 3):
        if n not in along and sizes[n] > 1:
            break
        run *= sizes[n]
    return gcd(run, WARP // distance), distance


def _number(threads: Sequence[Expr], dimensions: Sequence[int]) -> Expr:
    """A thread's place among those that differ from it only in `dimensions`."""
    number = index.ZERO
    for n in reversed(dimensions):
        if (extent := threads[n].args[0]) is not index.ONE:
            number = index.add(index.mul(number, extent), threads[n])
    return number
