"""Keeps track of a host program as it is written: its open blocks, and what may be used in them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import gcd
from typing import Any, TypeVar

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.problem import MAX_ALIGNMENT
from fuser_dsl.planning import host, layouts

Kind = TypeVar("Kind", bound=host.Variable)


@dataclass
class _Block:
    statements: list[host.Statement] = field(default_factory=list)
    variables: set[host.Variable] = field(default_factory=set)


class Blocks:
    """Kernels check nothing, so each tensor's layout is known here, from a meta tensor like it."""

    def __init__(self) -> None:
        self._open = [_Block()]
        self._names: dict[str, int] = {}
        self.examples: dict[host.Tensor, torch.Tensor] = {}
        self.bases: dict[host.Tensor, host.Tensor] = {}  # of each view
        self.awaited: dict[host.Tensor, host.Work] = {}  # what is yet to arrive
        self.unfinished: list[host.Work] = []

    @property
    def statements(self) -> list[host.Statement]:
        """Of the innermost block."""
        return self._open[-1].statements

    @property
    def depth(self) -> int:
        """How many loops and branches are open."""
        return len(self._open) - 1

    @contextmanager
    def block(self) -> Iterator[list[host.Statement]]:
        self._open.append(_Block())
        try:
            yield self.statements
        finally:
            self._open.pop()

    def name(self, stem: str) -> str:
        self._names[stem] = uses = self._names.get(stem, 0) + 1
        return stem if uses == 1 else f"{stem}_{uses}"

    def define(self, variable: Kind) -> Kind:
        self._open[-1].variables.add(variable)
        return variable

    def add(self, statement: host.Statement) -> None:
        self.statements.append(statement)
        self.note(statement)
        match statement:
            case host.Collective(work=work) | host.Exchange(work=work):
                self.unfinished.append(self.define(work))
            case host.Wait(work):
                self.unfinished = [other for other in self.unfinished if other is not work]
                self.awaited = {x: other for x, other in self.awaited.items() if other is not work}
            case host.Free(tensor):
                self._open[-1].variables.discard(tensor)

    def note(self, statement: host.Statement) -> None:
        """Learns the layout of the tensor that a statement makes."""
        match statement:
            case host.Allocate(tensor, strides) | host.Call(tensor, tuple() as strides):
                self.lay_out(tensor, strides)
            case host.View(tensor, base, strides, offset):
                self.lay_out(tensor, strides, self.examples[base].storage_offset() + offset, base)
            case host.Select(tensor, base, _):
                step, *strides_left = (whole := self.examples[base]).stride()
                self.lay_out(tensor, tuple(strides_left), gcd(whole.storage_offset(), step), base)

    def lay_out(
        self,
        tensor: host.Tensor,
        strides: layouts.Shape,
        offset: Any = 0,
        base: host.Tensor | None = None,
    ) -> None:
        offset %= MAX_ALIGNMENT
        memory = torch.empty(
            offset + layouts.span(tensor.shape, strides),
            dtype=tensor.dtype.torch_dtype,
            device="meta",
        )
        self.examples[self.define(tensor)] = memory.as_strided(tensor.shape, strides, offset)
        if base:
            self.bases[tensor] = self.root(base)

    def root(self, tensor: host.Tensor) -> host.Tensor:
        return self.bases.get(tensor, tensor)

    def is_local(self, variable: host.Variable) -> bool:
        return variable in self._open[-1].variables

    def use(self, x: object, kind: type[Kind]) -> Kind:
        if not isinstance(x, kind):
            given = (
                "a torch.Tensor. Declare it with `input`"
                if isinstance(x, torch.Tensor)
                else repr(x)
            )
            raise DefinitionError(f"expected a {kind.__name__} of the program, and got {given}.")
        if not any(x in block.variables for block in self._open):
            raise DefinitionError(
                f"{x} was freed, or made in a block that has ended, or in another program."
            )
        return x

    def tensor(self, x: object) -> host.Tensor:
        tensor = self.use(x, host.Tensor)
        if work := self.awaited.get(tensor) or self.awaited.get(self.root(tensor)):
            raise DefinitionError(f"{tensor} is still on its way, in {work}. Call `wait` first.")
        return tensor

    def number(self, x: object, whole: bool = True) -> host.Number:
        if isinstance(x, host.Formula):
            self.number(x.left, whole), self.number(x.right, whole)
            return x
        if isinstance(x, int) or (isinstance(x, float) and not whole):
            return x
        if not isinstance(x, host.Scalar) or (whole and x.dtype.is_float):
            raise DefinitionError(
                f"expected {'an integer' if whole else 'a number'}, and got {x!r}."
            )
        return self.use(x, host.Scalar)
