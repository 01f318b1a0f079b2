"""How many bytes a host program moves through memory, and how few it could.

A launch counts each element that it reads or writes once, as if caches held all that it reuses.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import evaluate
from fuser_dsl.lowering import nest
from fuser_dsl.planning import host


def moved(program: host.HostProgram) -> int:
    """What is in a loop counts once."""
    return sum(map(moved_by, program.statements))


def moved_by(statement: host.Statement) -> int:
    return sum(access.bytes for access in _accesses(statement))


def least(program: host.HostProgram) -> int:
    """To read the arguments once, and write the results and the updated arguments once."""
    bases: dict[host.Value, host.Value] = {}
    most = Counter[tuple[host.Value, bool]]()
    for statement in program.statements:
        if isinstance(statement, host.View | host.Select):
            bases[statement.tensor] = bases.get(statement.base, statement.base)
        for tensor, is_write, size in _accesses(statement):
            key = bases.get(tensor, tensor), is_write
            most[key] = max(most[key], size)
    kept = {*program.arguments, *(bases.get(x, x) for x in program.results)}
    return sum(most[x, False] for x in program.arguments) + sum(most[x, True] for x in kept)


class _Access(NamedTuple):
    tensor: host.Tensor
    is_write: bool
    bytes: int


def _accesses(statement: host.Statement) -> Iterator[_Access]:
    def whole(tensor: host.Tensor, is_write: bool) -> _Access:
        return _Access(tensor, is_write, prod(tensor.shape) * tensor.dtype.itemsize)

    match statement:
        case host.Launch():
            yield from _kernel_accesses(statement)
        case host.Copy(destination, source):
            yield from (whole(source, False), whole(destination, True))
        case host.Call(tensor=tensor, operands=operands):
            yield from (whole(x, False) for x in operands if isinstance(x, host.Tensor))
            yield whole(tensor, True)


def _kernel_accesses(launch: host.Launch) -> Iterator[_Access]:
    """No more of a tensor than the math uses, and no more than the loops reach."""
    problem, program = launch.problem, launch.variant.program
    sizes, used = launch.variant.size_arguments(problem), elements_used(problem)
    pairs = zip(problem.math.inputs, launch.arguments, strict=True)
    read = {x: used[n] for n, x in pairs if isinstance(n, int) and isinstance(x, host.Tensor)}
    given = [x for x in launch.arguments if isinstance(x, host.Tensor)]
    tensors = dict(
        zip(program.buffers, [*given, *launch.outputs, *launch.temporaries], strict=True)
    )
    for phase in program.launches:
        threads = evaluate(phase.block_count, sizes) * phase.thread_count
        for (buffer, is_write), count in _reached(phase.body, threads, sizes).items():
            if tensor := tensors.get(buffer):
                whole = prod(tensor.shape)
                count = min(count, whole if is_write else read.get(tensor, whole))
                yield _Access(tensor, is_write, count * tensor.dtype.itemsize)


def _reached(
    body: nest.Body, times: int, sizes: Mapping[Expr, int]
) -> Counter[tuple[nest.Buffer, bool]]:
    """At most how many elements of each buffer are read, and written, in `times` runs of `body`."""
    reached = Counter[tuple[nest.Buffer, bool]]()
    for statement in body:
        if isinstance(statement, nest.Table):
            for row in statement.rows:
                given = zip(statement.variables, row.values, strict=True)
                own = {**sizes, **{x: evaluate(y, sizes) for x, y in given if x.op == "argument"}}
                actual = dict(zip(statement.buffers, row.buffers, strict=True))
                for (buffer, is_write), count in _reached(statement.body, times, own).items():
                    reached[actual.get(buffer, buffer), is_write] += count
            continue
        count = times * getattr(statement, "lanes", 1)
        for load in find("load", *nest.expressions(statement)):
            reached[load.value.buffer, False] += count
        for buffer in statement.buffers if isinstance(statement, nest.Store) else ():
            reached[buffer, True] += count
        if isinstance(statement, nest.BulkCopy):
            reached[statement.tensor.buffer, statement.stores] += times * prod(statement.tensor.box)
        turns = evaluate(statement.var.args[0], sizes) if isinstance(statement, nest.For) else 1
        for inner in nest.bodies(statement):
            reached += _reached(inner, times * turns, sizes)
    return reached


def elements_used(problem: Problem) -> dict[int, int]:
    """For each stage, at most how many of its elements the outputs depend on.

    A gather or a slice uses few of its operand's, and so of whatever that is computed from.
    """
    math, used = problem.math, Counter[int]()
    for number, stage in reversed(list(math.stages.items())):
        stored = problem.elements(number)
        if number in problem.layouts:
            steps = zip(problem.shape(number), problem.strides(number), strict=True)
            stored = prod(size for size, stride in steps if stride)
        used[number] = stored if number in math.output_stages else min(stored, used[number])
        folded = problem.points(stage.reduced)
        for read in stage.reads:
            used[read.value.stage] += used[number] * folded
        for operand in stage.producers if stage.library else ():
            used[operand] += problem.elements(operand)
    return used
