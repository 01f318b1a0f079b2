"""The loop nest: what a schedule lowers to, and what code generation and the simulator run.

A program is a series of launches. Each runs its body once for every thread of every block; on the
CPU a block is one task of a parallel region, and has one thread. Bound loops do not appear as
loops: their variables are `Launch.blocks` and `Launch.threads`.

Beside the ops of `ir.scalar` and `ir.index`, expressions hold:

- `load`: an element of a buffer, or junk, without touching memory, where its condition fails.
- `lane`: the lane of a vectorized statement. All its lanes read before any of them writes.
- `shuffle`: a value in the thread of the same warp whose number differs by an exclusive or.

A value is evaluated by the statement that holds it, so equal loads in two statements may differ.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, assert_never

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find, spell
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Target
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import MemoryType, ParallelType


@dataclass(frozen=True)
class Buffer:
    """Flat storage. Its name is for people, and no part of its identity."""

    number: int
    dtype: DataType
    memory: MemoryType
    size: Expr  # in elements
    alignment: int = MAX_ALIGNMENT  # in bytes
    name: str = field(default="", compare=False, repr=False)


class Access(NamedTuple):
    buffer: Buffer
    # How many lanes move at once. More than 1 promises that the lanes are consecutive elements
    # and, on CUDA, that each such group is aligned to its size and shares one condition.
    width: int = 1


def load(buffer: Buffer, offset: Expr, condition: Expr = TRUE, width: int = 1) -> Expr:
    return Expr("load", buffer.dtype, (condition, offset), Access(buffer, width))


def lane(count: int) -> Expr:
    return Expr("lane", DataType.Index, (index.lift(count),))


def varies_by_lane(x: Expr) -> bool:
    return bool(find("lane", x))


def steady(x: Expr, lane: Expr) -> tuple[Expr | None, int]:
    """(b, k) such that `x` is b + k * lane, where b is None if it too varies with the lane."""
    step = index.terms(x).get(lane, 0)
    base = index.sub(x, index.mul(lane, step))
    return None if varies_by_lane(base) else base, step


def shuffle(value: Expr, distance: int) -> Expr:
    """Every thread of the warp must reach it together."""
    return Expr("shuffle", value.dtype, (value,), distance)


@dataclass(frozen=True)
class Store:
    """Writes each value to its buffer at `offset`, all at once, in lanes where `guard` holds."""

    buffers: tuple[Buffer, ...]
    offset: Expr
    values: tuple[Expr, ...]
    guard: Expr = TRUE
    lanes: int = 1
    width: int = 1  # as in Access
    asynchronous: bool = False  # a copy that is sure to have landed only after Commit and Wait
    streaming: bool = False  # on the CPU: wide, aligned to 16 bytes, and not to be kept in cache
    # Other threads or lanes may come to the same element. With "set" any one value stays; with a
    # key of COMBINERS each is combined with what is there, and none is lost.
    atomic: str | None = None


@dataclass(frozen=True)
class For:
    """Runs `var` over [start, stop). The extent of `var` bounds it."""

    var: Expr
    start: Expr
    stop: Expr
    body: Body
    kind: ParallelType = ParallelType.serial  # or unroll, or unswitch


@dataclass(frozen=True)
class If:
    condition: Expr  # the same in every lane
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Allocate:
    """Gives a local or shared buffer to the rest of the enclosing body, holding nothing yet."""

    buffer: Buffer


@dataclass(frozen=True)
class Barrier:
    """Waits for every thread of the block, and orders their accesses to memory."""


@dataclass(frozen=True)
class Commit:
    """Closes a group of this thread's asynchronous copies, which may be empty."""


@dataclass(frozen=True)
class Wait:
    """Waits until at most the last `pending` of this thread's groups are in flight."""

    pending: int


@dataclass(frozen=True)
class LastBlock:
    """Of the `count` blocks that share a counter, the last to arrive runs `body`.

    It sees what the others wrote, and leaves the counter zero. Arriving is a barrier.
    """

    counter: Expr  # an offset into `Program.counters`
    count: Expr
    body: Body


