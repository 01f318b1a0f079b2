"""Lets full tiles run unguarded.

A loop is cut where its guards may begin to fail, and the part before the cut loses them. A loop
bound to `unswitch` is instead run without them if they hold all through it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import FALSE, TRUE, Expr, find, postorder
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import Allocate, Body, BulkCopy, For, If, Mma, Statement, Store, Write

RAGGED_DEPTH = 2  # how many ragged parts may nest and still be cut again; it bounds the code's size


def unguard_full_tiles(body: Body, threads: Sequence[Expr]) -> Body:
    own = frozenset(threads)
    return _tidy(_cut(_tidy(body, own), own, RAGGED_DEPTH), own)


def _cut(body: Body, threads: Set[Expr], budget: int) -> Body:
    result: list[Statement] = []
    for statement in body:
        if not (isinstance(statement, For) and budget):
            result.append(nest.with_bodies(statement, lambda inner: _cut(inner, threads, budget)))
        elif statement.kind is ParallelType.unswitch:
            result += _unswitch(statement, threads, budget)
        else:
            result += _peel(statement, threads, budget)
    return tuple(result)


def _inequalities(body: Body, threads: Set[Expr]) -> list[Expr]:
    """A guard that was lifted out of a loop costs a GPU little, but a CPU its registers."""
    held = [x for s in nest.writes(body) for x in nest.expressions(s)]
    held += (s.condition for s in nest.walk(body) if isinstance(s, If) and not threads)
    return find("negative", *held)


def _worst(x: Expr, varying: Set[Expr]) -> Expr | None:
    """An upper bound of `x` over all values of `varying`, the lanes and the data."""
    parts: list[index.Index] = []
    for atom, coefficient in index.terms(x).items():
        term = index.mul(atom, coefficient)
        if not _depends(atom, varying):
            parts.append(term)
        elif atom.op == "var" and coefficient > 0:
            parts.append(index.mul(index.sub(atom.args[0], 1), coefficient))
        elif abs(top := index.bounds(term)[1]) != float("inf"):
            parts.append(int(top))
        else:
            return None
    return index.add(*parts)


def _depends(x: Expr, variables: Set[Expr]) -> bool:
    return any(node in variables or node.op in ("lane", "load") for node in postorder([x]))


def _inner_variables(loop: For) -> set[Expr]:
    return {statement.var for statement in nest.walk([loop]) if isinstance(statement, For)}


def _peel(loop: For, threads: Set[Expr], budget: int) -> Body:
    varying, cut, dropped = _inner_variables(loop) | threads, loop.stop, {}
    for inequality in _inequalities(loop.body, threads):
        step = index.terms(inequality.args[0]).get(loop.var, 0)
        if step > 0 and (
            rest := _worst(index.sub(inequality.args[0], index.mul(loop.var, step)), varying)
        ):
            safe = index.ceildiv(index.mul(rest, -1), step)  # step * var + rest < 0 below this
            fixed = index.constant(safe) is not None or loop.kind is ParallelType.serial
            if fixed and index.bounds(safe)[1] > 0:
                cut, dropped[inequality] = index.minimum(cut, index.maximum(safe, 0)), TRUE
    if not dropped:
        return (replace(loop, body=_cut(loop.body, threads, budget)),)
    full = part(loop, loop.start, cut, nest.rewritten(loop.body, Rewriter(dropped)))
    after = cut if loop.start is index.ZERO else index.maximum(cut, loop.start)
    ragged = part(loop, after, loop.stop, loop.body)
    return tuple(
        replace(each, body=_cut(_tidy(each.body, threads), threads, left))
        for each, left in ((full, budget), (ragged, budget - 1))
    )


def part(loop: For, start: Expr, stop: Expr, body: Body) -> For:
    """Part of a loop. Where its range is known, a narrower variable lets more guards fold."""
    if index.constant(start) is None or index.constant(stop) is None:
        return replace(loop, start=start, stop=stop, body=body)
    count = index.sub(stop, start)
    var = index.var(loop.var.value, count)
    body = nest.rewritten(body, Rewriter({loop.var: index.add(start, var)}))
    return For(var, index.ZERO, count, body, loop.kind)


def _unswitch(loop: For, threads: Set[Expr], budget: int) -> Body:
    varying = _inner_variables(loop) | (threads if _is_collective(loop.body) else set())
    conditions = {}
    for inequality in _inequalities(loop.body, threads):
        worst = _worst(inequality.args[0], varying)
        if worst is not None and (condition := index.negative(worst)) is not FALSE:
            conditions[inequality] = condition
    plain = replace(loop, kind=ParallelType.serial)
    full = nest.rewritten((plain,), Rewriter(dict.fromkeys(conditions, TRUE)))
    versions = _cut(full, threads, budget), _cut((plain,), threads, budget - 1)
    return (If(index.all_of(*conditions.values()), *versions),)


def _is_collective(body: Body) -> bool:
    """Whether all threads must run `body` together."""
    return any(map(nest.is_collective, nest.walk(body)))


def _tidy(body: Iterable[Statement], threads: Set[Expr]) -> Body:
    """Drops what cannot run, opens up what runs once, and lifts guards out of loops."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and _runs_once(statement):
            once = nest.rewritten(statement.body, Rewriter({statement.var: statement.start}))
            result += _scoped(_tidy(once, threads))
            continue
        if isinstance(statement, For) and index.constant(statement.start):
            statement = part(statement, statement.start, statement.stop, statement.body)
        statement = nest.with_bodies(statement, lambda inner: _tidy(inner, threads))
        match statement:
            case Store() | BulkCopy() | Mma() if statement.guard is FALSE:
                pass
            case For() if index.less(statement.start, statement.stop) is FALSE:
                pass
            case For() if all(isinstance(inner, Allocate) for inner in statement.body):
                pass
            case For():
                result.append(_with_guard_lifted(statement))
            case If() if statement.condition in (TRUE, FALSE):
                taken = statement.body if statement.condition is TRUE else statement.otherwise
                result += _scoped(taken)
            case _:
                result.append(statement)
    return tuple(result)


def _runs_once(loop: For) -> bool:
    return index.sub(loop.stop, loop.start) is index.ONE and loop.kind is not ParallelType.unswitch


def _scoped(body: Body) -> Body:
    """`body`, ready to join an outer one: its allocations keep a scope of their own."""
    return (If(TRUE, body),) if any(isinstance(s, Allocate) for s in body) else body


def guarded_writes(body: Body) -> Iterator[tuple[Write, set[Expr]]]:
    """Each write in `body`, with the conditions that must hold for it to run."""
    for statement in body:
        if isinstance(statement, Write):
            yield statement, set(index.conjuncts(statement.guard))
        alone = isinstance(statement, If) and not statement.otherwise
        outer = index.conjuncts(statement.condition) if isinstance(statement, If) and alone else ()
        for inner in nest.bodies(statement):
            yield from ((store, found.union(outer)) for store, found in guarded_writes(inner))


def _with_guard_lifted(loop: For) -> Statement:
    """A condition that all the loop's work shares, and that it cannot change, goes outside."""

    every, varying = [found for _, found in guarded_writes(loop.body)], _inner_variables(loop)
    common = [c for c in set.intersection(*every) if not _depends(c, varying)] if every else []
    if not common or _is_collective(loop.body):
        return loop
    return If(index.all_of(*common), nest.rewritten((loop,), Rewriter(dict.fromkeys(common, TRUE))))
