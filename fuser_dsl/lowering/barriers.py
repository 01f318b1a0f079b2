"""Puts a barrier between each write to an exchanged buffer and its reads, and the other way round.

It runs while guards are still masks on single statements, so every thread reaches every barrier.
A buffer that other blocks write needs barriers of the whole cluster, and one before the first write
too, since a block has no shared memory until it has started.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import assert_never

from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import (
    Allocate,
    Barrier,
    Body,
    Buffer,
    Commit,
    For,
    If,
    LastBlock,
    Statement,
    Store,
    Table,
    Wait,
)


@dataclass(frozen=True)
class _Accesses:
    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def __or__(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.read | other.read, self.written | other.written)

    def __and__(self, buffers: Set[Buffer]) -> _Accesses:
        return _Accesses(self.read & buffers, self.written & buffers)

    def conflicts_with(self, other: _Accesses) -> Set[Buffer]:
        return self.written & other.read | self.read & other.written


def with_barriers(
    body: Body, exchanged: Set[Buffer], rotating: Set[Buffer] = frozenset(), cluster: int = 1
) -> Body:
    """After a bulk store from a tile that is `rotating`, the next write goes to another slot."""
    remote = frozenset(x for s in nest.stores(body) if s.block is not None for x in s.buffers)

    def after(barrier: Barrier, pending: _Accesses) -> _Accesses:
        return pending & remote if barrier.blocks == 1 else _Accesses()

    def accesses(statements: Iterable[Statement]) -> _Accesses:
        body = tuple(statements)
        read = nest.reads(body)
        read |= {buffer for s in nest.stores(body) if s.atomic for buffer in s.buffers}
        return _Accesses(
            frozenset(read & exchanged),
            frozenset(buffer for s in nest.stores(body) for buffer in s.buffers) & exchanged,
        )

    def place(body: Body, pending: _Accesses) -> tuple[Body, _Accesses]:
        """`pending` is what may have happened since the last barrier."""
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, nest.Write | For | If):
                own = accesses([statement])
                if conflicts := pending.conflicts_with(own):
                    result.append(barrier := Barrier(blocks=cluster if conflicts & remote else 1))
                    pending = after(barrier, pending)
            match statement:
                case Store() | nest.Mma() | nest.BulkCopy():
                    pending |= replace(own, read=own.read - rotating)
                case nest.Use():
                    inner, pending = place(statement.body, pending)
                    statement = replace(statement, body=inner)
                case For():
                    inner, left = place(statement.body, pending)
                    inner, left = place(inner, pending | left)  # what one turn leaves to the next
                    statement, pending = replace(statement, body=inner), pending | left
                case LastBlock():
                    statement = replace(statement, body=place(statement.body, _Accesses())[0])
                case Barrier():
                    pending = after(statement, pending)
                case If():  # it skips terms of a sum, and holds no exchange of its own
                    assert not own.conflicts_with(own)
                    pending |= own
                case Table() | nest.Roles() | nest.Batch() | nest.Settle():
                    raise AssertionError("these are made only after barriers are placed")
                case Allocate() | Commit() | Wait() | nest.Fill() | nest.Release():
                    pass
                case _:
                    assert_never(statement)
            result.append(statement)
        return tuple(result), pending

    return place(body, _Accesses(read=remote))[0] if exchanged else body