class Row(NamedTuple):
    start: Expr  # the least key that chooses it
    buffers: tuple[Buffer, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Table:
    """Runs `body` with `buffers` and `variables` standing for those of the row that `key` is in."""

    key: Expr
    buffers: tuple[Buffer, ...]
    variables: tuple[Expr, ...]
    rows: tuple[Row, ...]  # by their starts
    body: Body


Synchronisation = Barrier | Commit | Wait | LastBlock  # only where blocks have threads
Statement = Store | For | If | Table | Allocate | Synchronisation
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Launch:
    blocks: tuple[Expr, ...]  # the variables along x, y and z; their extents are the grid
    threads: tuple[Expr, ...]  # likewise within a block, with constant extents
    body: Body

    @property
    def block_count(self) -> Expr:
        return index.mul(*(var.args[0] for var in self.blocks))

    @property
    def thread_count(self) -> int:
        return int(index.mul(*(var.args[0] for var in self.threads)).value)


@dataclass(frozen=True)
class Storage:
    """What a schedule decided for one tensor."""

    memory_type: MemoryType | None  # None: it is inlined
    shape: tuple[Expr, ...]
    computed: Expr  # how many elements the whole program computes


@dataclass(frozen=True)
class Output:
    tensor: Ref  # in the unscheduled math
    buffer: Buffer  # an input's, if the kernel overwrites that
    strides: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """One kernel. It is called with a tensor for each of `buffers`, then `scalars`.

    Its sizes are constants, or expressions of the `index.argument`s among the scalars.
    """

    target: Target
    inputs: tuple[Buffer, ...]  # the tensor inputs, in order
    outputs: tuple[Output, ...]  # each of the math's outputs and updates once, unless an input
    scratch: tuple[Buffer, ...]  # uninitialised
    counters: Buffer | None  # int32, all zero before and after
    scalars: tuple[Expr, ...]  # the scalar inputs in order, then the sizes of `Problem.dynamic`
    launches: tuple[Launch, ...]
    index_dtype: DataType  # Int32 or Int
    tensors: Mapping[int, Storage]  # by stage
    name: str = "fuser_dsl"  # an identifier, for profiles

    @property
    def entry_name(self) -> str:
        """Of its function. The CUDA compiler learns the architecture from it."""
        return f"{self.name}_{self.target.arch}" if self.target.is_cuda else self.name

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        counters = (self.counters,) if self.counters else ()
        return (*self.inputs, *(out.buffer for out in self.outputs), *self.scratch, *counters)

    @property
    def is_repeatable(self) -> bool:
        """Whether no rounding depends on the order in which threads come to an element."""
        every = (store for launch in self.launches for store in stores(launch.body))
        return not any(s.atomic in ("sum", "prod") and s.buffers[0].dtype.is_float for s in every)

    def overwritten(self, output: Output) -> int | None:
        """Which of `inputs` is also this output. The kernel is given that tensor twice."""
        return self.inputs.index(output.buffer) if output.buffer in self.inputs else None

    @cached_property
    def digest(self) -> str:
        """Identifies everything that the generated code depends on, and no name."""
        target = self.target
        parts: list[object] = [target.arch, self.index_dtype, self.buffers]
        held = list(self.scalars)
        for launch in self.launches:
            held += [*launch.blocks, *launch.threads]
            parts.append("launch")
            for statement in walk(launch.body):
                held += expressions(statement)
                parts.append((_attributes(statement), list(map(len, bodies(statement)))))
        return hashlib.sha256(f"{parts}{spell(held)}".encode()).hexdigest()


# Each function below names every kind of statement, so that the type checker finds a new one.


def _attributes(statement: Statement) -> Statement:
    """All that `statement` says besides its expressions and the statements inside it."""
    (bare,) = rewritten((with_bodies(statement, lambda _: ()),), lambda _: TRUE)
    return bare


def bodies(statement: Statement) -> tuple[Body, ...]:
    match statement:
        case If():
            return statement.body, statement.otherwise
        case For() | Table() | LastBlock():
            return (statement.body,)
        case Store() | Allocate() | Barrier() | Commit() | Wait():
            return ()
    assert_never(statement)


def with_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    """`statement` with `change` applied to each body directly inside it."""
    match statement:
        case If():
            return If(statement.condition, change(statement.body), change(statement.otherwise))
        case For() | Table() | LastBlock():
            return replace(statement, body=change(statement.body))
        case Store() | Allocate() | Barrier() | Commit() | Wait():
            return statement
    assert_never(statement)


def is_collective(statement: Statement) -> bool:
    """Whether the threads of a block, or of a warp, must all reach `statement` together."""
    match statement:
        case Store():
            return bool(find("shuffle", *statement.values))
        case Barrier() | Commit() | Wait() | LastBlock():
            return True
        case For() | If() | Table() | Allocate():
            return False
    assert_never(statement)


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement in `body`, at any depth, in order."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from walk(inner)


def expressions(statement: Statement) -> tuple[Expr, ...]:
    """Those that `statement` itself holds."""
    match statement:
        case Store():
            return statement.offset, statement.guard, *statement.values
        case For():
            return statement.var, statement.start, statement.stop
        case If():
            return (statement.condition,)
        case LastBlock():
            return statement.counter, statement.count
        case Table():
            cells = (x for row in statement.rows for x in (row.start, *row.values))
            return statement.key, *statement.variables, *cells
        case Allocate() | Barrier() | Commit() | Wait():
            return ()
    assert_never(statement)


def loads(body: Iterable[Statement]) -> list[Expr]:
    """Every load in `body`, at any depth."""
    return find("load", *(x for statement in walk(body) for x in expressions(statement)))


def stores(body: Iterable[Statement]) -> list[Store]:
    return [statement for statement in walk(body) if isinstance(statement, Store)]


def rewritten(body: Body, rewrite: Callable[[Expr], Expr]) -> Body:
    """`body` with `rewrite` applied to every expression in it."""

    def one(s: Statement) -> Statement:
        match s:
            case Store():
                values = tuple(map(rewrite, s.values))
                s = replace(s, offset=rewrite(s.offset), values=values, guard=rewrite(s.guard))
            case For():
                s = replace(s, var=rewrite(s.var), start=rewrite(s.start), stop=rewrite(s.stop))
            case If():
                s = replace(s, condition=rewrite(s.condition))
            case LastBlock():
                s = replace(s, counter=rewrite(s.counter), count=rewrite(s.count))
            case Table():
                rows = (
                    Row(rewrite(x.start), x.buffers, (*map(rewrite, x.values),)) for x in s.rows
                )
                variables = tuple(map(rewrite, s.variables))
                s = replace(s, key=rewrite(s.key), variables=variables, rows=tuple(rows))
            case Allocate() | Barrier() | Commit() | Wait():
                pass
            case _:
                assert_never(s)
        return with_bodies(s, lambda inner: rewritten(inner, rewrite))

    return tuple(map(one, body))
