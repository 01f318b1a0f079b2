"""Random numbers from Philox 4x32-10: each element is a pure function of its position and a seed.

So no schedule changes them. Unless `rng_seed` and `rng_offset` are given, each call of the fusion
draws its seed from PyTorch's generator for the device, and `torch.manual_seed` repeats it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.scalar import Ref, apply, cast, const, read, where
from fuser_dsl.language.ops import core
from fuser_dsl.language.ops.core import AnyType, Number, Size, op
from fuser_dsl.language.ops.promotion import widened
from fuser_dsl.language.tensor import TensorView

Seed = Size | TensorView | None
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _halves(x: Expr) -> tuple[Expr, Expr]:
    """The low and the high word of an int64."""
    return cast(x, DataType.Int32), cast(apply("shr", x, 32), DataType.Int32)


def _unsigned(word: Expr) -> Expr:
    return apply("and", cast(word, DataType.Int), 0xFFFFFFFF)


def philox(key: Expr, counter: Expr, stream: Expr) -> list[Expr]:
    """Four random int32 words, from three int64."""
    keys, (a, b), (c, d) = list(_halves(key)), _halves(counter), _halves(stream)
    for _ in range(10):
        low_a, high_a = _halves(apply("mul", _unsigned(a), _MULTIPLIERS[0]))
        low_c, high_c = _halves(apply("mul", _unsigned(c), _MULTIPLIERS[1]))
        a, b = apply("xor", apply("xor", high_c, b), keys[0]), low_c
        c, d = apply("xor", apply("xor", high_a, d), keys[1]), low_a
        keys = [apply("add", k, step) for k, step in zip(keys, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def next_stream() -> tuple[Expr, Expr]:
    """The seed of this call of the fusion, and a stream that no other op uses."""
    draft = core.draft()
    seed = draft.seeds[0] if draft.seeds else draft.add(Stage("seed", "input", (), (DataType.Int,)))
    draft.seeds.append(seed)
    return read(Ref(seed), DataType.Int, ()), const(len(draft.seeds) - 1, DataType.Int)


def _given(x: Seed) -> Expr:
    if isinstance(x, TensorView):
        value = core.read(x, [index.ZERO] * x.ndim)
        core.require(index.less(0, index.mul(*x._shape)), "the seed or the offset is empty.")
    else:
        value = core.as_uniform(x)._value
    if not value.dtype.is_integer:
        raise DefinitionError(f"rng_seed and rng_offset are integers, not {value.dtype.name}.")
    return cast(value, DataType.Int)


def _fraction(words: Sequence[Expr], dtype: DataType) -> Expr:
    """A number in [0, 1) that `dtype` holds exactly."""
    bits, top = dtype.format.precision, words[0]
    if bits > 32:
        top = apply("or", apply("shl", _unsigned(words[1]), 32), _unsigned(top))
    whole = apply("and", apply("shr", top, 8 * top.dtype.itemsize - bits), (1 << bits) - 1)
    return apply("mul", cast(whole, widened(dtype)), 2.0**-bits)


def _sampled(
    name: str,
    shape: Sequence[Size],
    dtype: DataType,
    seeds: tuple[Seed, Seed],
    fractions: int,
    sample: Callable[[Sequence[Sequence[Expr]]], Expr],
) -> TensorView:
    """Neighbouring elements share out the four words of one counter."""
    if not dtype.is_float:
        raise DefinitionError(f"random numbers are floats, not {dtype.name}.")
    if (seeds[0] is None) != (seeds[1] is None):
        raise DefinitionError("give both rng_seed and rng_offset, or neither.")
    key, stream = next_stream() if seeds[0] is None else map(_given, seeds)
    width = 2 if dtype is DataType.Double else 1
    each = width * fractions

    def element(roots: tuple[Expr, ...]) -> Expr:
        flat = index.ZERO
        for root in roots:
            flat = index.add(index.mul(flat, axes.extent(root)), root)
        words = philox(key, cast(index.floordiv(flat, 4 // each), DataType.Int), stream)
        mine = words[-each:]
        for place in reversed(range(4 // each - 1)):
            here = index.less(index.mod(flat, 4 // each), place + 1)
            mine = [where(here, words[place * each + n], word) for n, word in enumerate(mine)]
        return cast(sample([mine[n : n + width] for n in range(0, each, width)]), dtype)

    return core.tabulate(name, core.as_shape(shape), element)


def _parameters(dtype: DataType, *numbers: Number) -> list[Expr]:
    return [cast(core.as_uniform(x)._value, widened(dtype)) for x in numbers]


@op
def uniform(
    minval: Number,
    maxval: Number,
    shape: Sequence[Size],
    *,
    rng_seed: Seed = None,
    rng_offset: Seed = None,
    dtype: AnyType = DataType.Float,
) -> TensorView:
    """Numbers uniform over [minval, maxval)."""
    held = core.as_dtype(dtype)

    def sample(words: Sequence[Sequence[Expr]]) -> Expr:
        low, high = _parameters(held, minval, maxval)
        fraction = _fraction(words[0], held)
        if (low.op, low.value, high.op, high.value) == ("const", 0, "const", 1):
            return fraction
        value = cast(cast(apply("fma", fraction, apply("sub", high, low), low), held), low.dtype)
        return where(apply("eq", value, cast(cast(high, held), low.dtype)), low, value)

    return _sampled("uniform", shape, held, (rng_seed, rng_offset), 1, sample)


@op
def normal(
    mean: Number,
    std: Number,
    shape: Sequence[Size],
    *,
    rng_seed: Seed = None,
    rng_offset: Seed = None,
    dtype: AnyType = DataType.Float,
) -> TensorView:
    """Normally distributed numbers, by the Box-Muller transform."""
    held = core.as_dtype(dtype)

    def sample(words: Sequence[Sequence[Expr]]) -> Expr:
        center, deviation = _parameters(held, mean, std)
        u, v = (_fraction(pair, widened(held)) for pair in words)
        radius = apply("sqrt", apply("mul", apply("log", apply("sub", 1, u)), -2))
        standard = apply("mul", radius, apply("cos", apply("mul", v, 2 * math.pi)))
        return apply("fma", standard, deviation, center)

    return _sampled("normal", shape, held, (rng_seed, rng_offset), 2, sample)


@op
def rand_like(arg: TensorView, /) -> TensorView:
    """Numbers uniform over [0, 1), with the shape and type of `arg`."""
    return uniform(0, 1, core.as_tensor(arg).shape(), dtype=arg.dtype())


@op
def randn_like(arg: TensorView, /) -> TensorView:
    """Standard normal numbers, with the shape and type of `arg`."""
    return normal(0, 1, core.as_tensor(arg).shape(), dtype=arg.dtype())
