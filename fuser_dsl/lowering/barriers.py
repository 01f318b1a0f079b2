"""Puts a barrier between each write to an exchanged buffer and its reads, and the other way round.

It runs while guards are still masks on single statements, so every thread reaches every barrier.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from fuser_dsl.ir.expr import find
from fuser_dsl.lowering.nest import Barrier, Body, Buffer, For, LastBlock, Statement, Store, walk


@dataclass(frozen=True)
class _Accesses:
    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def __or__(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.read | other.read, self.written | other.written)

    def conflicts_with(self, other: _Accesses) -> bool:
        return bool(self.written & other.read or self.read & other.written)


def with_barriers(body: Body, exchanged: Set[Buffer]) -> Body:
    def accesses(statements: Iterable[Statement]) -> _Accesses:
        stores = [statement for statement in walk(statements) if isinstance(statement, Store)]
        loads = find("load", *(value for store in stores for value in store.values))
        return _Accesses(
            frozenset(load.value.buffer for load in loads) & exchanged,
            frozenset(buffer for store in stores for buffer in store.buffers) & exchanged,
        )

    def place(body: Body, pending: _Accesses) -> tuple[Body, _Accesses]:
        """`pending` is what may have happened since the last barrier."""
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Store | For):
                own = accesses([statement])
                if pending.conflicts_with(own):
                    result.append(Barrier())
                    pending = _Accesses()
            if isinstance(statement, Store):
                pending |= own
            elif isinstance(statement, For):
                inner, left = place(statement.body, pending)
                inner, left = place(inner, pending | left)  # what one turn leaves to the next
                statement, pending = replace(statement, body=inner), pending | left
            elif isinstance(statement, LastBlock):
                statement = replace(statement, body=place(statement.body, _Accesses())[0])
            elif isinstance(statement, Barrier):
                pending = _Accesses()
            result.append(statement)
        return tuple(result), pending

    return place(body, _Accesses())[0] if exchanged else body
