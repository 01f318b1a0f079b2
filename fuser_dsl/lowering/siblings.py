"""Joins the kernels of families of siblings into one, in which each takes a range of blocks.

A family's statements stand once, inside a table that tells a block whose tensors it works on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fuser_dsl.analysis.sibling_problems import steps_of
from fuser_dsl.analysis.siblings import Family, Sibling, families
from fuser_dsl.errors import ScheduleError
from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import ScalarInput
from fuser_dsl.ir.problem import Problem, dense_strides, span
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering import limits
from fuser_dsl.lowering.names import kernel_name
from fuser_dsl.lowering.nest import (
    Body,
    Buffer,
    If,
    LastBlock,
    Launch,
    Output,
    Program,
    Row,
    Storage,
    Table,
)


@dataclass(frozen=True)
class _Member:
    """What one sibling puts in the place of its family's."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Expr, ...]  # its length, if the family is flat
    first_counter: Expr
    sized: Rewriter


@dataclass(frozen=True)
class _Part:
    """One launch of a family's kernel."""

    launch: Launch
    buffers: tuple[Buffer, ...]
    sizes: tuple[Expr, ...]
    members: Sequence[_Member]


def side_by_side(programs: Sequence[Program], problem: Problem, numbers: Iterator[int]) -> Program:
    """`programs` has the kernel of each of the math's families."""
    return _Joiner(problem, numbers).program(programs)


class _Joiner:
    def __init__(self, problem: Problem, numbers: Iterator[int]) -> None:
        self._problem, self._math, self._numbers = problem, problem.math, numbers
        self._size = Rewriter(problem.compiled_sizes)
        self._inputs = {n: self._input(n) for n in self._math.inputs if isinstance(n, int)}
        self._outputs: dict[Ref, Output] = {}
        self._scratch: list[Buffer] = []
        self._counters = index.ZERO
        self._tensors: dict[int, Storage] = {}

    def program(self, programs: Sequence[Program]) -> Program:
        together: dict[tuple[int, tuple[Expr, ...]], list[_Part]] = {}
        for family, program in zip(families(self._math), programs, strict=True):
            members = [self._member(family, sibling, program) for sibling in family.members]
            sizes = program.scalars[-1:] if family.is_flat else ()
            for place, launch in enumerate(program.launches):
                part = _Part(launch, _own_buffers(program), sizes, members)
                together.setdefault((place, launch.threads), []).append(part)
        launches = [self._launch(together[key]) for key in sorted(together, key=lambda key: key[0])]
        wanted = dict.fromkeys((*self._math.outputs, *self._math.updates.values()))
        scalars = [x.value for x in self._math.inputs if isinstance(x, ScalarInput)]
        has_counters = self._counters is not index.ZERO
        return Program(
            self._problem.target,
            tuple(self._inputs.values()),
            tuple(self._outputs[ref] for ref in wanted if ref in self._outputs),
            tuple(self._scratch),
            self._buffer("counters", DataType.Int32, self._counters) if has_counters else None,
            (*scalars, *self._problem.arguments.values()),
            tuple(launches),
            limits.index_dtype(launches),
            self._tensors,
            kernel_name(self._math),
        )

    def _buffer(self, name: str, dtype: DataType, size: Expr) -> Buffer:
        return Buffer(next(self._numbers), dtype, MemoryType.global_, size, name=name)

    def _input(self, number: int) -> Buffer:
        stage, problem = self._math.stages[number], self._problem
        size = span(self._size.each(stage.shape), problem.compiled_strides(number))
        buffer = self._buffer(stage.name, stage.dtypes[0], size)
        return replace(buffer, alignment=problem.layouts[number].alignment)

    def _member(self, family: Family, sibling: Sibling, program: Program) -> _Member:
        sizes = self._size.each([sibling.length] if sibling.length else [])
        sized = Rewriter(dict(zip(program.scalars[::-1], sizes, strict=False)))
        given = [sibling.stages[n] for n in family.math.inputs if isinstance(n, int)]
        actual = dict(zip(program.inputs, map(self._inputs.__getitem__, given), strict=True))
        for buffer in _own_buffers(program)[len(given) :]:
            actual[buffer] = replace(buffer, number=next(self._numbers), size=sized(buffer.size))
        self._scratch += map(actual.__getitem__, program.scratch)
        for output in program.outputs:
            ref, strides = (
                Ref(sibling.stages[output.tensor.stage], output.tensor.component),
                output.strides,
            )
            if (taken := program.overwritten(output)) is not None:
                strides = self._problem.compiled_strides(given[taken])
            elif family.is_flat:
                strides = self._flat_strides(ref.stage, given)
            self._outputs[ref] = Output(ref, actual[output.buffer], strides)
        for number, stored in program.tensors.items():
            if number >= 0:
                own = Storage(stored.memory_type, sized.each(stored.shape), sized(stored.computed))
                self._tensors[sibling.stages[number]] = own
        first = self._counters
        self._counters = index.add(first, sized(program.counters.size) if program.counters else 0)
        return _Member(tuple(map(actual.__getitem__, _own_buffers(program))), sizes, first, sized)

    def _flat_strides(self, number: int, inputs: Sequence[int]) -> tuple[Expr, ...]:
        """An output that was to be in place, and is not, may turn out to lie otherwise."""
        stage, problem = self._math.stages[number], self._problem
        others = {steps_of(problem, n) for n in inputs if self._math.stages[n].axes}
        if stage.axes and others - {steps_of(problem, number)}:
            raise ScheduleError(f"{stage.name} does not lie as the tensors beside it do.")
        return dense_strides(self._size.each(stage.shape), stage.layout)

    def _launch(self, parts: Sequence[_Part]) -> Launch:
        counts = [[m.sized(part.launch.block_count) for m in part.members] for part in parts]
        block = index.var("sibling", index.add(*(count for each in counts for count in each)))
        start, tables = index.ZERO, []
        for part, each in zip(parts, counts, strict=True):
            tables.append(_table(part, block, start))
            start = index.add(start, *each)
        body: Body = (tables[0],)
        for table in tables[1:]:
            body = (If(index.less(block, table.rows[0].start), body, (table,)),)
        unused = (index.var(f"sibling_{name}", 1) for name in "yz")
        launch = Launch((block, *unused), parts[0].launch.threads, body)
        limits.check_launch(launch, self._problem.target)
        return launch


def _own_buffers(program: Program) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(x for x in program.buffers if x is not program.counters))


def _table(part: _Part, block: Expr, start: Expr) -> Table:
    """The members' blocks follow each other from `start`."""
    first_counter, rows = index.var("first_counter", 2**30), []
    for member in part.members:
        rest, coordinates = index.sub(block, start), []
        extents = [member.sized(variable.args[0]) for variable in part.launch.blocks]
        for place, extent in enumerate(extents):
            is_last = all(later is index.ONE for later in extents[place + 1 :])
            coordinates.append(rest if is_last else index.mod(rest, extent))
            rest = index.ZERO if is_last else index.floordiv(rest, extent)
        rows.append(Row(start, member.buffers, (*member.sizes, *coordinates, member.first_counter)))
        start = index.add(start, index.mul(*extents))
    body = tuple(
        replace(s, counter=index.add(s.counter, first_counter)) if isinstance(s, LastBlock) else s
        for s in part.launch.body
    )
    variables = (*part.sizes, *part.launch.blocks, first_counter)
    return Table(block, part.buffers, variables, tuple(rows), body)
