"""A tensor's root, logical, loop and allocation domains, read off its stage and its loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.schedule import ParallelType
from fuser_dsl.language import schedulable as scheduling
from fuser_dsl.language.inspection import printing

if TYPE_CHECKING:
    from fuser_dsl.language.scalars import Scalar
    from fuser_dsl.language.tensor import TensorView


@dataclass(frozen=True, repr=False)
class IterDomain(printing.Printable, scheduling.IterDomain):
    """An axis of a tensor: a loop, or one that loops were made from."""

    before_reshape: bool = False  # it belongs to the root domain, or lies between that and logical

    @property
    def _owner(self) -> TensorView:
        return cast("TensorView", self.tensor)

    def __str__(self) -> str:
        return printing.axis_text(self._owner, self.term)

    __repr__ = __str__

    def extent(self) -> Scalar:
        return self._owner._definition._scalar(axes.extent(self.term))

    def is_broadcast(self) -> bool:
        return printing.is_broadcast(self.term)

    def is_iteration(self) -> bool:
        return not (self.is_reduction() or self.is_broadcast())

    def get_parallel_type(self) -> ParallelType:
        return printing.binding(self._owner, self.term)

    def is_parallelized(self) -> bool:
        return self.get_parallel_type() is not ParallelType.serial

    def definition(self) -> Split | Merge | None:
        """The split or merge that made this axis, in a schedule or in a reshape."""
        term = self.term
        if self.before_reshape or term.op in axes.LEAVES:
            return self._undone()
        if term.op == "join":
            return Merge(self._others(*term.args[:2]), (self,))
        return Split(self._others(term.args[0]), self._others(*axes.parts(term)))

    def _undone(self) -> Split | Merge | None:
        """A reshape's read says how to get back to its operand, so its terms are inverses."""
        for term in axes.lineage(printing.root_terms(self._owner._scheduled)):
            if self.term in axes.children(term):
                if term.op == "join":
                    return Split(self._earlier(term), self._earlier(*term.args[:2]))
                return Merge(self._earlier(*axes.parts(term)), (self,))
        return None

    def _others(self, *terms: Expr) -> tuple[IterDomain, ...]:
        return tuple(IterDomain(self.tensor, term) for term in terms)

    def _earlier(self, *terms: Expr) -> tuple[IterDomain, ...]:
        return tuple(IterDomain(self.tensor, term, term.op != "root") for term in terms)


@dataclass(frozen=True)
class _Transform:
    _inputs: tuple[IterDomain, ...]
    _outputs: tuple[IterDomain, ...]

    def input(self, index: int) -> IterDomain:
        return self._inputs[index]

    def output(self, index: int) -> IterDomain:
        return self._outputs[index]

    def outer(self) -> IterDomain:
        return max(self._inputs, self._outputs, key=len)[0]

    def inner(self) -> IterDomain:
        return max(self._inputs, self._outputs, key=len)[1]

    def get_op_string(self) -> str:
        return type(self).__name__


class Split(_Transform):
    """One axis became `outer()` and `inner()`."""


class Merge(_Transform):
    """`outer()` and `inner()` became one axis."""


@dataclass(frozen=True)
class TensorDomain(printing.Printable):
    _tensor: TensorView

    def __str__(self) -> str:
        return printing.domain_text(self._tensor)

    @property
    def _stage(self) -> Stage:
        return self._tensor._scheduled

    def get_root_domain(self) -> list[IterDomain]:
        """The axes before a reshape or a permutation. Other tensors have none."""
        terms = printing.root_terms(self._stage)
        return [IterDomain(self._tensor, x, x.op != "root") for x in terms if x is not index.ZERO]

    def get_logical_domain(self) -> list[IterDomain]:
        """The axes as declared, with those that are reduced."""
        return [IterDomain(self._tensor, term) for term in printing.logical_terms(self._stage)]

    def get_loop_domain(self) -> list[IterDomain]:
        return [IterDomain(self._tensor, term) for term in printing.placement(self._tensor).axes]

    def get_allocation_domain(self) -> list[IterDomain]:
        """The order in memory, outermost first, if one was asked for."""
        declared = [self._stage.axes[axis] for axis in self._stage.layout or ()]
        terms = printing.placement(self._tensor).allocation or declared
        return [IterDomain(self._tensor, term) for term in terms]

    def get_maybe_root_domain(self) -> list[IterDomain]:
        return self.get_root_domain() or self.get_logical_domain()

    def get_maybe_allocation_domain(self) -> list[IterDomain]:
        return self.get_allocation_domain() or self.get_logical_domain()
