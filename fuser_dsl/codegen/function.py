"""Turns a program into one PrimFunc: the arguments, loops and branches that both targets share."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import assert_never

from tvm import tirx
from tvm.ir import PointerType, PrimType

from fuser_dsl.codegen.expressions import Expressions, Tir, number
from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.reducers import combined
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import Body, Buffer, For, If, Launch, Program, Statement, Store

_DLTENSOR_DATA, _DLTENSOR_BYTE_OFFSET = 1, 8  # fields of tvm_struct_get


def stored_type(dtype: DataType) -> str:
    return (dtype.bits if dtype.is_narrow or dtype is DataType.Bool else dtype).value


def sequence(lines: Sequence[Tir]) -> Tir:
    return tirx.SeqStmt(list(lines)) if len(lines) > 1 else lines[0] if lines else tirx.Evaluate(0)


class Function:
    """A subclass says how its target launches, allocates, stores and synchronises."""

    def __init__(self, program: Program) -> None:
        self.program, self.index_dtype = program, program.index_dtype.value
        self.variables: dict[Expr, Tir] = {}
        self.buffers: dict[Buffer, Tir] = {}
        self.lines: list[Tir] = []

    def expressions(self) -> Expressions:
        raise NotImplementedError

    def spelled_out(self, x: Expr) -> Expr:
        """`x` in ops that the target has."""
        raise NotImplementedError

    def compare_and_swap(self, buffer: Buffer, offset: Tir, old: Tir, new: Tir) -> Tir:
        """Atomically stores the bits `new` if the element has the bits `old`. Gives what it had."""
        raise NotImplementedError

    def register(self, dtype: str) -> Tir:
        """A new local buffer of one element."""
        raise NotImplementedError

    def launch(self, launch: Launch) -> None:
        raise NotImplementedError

    def store(self, store: Store) -> None:
        """Only the part of its guard that differs between lanes is left."""
        raise NotImplementedError

    def allocate(self, buffer: Buffer) -> None:
        raise NotImplementedError

    def synchronise(self, statement: nest.Synchronisation) -> None:
        raise NotImplementedError

    def drive(self, statement: nest.Engine) -> None:
        raise NotImplementedError

    def build(self) -> Tir:
        # Tensors come as bare handles: the runtime has checked them, and knows their strides.
        parameters = []
        for buffer in self.program.buffers:
            is_again = buffer in self.buffers  # an output in the place of an input
            handle = tirx.Var(f"{'again' if is_again else 'tensor'}{buffer.number}", "handle")
            start = tirx.tvm_struct_get(handle, 0, _DLTENSOR_DATA, "handle")
            skip = tirx.tvm_struct_get(handle, 0, _DLTENSOR_BYTE_OFFSET, "uint64")
            if not is_again:
                self.view(buffer, tirx.handle_add_byte_offset(start, skip), "global")
            parameters.append(handle)
        # A Python number arrives as an int64 or a float64.
        arrivals = {}
        for place, given in enumerate(self.program.scalars):
            if given.dtype is DataType.Index:
                arrived, dtype = given, self.index_dtype
            else:
                wide = DataType.Double if given.dtype.is_float else DataType.Int
                arrived, dtype = scalar.parameter(-1 - place, wide), wide.value
                arrivals[given] = scalar.cast(arrived, given.dtype)
            self.variables[arrived] = tirx.Var(f"scalar{place}", dtype)
            parameters.append(self.variables[arrived])
        for launch in self.program.launches:
            body = nest.rewritten(launch.body, Rewriter(arrivals)) if arrivals else launch.body
            self.launch(replace(launch, body=nest.rewritten(body, self.spelled_out)))
        attributes = {"global_symbol": self.program.entry_name, "tirx.noalias": True}
        return tirx.PrimFunc(parameters, sequence(self.lines)).with_attr(attributes)

    def declare(self, buffer: Buffer, scope: str, alignment: int | None = None) -> Tir:
        """The number after a user's name keeps it from being a keyword, or another buffer's."""
        name = (
            f"{re.sub('[^A-Za-z0-9]+', '_', buffer.name)[:32].strip('_0123456789')}_{buffer.number}"
        )
        size = max(1, int(min(index.bounds(buffer.size)[1], 2**62)))
        self.buffers[buffer] = tirx.decl_buffer(
            (tirx.IntImm("int32" if size < 2**31 else "int64", size),),
            stored_type(buffer.dtype),
            name if name[0] != "_" else f"b{name}",
            scope=scope,
            data_alignment=alignment or buffer.alignment,
            layout=None,
        )
        return self.buffers[buffer]

    def view(self, buffer: Buffer, address: Tir, scope: str) -> None:
        """Declares `buffer` over memory that is already there."""
        pointer = tirx.reinterpret(PointerType(PrimType(stored_type(buffer.dtype)), scope), address)
        self.lines.append(tirx.DeclBuffer(self.declare(buffer, scope), data=pointer))

    @contextmanager
    def block(self) -> Iterator[list[Tir]]:
        """Collects the lines written meanwhile, apart from those around them."""
        outer = self.lines, dict(self.variables)
        self.lines = []
        yield self.lines
        self.lines, self.variables = outer

    def nested(self, body: Body) -> Tir:
        with self.block() as lines:
            self.body(body)
        return sequence(lines)

    def scalar(self, x: Expr) -> Tir:
        return self.expressions().scalar(x)

    def unflatten(self, blocks: Sequence[Expr], flat: Expr) -> None:
        """Derives the three indices of a block, or of a thread, from its number."""
        for variable in blocks:
            expressions = self.expressions()
            own = expressions.scalar(index.mod(flat, variable.args[0]))
            self.variables[variable] = expressions.named(own)
            flat = index.floordiv(flat, variable.args[0])

    def body(self, body: Body) -> None:
        for condition, run in groupby(body, _uniform_guard):
            if condition is TRUE:
                for statement in run:
                    self.statement(statement)
                continue
            drop = Rewriter(dict.fromkeys(index.conjuncts(condition), TRUE))
            self.statement(If(condition, nest.rewritten(tuple(run), drop)))

    def statement(self, statement: Statement) -> None:
        match statement:
            case Store():
                self.store(statement)
            case If():
                self.branch(statement)
            case For():
                self.loop(statement)
            case nest.Table():
                self.table(statement)
            case nest.Allocate(buffer):
                self.allocate(buffer)
            case nest.Barrier() | nest.Commit() | nest.Wait() | nest.LastBlock():
                self.synchronise(statement)
            case nest.BulkCopy() | nest.Fill() | nest.Use() | nest.Release() | nest.Roles():
                self.drive(statement)
            case nest.Mma() | nest.Batch() | nest.Settle():
                self.drive(statement)
            case _:
                assert_never(statement)

    def branch(self, branch: If) -> None:
        condition = number(1, "bool") if branch.condition is TRUE else self.scalar(branch.condition)
        otherwise = self.nested(branch.otherwise) if branch.otherwise else None
        self.lines.append(tirx.IfThenElse(condition, self.nested(branch.body), otherwise))

    def table(self, table: nest.Table) -> None:
        """What differs between rows is found by halving, and passed on through registers."""
        touched = {load.value.buffer for load in nest.loads(table.body)}
        touched |= {buffer for store in nest.stores(table.body) for buffer in store.buffers}
        columns = {
            x: column
            for x, *column in zip(
                (*table.buffers, *table.variables),
                *((*row.buffers, *row.values) for row in table.rows),
                strict=True,
            )
            if x in touched or isinstance(x, Expr)
        }
        with self.block() as lines:
            cells = {
                x: self.register(self.index_dtype if isinstance(x, Expr) else "int64")
                for x, column in columns.items()
                if len(set(column)) > 1
            }

            def search(low: int, high: int) -> Tir:
                with self.block() as inner:
                    if high - low > 1:
                        middle = (low + high) // 2
                        before = self.scalar(index.less(table.key, table.rows[middle].start))
                        inner.append(
                            tirx.IfThenElse(before, search(low, middle), search(middle, high))
                        )
                    for x, cell in cells.items() if high - low == 1 else ():
                        inner.append(tirx.BufferStore(cell, self._cell(columns[x][low]), [0]))
                return sequence(inner)

            lines.append(search(0, len(table.rows)))
            found = {
                x: self.expressions().bound(tirx.BufferLoad(cell, [0])) for x, cell in cells.items()
            }
            for x, (first, *_) in columns.items():
                if isinstance(x, Expr):
                    self.variables[x] = (
                        found[x] if x in found else self.expressions().named(self.scalar(first))
                    )
                elif x in found:
                    self.view_at(x, found[x])
                else:
                    self.buffers[x] = self.buffers[first]
            self.body(table.body)
        self.lines.append(tirx.IfThenElse(number(1, "bool"), sequence(lines), None))

    def _cell(self, x: Buffer | Expr) -> Tir:
        return self.scalar(x) if isinstance(x, Expr) else self.address_of(x)

    def address_of(self, buffer: Buffer) -> Tir:
        """As an int64."""
        return tirx.Cast(
            "int64", tirx.reinterpret("uint64", tirx.buffer_data(self.buffers[buffer]))
        )

    def view_at(self, buffer: Buffer, address: Tir) -> None:
        self.view(buffer, tirx.reinterpret("handle", tirx.Cast("uint64", address)), "global")

    def combine(self, buffer: Buffer, offset: Expr, value: Expr, combiner: str) -> None:
        """An atomic update of one element: it tries again until no other has come between."""
        dtype, bits, expressions = buffer.dtype, buffer.dtype.bits, self.expressions()
        place, given = (expressions.named(expressions.scalar(x)) for x in (offset, value))
        seen, pending = self.register(bits.value), self.register("int32")
        guess = tirx.reinterpret(
            bits.value, expressions.named(tirx.BufferLoad(self.buffers[buffer], [place]))
        )
        self.lines += [
            tirx.BufferStore(seen, guess, [0]),
            tirx.BufferStore(pending, number(1, "int32"), [0]),
        ]
        held, added = Expr("held", bits), Expr("added", dtype)
        convert = scalar.cast if dtype is DataType.Bool else scalar.bitcast
        result = convert(combined(combiner, convert(held, dtype), added), bits)
        with self.block() as lines:
            old = self.expressions().bound(tirx.BufferLoad(seen, [0]))
            self.variables |= {held: old, added: given}
            new = self.scalar(self.spelled_out(result))
            found = self.expressions().bound(self.compare_and_swap(buffer, place, old, new))
            self.lines += [
                tirx.BufferStore(seen, found, [0]),
                tirx.BufferStore(pending, tirx.Cast("int32", tirx.NE(found, old)), [0]),
            ]
        is_pending = tirx.NE(tirx.BufferLoad(pending, [0]), number(0, "int32"))
        self.lines.append(tirx.While(is_pending, sequence(lines)))

    def loop(self, loop: For) -> None:
        first, count = self.turns(loop)
        variable = tirx.Var(loop.var.value, self.index_dtype)
        with self.block() as lines:
            self.variables[loop.var] = variable
            if loop.start is not first:
                expressions = self.expressions()
                shifted = tirx.Add(variable, expressions.scalar(loop.start))
                self.variables[loop.var] = expressions.named(shifted)
            self.body(loop.body)
        kind = tirx.ForKind.UNROLLED if loop.kind is ParallelType.unroll else tirx.ForKind.SERIAL
        self.lines.append(tirx.For(variable, self.scalar(first), count, kind, sequence(lines)))

    def turns(self, loop: For) -> tuple[Expr, Tir]:
        """The first value of TVM's variable, and how many it takes. LLVM's must start at zero."""
        return index.ZERO, self.scalar(index.sub(loop.stop, loop.start))


def _uniform_guard(statement: Statement) -> Expr:
    """The part of a write's guard that is the same in every lane."""
    parts = index.conjuncts(statement.guard) if isinstance(statement, nest.Write) else ()
    return index.all_of(*(part for part in parts if not nest.varies_by_lane(part)))
