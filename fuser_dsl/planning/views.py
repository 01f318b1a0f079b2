"""Stages that need no kernel, since other strides over the same memory say all that they do."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from fuser_dsl.ir import axes, index
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning.layouts import Shape, is_packed, packed_strides


@dataclass(frozen=True)
class StridedView:
    """A strided look at the memory of `base`."""

    base: Ref
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def distinct(self) -> int:
        """How many elements it shows, those that a zero stride repeats counted once."""
        return prod(
            n for n, stride in zip(self.shape, self.strides, strict=True) if stride or not n
        )


def moved(stage: Stage) -> Expr | None:
    """The read that is all of a shape op. A copy, or a tensor in index notation, is not one."""
    if not stage.is_elementwise or len(stage.values) != 1 or stage.is_copy or stage.op == "compute":
        return None
    read = stage.values[0]
    return read if read.op == "read" and stage.dtypes == (read.dtype,) else None


def through(problem: Problem, number: int, source: StridedView) -> StridedView | None:
    """The stage as a window on the same memory as its operand, if it is one."""
    stage, shape = problem.math.stages[number], problem.shape(number)
    if (read := moved(stage)) is None:
        return None
    if 0 in shape:
        return StridedView(source.base, shape, packed_strides(shape, stage.layout))
    roots = axes.roots(shape)
    given = {size: index.lift(n) for size, n in problem.sizes.items()}
    given |= {
        a: index.ZERO if n == 1 else r for a, r, n in zip(stage.axes, roots, shape, strict=True)
    }
    condition, *indices = Rewriter(given, _arithmetic).each(read.args)
    address = index.terms(index.add(source.offset, *map(index.mul, indices, source.strides)))
    offset, strides = address.pop(index.ONE, 0), tuple(address.pop(root, 0) for root in roots)
    if condition is not TRUE or address or min(strides, default=0) < 0:
        return None
    if is_packed(shape, strides, stage.layout):
        return StridedView(source.base, shape, packed_strides(shape, stage.layout), offset)
    return StridedView(source.base, shape, strides, offset) if stage.layout is None else None


def _arithmetic(x: Expr) -> Expr:
    return axes.arithmetic(x) if x.op in ("join", *axes.PARTS) else x
