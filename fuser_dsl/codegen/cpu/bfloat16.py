"""Conversions between float32 and the bits of a bfloat16, which are its upper half."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from fuser_dsl.codegen.expressions import Tir, number, vector

_HALFWAY, _NAN = 0x8000, 0x7FC0


def widened(bits: Tir, lanes: int) -> Tir:
    word = tirx.Cast(vector("uint32", lanes), bits)
    return tirx.reinterpret(
        vector("float32", lanes), tirx.LShift(word, number(16, "uint32", lanes))
    )


def rounded(x: Tir, lanes: int, named: Callable[[Tir], Tir]) -> Tir:
    """To nearest, ties to even. It works on halves, of which a register holds twice as many."""

    def constant(value: int) -> Tir:
        return number(value, "uint16", lanes)

    x = named(x)
    halves = named(tirx.reinterpret(vector("uint16", 2 * lanes), x))
    low, high = (named(tirx.Shuffle([halves], [*range(n, 2 * lanes, 2)])) for n in (0, 1))
    rises = tirx.LT(constant(_HALFWAY), tirx.BitwiseOr(low, tirx.BitwiseAnd(high, constant(1))))
    nearest = tirx.Select(rises, tirx.Add(high, constant(1)), high)
    # Rounding would carry some NaNs into an infinity or a zero.
    return tirx.Select(tirx.EQ(x, x), nearest, constant(_NAN))
