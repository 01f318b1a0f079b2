"""Top-k, as k rounds of a maximum.

Each element becomes one integer key: its value's bits in their numerical order, above its position
counted from the end. Keys differ, so each round takes the greatest that is below the last one's.
"""

from __future__ import annotations

from fuser_dsl.ir import index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.scalar import apply, bitcast, cast, const, where
from fuser_dsl.language.ops import core, indexing, library, reductions
from fuser_dsl.language.ops.core import Size, op
from fuser_dsl.language.tensor import TensorView

MOST_ROUNDS = 16
_POSITIONS = 2**32 - 1  # the mask of the low half of a key
_MAGNITUDE = 2**31 - 1
_WORDS = (DataType.Float, DataType.Int32)  # the types of four bytes whose order fits an int32


@op
def topk(
    arg: TensorView, k: Size, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[TensorView, TensorView]:
    """The `k` largest or smallest values along `dim`, and their positions.

    It is a library call if `k` is more than 16 or is not a constant, or the type has 64 bits.
    """
    axis, count = core.as_axis(dim, arg), core.as_extent(k)
    size = arg._shape[axis]
    core.require(index.less(count, index.add(size, 1)), "k is {}, for {} values.", count, size)
    if not is_in_rounds(index.constant(count), arg.dtype()):
        options = {"largest": bool(largest), "sorted": bool(sorted)}
        positions = library.topk_positions(arg, count, axis, **options)
        return indexing.gather(arg, positions, axis), positions
    core.require(index.less(size, _POSITIONS + 1), "an axis of {} elements is too long.", size)

    def key(roots: tuple[Expr, ...]) -> Expr:
        rank = _ordered(core.read(arg, roots))
        high = apply("shl", cast(rank if largest else apply("not", rank), DataType.Int), 32)
        return apply("or", high, apply("xor", cast(roots[axis], DataType.Int), _POSITIONS))

    keys = core.part(core.tabulate("topk", arg._shape, key), "topk.keys")
    best = _greatest(keys, axis, count.value)

    def value(roots: tuple[Expr, ...]) -> Expr:
        rank = cast(apply("shr", core.read(best, roots), 32), DataType.Int32)
        return _unordered(rank if largest else apply("not", rank), arg.dtype())

    def position(roots: tuple[Expr, ...]) -> Expr:
        return apply("and", apply("not", core.read(best, roots)), _POSITIONS)

    return core.tabulate("topk", best._shape, value), core.tabulate("topk", best._shape, position)


def is_in_rounds(k: int | None, dtype: DataType) -> bool:
    return k is not None and 0 < k <= MOST_ROUNDS and (dtype.itemsize < 4 or dtype in _WORDS)


def _greatest(keys: TensorView, axis: int, k: int) -> TensorView:
    """The `k` greatest along `axis`, in falling order."""
    rounds = [reductions.max(keys, axis, keepdim=True)]

    def left(roots: tuple[Expr, ...]) -> Expr:
        key, last = core.read(keys, roots), core.stretched(rounds[-1], roots)
        return where(apply("lt", key, last), key, const(DataType.Int.limits[0], DataType.Int))

    while len(rounds) < k:
        rounds.append(reductions.max(core.tabulate("where", keys._shape, left), axis, keepdim=True))

    def chosen(roots: tuple[Expr, ...]) -> Expr:
        each = [core.stretched(x, roots) for x in rounds]
        for place in reversed(range(k - 1)):
            each[place] = where(index.less(roots[axis], place + 1), each[place], each[place + 1])
        return each[0]

    for place, found in enumerate(rounds):
        core.part(found, f"topk.round{place}")
    shape = [index.lift(k) if n == axis else size for n, size in enumerate(keys._shape)]
    return core.part(core.tabulate("topk", shape, chosen), "topk.best")


def _ordered(x: Expr) -> Expr:
    """An int32 that orders values as PyTorch does, with NaN above all."""
    if not x.dtype.is_float:
        return cast(x, DataType.Int32)
    x = cast(x, DataType.Float)
    return where(
        apply("eq", x, x), _flipped(bitcast(x, DataType.Int32)), const(_MAGNITUDE, DataType.Int32)
    )


def _unordered(rank: Expr, dtype: DataType) -> Expr:
    return cast(bitcast(_flipped(rank), DataType.Float) if dtype.is_float else rank, dtype)


def _flipped(bits: Expr) -> Expr:
    """Between a sign with a magnitude and two's complement, either way."""
    return apply("xor", bits, apply("and", apply("shr", bits, 31), _MAGNITUDE))
