"""Turns expressions into TIR: the part that both targets share.

Nodes are built with constructors, since TVM's operators fold floats as if they were reals. Narrow
floats travel as their bits, and booleans are stored as bytes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tvm import tirx

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, postorder

Tir = Any  # a TIR expression, statement or buffer

_NESTING = 5  # deeper expressions are named, which keeps both the code and TVM's stack shallow
_HEAVIEST = 2000  # TVM analyses a value with its names written out, so heavier ones are sealed
_COMPARISONS = {"lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ}
_ARITHMETIC = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul}
_SELECTIONS = ("maximum", "minimum", "abs", "truncdiv", "truncmod")
_BITWISE = {
    "and": tirx.BitwiseAnd,
    "or": tirx.BitwiseOr,
    "xor": tirx.BitwiseXor,
    "shl": tirx.LShift,
    "shr": tirx.RShift,
}


class Value(NamedTuple):
    tir: Tir
    lanes: int = 1
    depth: int = 0  # since the last name
    weight: int = 1  # in nodes, with every name written out


def vector(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def splat(x: Tir, lanes: int) -> Tir:
    return x if lanes == 1 else tirx.Broadcast(x, lanes)


def number(value: float, dtype: str, lanes: int = 1) -> Tir:
    if dtype.startswith("float"):
        return splat(tirx.FloatImm(dtype, float(value)), lanes)
    if value >= 2**63:
        return tirx.Cast(vector(dtype, lanes), number(value - 2**64, "int64", lanes))
    if value == -(2**63):  # no C literal has this value
        return tirx.Sub(number(value + 1, dtype, lanes), number(1, dtype, lanes))
    return splat(tirx.IntImm(dtype, int(value)), lanes)


class Expressions:
    """Evaluates the expressions of one statement, adding the bindings that they need to `lines`."""

    def __init__(self, index_dtype: str, variables: dict[Expr, Tir], lines: list[Tir]) -> None:
        self.index_dtype, self.lines = index_dtype, lines
        self._values = {node: Value(variable) for node, variable in variables.items()}

    # What a target supplies.

    def special(self, node: Expr, args: Sequence[Value], lanes: int) -> Tir:
        """A load, a lane or another op that only this target has."""
        raise NotImplementedError

    def function(self, op: str, dtype: str, args: Sequence[Tir], lanes: int) -> Tir:
        """A floating-point function."""
        raise NotImplementedError

    def product(self, a: Tir, b: Tir, dtype: str) -> Tir:
        """A float product that is rounded, whatever uses it."""
        raise NotImplementedError

    def wrapping(self, op: str, a: Tir, b: Tir, dtype: DataType, lanes: int) -> Tir:
        """An integer sum, difference or product that wraps around."""
        raise NotImplementedError

    def convert_narrow(self, x: Tir, source: DataType, dtype: DataType, lanes: int) -> Tir:
        """Between float32 and the bits of a narrow float."""
        raise NotImplementedError

    def sealed(self, x: Tir) -> Tir:
        """A name for `x` that TVM cannot see through."""
        raise NotImplementedError

    def type(self, dtype: DataType) -> str:
        if dtype is DataType.Index:
            return self.index_dtype
        return (dtype.bits if dtype.is_narrow else dtype).value

    def constant(self, value: float, dtype: DataType) -> Tir:
        if dtype.is_narrow:
            rounded = torch.tensor(value, dtype=dtype.torch_dtype, device="cpu")
            value = rounded.view(dtype.bits.torch_dtype).item()
        return number(value, self.type(dtype))

    def named(self, x: Tir) -> Tir:
        if isinstance(x, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return x
        return self.bound(x)

    def reinterpreted(self, x: Tir, dtype: str) -> Tir:
        """CUDA does this through a pointer, so even a literal needs a name."""
        return tirx.reinterpret(dtype, x if isinstance(x, tirx.Var) else self.bound(x))

    def bound(self, x: Tir) -> Tir:
        variable = tirx.Var("t", x.ty)
        self.lines.append(tirx.Bind(variable, x))
        return variable

    def evaluate(self, roots: Iterable[Expr]) -> list[Value]:
        """All memory has been read by the time it returns."""
        roots, values = list(roots), self._values
        nodes = postorder(roots, stop=lambda node: node in values or node.op == "lane")
        nodes = [node for node in nodes if node not in values]
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        for node in nodes:
            args = [values[arg] for arg in node.args] if node.op != "lane" else []
            lanes = max((arg.lanes for arg in args), default=1)
            lanes = node.args[0].value if node.op == "lane" else lanes
            tir = self._node(node, args, lanes)
            depth = 1 + max((arg.depth for arg in args), default=0)
            shared = uses[node] > 1 and node.op not in ("lane", "linear")
            if shared or depth > _NESTING or node.op in ("load", "words", "shuffle"):
                tir, depth = self.named(tir), 0
            if (weight := 1 + _mentions(node) * sum(arg.weight for arg in args)) > _HEAVIEST:
                tir, depth, weight = self.sealed(tir), 0, 1
            values[node] = Value(tir, lanes, depth, weight)
        return [values[root] for root in roots]

    def scalar(self, x: Expr) -> Tir:
        (value,) = self.evaluate([x])
        assert value.lanes == 1
        return value.tir

    @staticmethod
    def broadcast(value: Value, lanes: int) -> Tir:
        return value.tir if value.lanes == lanes else splat(value.tir, lanes)

    def _node(self, node: Expr, values: Sequence[Value], lanes: int) -> Tir:
        op, dtype = node.op, node.dtype
        if op == "const":
            return self.constant(node.value, dtype)
        if op in ("load", "lane", "shuffle", "words", "element", "rare", "column"):
            return self.special(node, values, lanes)
        args = [self.broadcast(value, lanes) for value in values]
        operand = node.args[0].dtype
        if op == "where":
            return tirx.Select(*args)
        if op == "bitcast":
            return self.reinterpreted(args[0], vector(self.type(dtype), lanes))
        if op == "cast":
            return self.converted(args[0], operand, dtype, lanes)
        if dtype is DataType.Index or op == "negative":
            return self._index(node, args, lanes)
        if op in ("ne", *_COMPARISONS):
            if operand is DataType.Bool:
                args = [tirx.Cast(vector("int8", lanes), arg) for arg in args]
            return tirx.Not(tirx.EQ(*args)) if op == "ne" else _COMPARISONS[op](*args)
        if dtype is DataType.Bool:
            return self._logic(op, args, lanes)
        if dtype.is_float:
            return self._float(op, dtype.value, args, lanes)
        return self._integer(op, dtype, args, lanes)

    def converted(self, x: Tir, source: DataType, dtype: DataType, lanes: int) -> Tir:
        if source.is_narrow or dtype.is_narrow:
            return self.convert_narrow(x, source, dtype, lanes)
        if source.is_float and dtype.is_integer:  # other widths then wrap around, as in PyTorch
            x = self.truncated(
                x, source.value, "int32" if dtype is DataType.Int32 else "int64", lanes
            )
        return tirx.Cast(vector(self.type(dtype), lanes), x)

    def truncated(self, x: Tir, source: str, dtype: str, lanes: int) -> Tir:
        """A float as an int32 or an int64."""
        return tirx.Cast(vector(dtype, lanes), x)

    def _index(self, node: Expr, args: list[Tir], lanes: int) -> Tir:
        def constant(value: int, dtype: str = self.index_dtype) -> Tir:
            return number(value, dtype, lanes)

        match node.op:
            case "linear":
                total = None
                for atom, arg, k in zip(node.args, args, node.value, strict=True):
                    term = (
                        constant(k)
                        if atom is index.ONE
                        else arg
                        if k == 1
                        else tirx.Mul(arg, constant(k))
                    )
                    total = term if total is None else tirx.Add(total, term)
                return total
            case "product":
                return _folded(tirx.Mul, args)
            case "least":
                return tirx.Min(*args)
            case "greatest":
                return tirx.Max(*args)
            case "xor":
                return tirx.BitwiseXor(*args)
            case "negative":
                return tirx.LT(args[0], constant(0))
            case "clamped":
                last = tirx.Cast(vector("int64", lanes), tirx.Sub(args[1], constant(1)))
                inside = tirx.Max(tirx.Min(args[0], last), constant(0, "int64"))
                return tirx.Cast(vector(self.index_dtype, lanes), inside)
        assert node.op in ("quotient", "residue"), node.op
        quotient, divisor = node.op == "quotient", index.constant(node.args[1])
        low, high = index.bounds(node.args[0])
        if divisor and divisor & (divisor - 1) == 0:
            if not quotient:
                return tirx.BitwiseAnd(args[0], constant(divisor - 1))
            shift = constant(divisor.bit_length() - 1)
            if low >= 0:
                return tirx.RShift(args[0], shift)
            # ptxas 13.0 has misplaced the shift of a negative number, so none is shifted.
            if high - low + divisor < 2**31:
                below = -(int(low) // divisor)
                raised = tirx.Add(args[0], constant(below * divisor))
                return tirx.Sub(tirx.RShift(raised, shift), constant(below))
        if index.bounds(node.args[1])[0] < 1:
            args[1] = tirx.Max(args[1], constant(1))
        if low < 0:
            x, d = map(self.named, args)
            rest = self.named(tirx.Mod(x, d))
            over = tirx.Cast(vector(self.index_dtype, lanes), tirx.LT(rest, constant(0)))
            return tirx.Sub(tirx.Div(x, d), over) if quotient else tirx.Add(rest, tirx.Mul(over, d))
        unsigned = [tirx.Cast(vector(f"u{self.index_dtype}", lanes), arg) for arg in args]
        return tirx.Cast(
            vector(self.index_dtype, lanes), (tirx.Div if quotient else tirx.Mod)(*unsigned)
        )

    @staticmethod
    def _logic(op: str, args: list[Tir], lanes: int) -> Tir:
        if op == "not":
            return tirx.Not(args[0])
        if op == "xor":
            return tirx.NE(*(tirx.Cast(vector("int8", lanes), arg) for arg in args))
        return _folded(tirx.And if op in ("and", "all", "mul", "minimum") else tirx.Or, args)

    def _float(self, op: str, dtype: str, args: list[Tir], lanes: int) -> Tir:
        match op:
            case "add" | "sub":
                return _ARITHMETIC[op](*args)
            case "mul":
                return self.named(self.product(args[0], args[1], vector(dtype, lanes)))
            case "div":
                return tirx.Div(*args)
            case "neg":
                return self.named(tirx.Mul(args[0], number(-1.0, dtype, lanes)))
        return self.function(op, dtype, args, lanes)

    def extremum(self, op: str, args: Sequence[Tir]) -> Tir:
        """A float maximum or minimum that keeps a NaN on either side."""
        a, b = map(self.named, args)
        better = tirx.LT(b, a) if op == "maximum" else tirx.LT(a, b)
        return tirx.Select(tirx.EQ(a, a), tirx.Select(better, a, b), a)

    def _integer(self, op: str, dtype: DataType, args: list[Tir], lanes: int) -> Tir:
        def constant(value: int) -> Tir:
            return number(value, dtype.value, lanes)

        def negated(x: Tir) -> Tir:
            return self.wrapping("sub", constant(0), x, dtype, lanes)

        if op in _ARITHMETIC:
            return self.wrapping(op, args[0], args[1], dtype, lanes)
        if op == "neg":
            return negated(args[0])
        if op in _BITWISE or op == "not":
            # C would widen a narrow result, so it is named to cut it back.
            result = tirx.BitwiseNot(args[0]) if op == "not" else _BITWISE[op](*args)
            return self.named(result) if dtype.itemsize < 4 else result
        a, b = self.named(args[0]), self.named(args[-1])
        if op == "abs":
            return tirx.Select(tirx.LT(a, constant(0)), negated(a), a)
        if op in ("maximum", "minimum"):
            return tirx.Select(tirx.LT(b, a) if op == "maximum" else tirx.LT(a, b), a, b)
        # Neither dividing by zero nor the least value by -1 may reach the hardware.
        flips = number(0, "bool", lanes) if dtype.is_unsigned else tirx.EQ(b, constant(-1))
        divisor = tirx.Select(tirx.Or(tirx.EQ(b, constant(0)), flips), constant(1), b)
        if op == "truncmod":
            return tirx.Mod(a, divisor)
        return tirx.Select(flips, negated(a), tirx.Div(a, divisor))


def arithmetic(op: str, a: Tir, b: Tir, working: str, result: str) -> Tir:
    """A sum, difference or product, taken in the type `working`."""
    return tirx.Cast(result, _ARITHMETIC[op](tirx.Cast(working, a), tirx.Cast(working, b)))


def as_rounding(x: Expr) -> Expr:
    """A float that goes to bfloat16 and back is one op, which stays in its lane."""
    if x.op == "cast" and (half := x.args[0]).op == "cast" and half.dtype is DataType.BFloat16:
        return Expr("round_bfloat16", x.dtype, half.args)
    return x


def _mentions(node: Expr) -> int:
    """At most how often its TIR names an operand. Only float32 has functions for all ops."""
    is_spelled = node.op in _SELECTIONS and node.dtype is not DataType.Float
    return 5 if is_spelled else 1


def _folded(node: Any, args: Sequence[Tir]) -> Tir:
    return args[0] if len(args) == 1 else node(_folded(node, args[:-1]), args[-1])
