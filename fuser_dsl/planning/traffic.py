"""How many bytes a host program moves through memory, and how few it could.

A launch counts each element that it reads or writes once, as if caches held all that it reuses.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import prod

from fuser_dsl.ir import axes
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import evaluate
from fuser_dsl.lowering import nest
from fuser_dsl.planning import host


def moved(program: host.HostProgram) -> int:
    """What is in a loop counts once."""
    return sum(map(moved_by, program.statements))


def moved_by(statement: host.Statement) -> int:
    if not isinstance(statement, host.Launch):
        return sum(size for _, size in (*_reads(statement), *_writes(statement)))
    program, sizes = statement.variant.program, statement.variant.size_arguments(statement.problem)
    own = {x: evaluate(x.size, sizes) * x.dtype.itemsize for x in program.scratch}
    outputs = [output.buffer for output in program.outputs]
    written = own | dict(zip(outputs, (size for _, size in _writes(statement)), strict=True))
    read = written | dict(zip(program.inputs, (size for _, size in _reads(statement)), strict=True))
    total = 0
    for launch in program.launches:
        total += sum(read.get(x, 0) for x in {x.value.buffer for x in nest.loads(launch.body)})
        stored = {x for store in nest.stores(launch.body) for x in store.buffers}
        total += sum(written.get(x, 0) for x in stored)
    return total


def least(program: host.HostProgram) -> int:
    """To read the arguments once, and write the results and the updated arguments once."""
    bases: dict[host.Tensor, host.Tensor] = {}
    read, written = Counter[host.Value](), Counter[host.Value]()
    for statement in program.statements:
        if isinstance(statement, host.View | host.Select):
            bases[statement.tensor] = bases.get(statement.base, statement.base)
        for counts, accesses in ((read, _reads(statement)), (written, _writes(statement))):
            for tensor, size in accesses:
                base = bases.get(tensor, tensor)
                counts[base] = max(counts[base], size)
    kept = {*program.arguments, *(bases.get(x, x) for x in program.results)}
    return sum(read[x] for x in program.arguments) + sum(written[x] for x in kept)


def _reads(statement: host.Statement) -> Iterator[tuple[host.Tensor, int]]:
    match statement:
        case host.Launch(problem=problem, arguments=arguments):
            used = elements_used(problem)
            for number, x in zip(problem.math.inputs, arguments, strict=True):
                if isinstance(number, int) and isinstance(x, host.Tensor):
                    yield x, used[number] * x.dtype.itemsize
        case host.Copy(source=source):
            yield _whole(source)
        case host.Call(operands=operands):
            yield from (_whole(x) for x in operands if isinstance(x, host.Tensor))


def _writes(statement: host.Statement) -> Iterator[tuple[host.Tensor, int]]:
    match statement:
        case host.Launch(outputs=outputs):
            yield from map(_whole, outputs)
        case host.Copy(destination=tensor) | host.Call(tensor=tensor):
            yield _whole(tensor)


def _whole(tensor: host.Tensor) -> tuple[host.Tensor, int]:
    return tensor, prod(tensor.shape) * tensor.dtype.itemsize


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
        folded = prod(problem.value(axes.extent(axis)) for axis in stage.reduced)
        for read in stage.reads:
            used[read.value.stage] += used[number] * folded
    return used
