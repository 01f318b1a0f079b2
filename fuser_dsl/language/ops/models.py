"""What elementwise ops mean on sizes and indices, which stay index arithmetic where they can."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.language.scalars import Facts, Scalar


def _magnitude(x: Expr) -> Expr:
    return index.maximum(index.maximum(x, index.mul(x, -1)), 0)


def _truncated(a: Expr, b: Expr) -> Expr:
    """a / b, rounded toward zero."""
    up, down = index.maximum(a, 0), index.maximum(index.mul(a, -1), 0)
    sign = index.ONE if index.bounds(b)[0] >= 0 else index.maximum(index.minimum(b, 1), -1)
    divisor = index.mul(sign, b)
    return index.mul(sign, index.sub(index.floordiv(up, divisor), index.floordiv(down, divisor)))


def _truncated_residue(a: Expr, b: Expr) -> Expr:
    if min(index.bounds(a)[0], index.bounds(b)[0]) >= 0:
        return index.mod(a, b)
    return index.sub(a, index.mul(_truncated(a, b), b))


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": index.add,
    "sub": index.sub,
    "mul": index.mul,
    "neg": lambda x: index.mul(x, -1),
    "abs": _magnitude,
    "floor_divide": index.floordiv,
    "remainder": index.mod,
    "div": _truncated,
    "mod": _truncated_residue,
    "fmod": _truncated_residue,
    "minimum": index.minimum,
    "maximum": index.maximum,
}

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "lt": index.less,
    "gt": lambda a, b: index.less(b, a),
    "le": lambda a, b: index.less(a, index.add(b, 1)),
    "ge": lambda a, b: index.less(b, index.add(a, 1)),
    "eq": index.equal,
}

MAX_TERMS = 64  # a sum of more than this is no index, and modelling it would take quadratic time


def model_of(name: str, operands: Sequence[Scalar], dtype: DataType) -> Expr | None:
    """The op's result as index arithmetic, unless narrow integers may have wrapped around."""
    if name not in _ARITHMETIC or not all(x.dtype().is_integer for x in operands):
        return None
    models = [x._model for x in operands]
    exact = dtype.itemsize >= 4 or name in ("minimum", "maximum", "remainder", "floor_divide")
    if not exact or any(len(model.args) > MAX_TERMS for model in models):
        return None
    if name == "mul" and len(index.terms(models[0])) * len(index.terms(models[1])) > MAX_TERMS:
        return None
    return _ARITHMETIC[name](*models)


def facts_of(name: str, operands: Sequence[Scalar]) -> Facts:
    """What the op's result, a boolean, says about indices."""
    if all(x.dtype().is_integer for x in operands) and (name in _COMPARISONS or name == "ne"):
        holds = _COMPARISONS.get(name, index.equal)(*(x._model for x in operands))
        return Facts(opposite(holds), holds) if name == "ne" else Facts(holds, opposite(holds))
    first, last = operands[0]._facts, operands[-1]._facts
    match name.removeprefix("logical_").removeprefix("bitwise_"):
        case "not":
            return Facts(first.when_false, first.when_true)
        case "and":
            return Facts(when_true=index.all_of(first.when_true, last.when_true))
        case "or":
            return Facts(when_false=index.all_of(first.when_false, last.when_false))
    return Facts()


def opposite(condition: Expr) -> Expr:
    """A condition that holds wherever `condition` fails."""
    return index.less(-1, condition.args[0]) if condition.op == "negative" else TRUE


def condition_of(name: str, operands: Sequence[Scalar]) -> Expr | None:
    """The op's result as a condition on indices, if it is one."""
    if name in _COMPARISONS and all(map(is_index, operands)):
        return _COMPARISONS[name](*(x._model for x in operands))
    values = [x._value for x in operands]
    pure = all(v.dtype is DataType.Bool and v.op in ("negative", "all", "const") for v in values)
    return index.all_of(*values) if pure and name.endswith("_and") else None


def is_index(x: Scalar) -> bool:
    return x.dtype() is DataType.Index or (x.dtype() is DataType.Int and x._value.op == "const")


def guarded(value: Expr, condition: Expr) -> Expr:
    """`value`, for use only where `condition` holds: each read in it learns of that."""

    def guard(node: Expr) -> Expr:
        if node.op != "read":
            return node
        narrowed = index.all_of(node.args[0], condition)
        return Expr("read", node.dtype, (narrowed, *node.args[1:]), node.value)

    return value if condition is TRUE else Rewriter(rule=guard)(value)
