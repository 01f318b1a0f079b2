"""Lets bulk loads and matrix instructions run ahead of the threads that start them.

Until here a nest is sequential: it fills a slot just before it uses it, and each instruction is
done at once. Now instructions are batched and waited for late, and the loads get a thread of their
own, which runs the same loops with nothing else in them. So a ring never drains between tiles.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby
from types import UnionType
from typing import NamedTuple

from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.problem import WARP, WARPGROUP
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.limits import MAX_THREADS
from fuser_dsl.lowering.nest import (
    Allocate,
    Barrier,
    Batch,
    Body,
    BulkCopy,
    Fill,
    For,
    If,
    LastBlock,
    Launch,
    Mma,
    Release,
    Roles,
    Settle,
    Statement,
    Use,
)

_MANY_SUMS = 96  # in a thread. A multiprocessor then has registers for only one block.


def overlapped(launch: Launch) -> Launch:
    if not _has(nest.Engine, launch.body):
        return launch
    body = _fenced(_batched(launch.body))
    if not _has(Fill, body):
        return replace(launch, body=body)
    if launch.thread_count % WARP or launch.thread_count + WARP > MAX_THREADS:
        raise ScheduleError(
            f"Bulk loads take a warp of their own, so a block must have a multiple of {WARP} "
            f"threads, and fewer than {MAX_THREADS}. This one has {launch.thread_count}."
        )
    return replace(launch, body=(Roles(_producer(body), _released_late(_consumers(body))),))


class Staffing(NamedTuple):
    threads: int  # that a block is launched with
    registers: tuple[int, int] | None = None  # of each consumer and each producer, if they differ


def staffing(launch: Launch) -> Staffing:
    """A ninth warp would leave each thread 168 registers. A whole warpgroup can give its own up."""
    if not _has(Roles, launch.body):
        return Staffing(launch.thread_count)
    sums = {write.sums for write in nest.writes(launch.body) if isinstance(write, Mma)}
    if launch.thread_count == 2 * WARPGROUP and sum(x.size.value for x in sums) >= _MANY_SUMS:
        return Staffing(3 * WARPGROUP, (232, 40))
    return Staffing(launch.thread_count + WARP)


def _has(kind: type | UnionType, body: Body) -> bool:
    return any(isinstance(statement, kind) for statement in nest.walk(body))


def _batched(body: Body) -> Body:
    """Each run of matrix instructions is one batch, and is settled before anything else runs."""

    def is_products(statement: Statement) -> bool:
        inside = list(nest.walk([statement]))
        return _has(Mma, (statement,)) and all(isinstance(s, Mma | For | If) for s in inside)

    result: list[Statement] = []
    for are_products, group in groupby(body, is_products):
        run = tuple(group)
        if are_products:
            sums = dict.fromkeys(write.buffers[0] for write in nest.writes(run))
            result += Batch(run), Settle(0, tuple(sums))
        else:
            result += (nest.with_bodies(statement, _batched) for statement in run)
    return tuple(result)


def _fenced(body: Body) -> Body:
    """Barriers also order the engines, if those read what threads write."""

    def fence(inner: Body) -> Body:
        return tuple(
            replace(s, fenced=True) if isinstance(s, Barrier) else nest.with_bodies(s, fence)
            for s in inner
        )

    if nest.read_by_engines(body).isdisjoint(x for s in nest.stores(body) for x in s.buffers):
        return body
    stores = any(isinstance(s, BulkCopy) and s.stores for s in nest.walk(body))
    return fence(body + (Barrier(),) * stores)  # shared memory must outlast the last store


def _producer(body: Body) -> Body:
    kept: list[Statement] = []
    for statement in body:
        match statement:
            case Fill(body=loads):
                tiles = dict.fromkeys(write.buffers[0] for write in nest.writes(loads))
                kept += *map(Allocate, tiles), statement
            case _ if not _has(Fill, (statement,)):
                pass
            case Use():
                kept += _producer(statement.body)
            case LastBlock():
                raise ScheduleError(
                    "A bulk load cannot wait for all blocks to meet. Bind its loops to threads."
                )
            case _:
                kept.append(nest.with_bodies(statement, _producer))
    return tuple(kept)


def _consumers(body: Body) -> Body:
    return tuple(nest.with_bodies(s, _consumers) for s in body if not isinstance(s, Fill))


def _released_late(body: Body) -> Body:
    """A turn that only starts a batch goes on to the next, and frees the slot of the one before."""
    result: list[Statement] = []
    for statement in body:
        turn = statement.body if isinstance(statement, For) else ()
        allocations = tuple(s for s in turn if isinstance(s, Allocate))
        match statement, turn[len(allocations) :]:
            case For() as loop, (
                Use(ring, _, (Batch() as batch, Settle() as settle, Release() as release)) as use,
            ) if ring.slots > 2:
                earlier = If(index.less(loop.start, loop.var), (release,))
                late: Body = (*allocations, replace(use, body=(batch, Settle(1))), earlier)
                last = If(index.less(loop.start, loop.stop), (release,))
                result += replace(loop, body=late), settle, last
            case _:
                result.append(nest.with_bodies(statement, _released_late))
    return tuple(result)
