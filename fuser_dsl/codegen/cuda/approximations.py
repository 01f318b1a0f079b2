"""The cheaper functions that a kernel with matrix instructions may use.

Its tensor cores wait while it evaluates them, and its factors have at most 11 bits anyway.
"""

from __future__ import annotations

from collections.abc import Callable
from math import e, log2

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.ir.scalar import apply
from fuser_dsl.lowering.nest import Program


def allowed_in(program: Program) -> Callable[[Expr], Expr]:
    """The fast `tanh` is good to 11 bits, so it is only for results that keep no more."""
    if not program.has_matrix_instructions:
        return lambda x: x
    kept = (output.buffer.dtype for output in program.outputs)
    is_coarse = all(dtype.is_narrow for dtype in kept if dtype.is_float)
    direct = {"exp2", "div", *["tanh"] * is_coarse}

    def rule(x: Expr) -> Expr:
        if x.dtype is not DataType.Float:
            return x
        if x.op == "exp":
            return _power(x.args[0], log2(e))
        if x.op == "sigmoid":
            return apply("reciprocal", apply("add", _power(x.args[0], -log2(e)), 1))
        return Expr(f"fast_{x.op}", x.dtype, x.args) if x.op in direct else x

    return Rewriter(rule=rule)


def _power(x: Expr, scale: float) -> Expr:
    return Expr("fast_exp2", x.dtype, (apply("mul", x, scale),))
