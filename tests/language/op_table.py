"""Every op, with what PyTorch calls it. A case is a function of handles and one of tensors."""

from dataclasses import dataclass
from math import inf, nan

import torch
from torch.nn import functional as F

from fuser_dsl import DataType, ops

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8)
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, torch.bool)
ALL = (*NUMBERS, torch.bool)


@dataclass(frozen=True)
class Case:
    name: str  # of the op, and then after a colon of the variant
    ours: object
    theirs: object
    dtypes: tuple
    keeps_halves: bool = False
    to_float: bool = False

    def expected(self, *args):
        """Arithmetic on halves is done in float32, and most ops leave the result so."""
        dtype = args[0].dtype
        half = dtype in FLOATS[2:]
        widen = half or (self.to_float and dtype not in FLOATS)
        results = self.theirs(*(x.float() if widen and x.dtype is dtype else x for x in args))
        results = results if isinstance(results, tuple) else (results,)
        narrow = half and self.keeps_halves
        return [x.to(dtype) if narrow and x.is_floating_point() else x for x in results]


def special_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True, True])
    if dtype in INTEGERS:
        info = torch.iinfo(dtype)
        small = [0, 1, 2, 3, 5, 7, 12, 31, 64, 100, -1, -2, -7, -12]
        return torch.tensor([*small, info.max, info.min + 1]).to(dtype)
    info = torch.finfo(dtype)
    ordinary = [0.1, 0.5, 0.99, 1, 1.5, 2, 2.5, 3, 7.25, 30, 100]
    extreme = [0.0, info.tiny, 1e-4, info.max, inf]
    positive = torch.tensor(ordinary + extreme, dtype=torch.float64).to(dtype)
    return torch.cat([positive, -positive, torch.tensor([nan], dtype=dtype)])


def _alike(names, dtypes, arity, **typing):
    def case(name):
        ours, theirs = getattr(ops, name), getattr(torch, name)
        return Case(
            name, lambda *x: ours(*x[:arity]), lambda *x: theirs(*x[:arity]), dtypes, **typing
        )

    return list(map(case, names.split()))


def _nonzero(b):
    return b if b.is_floating_point() else torch.where(b == 0, 1, b).to(b.dtype)


def _dividing(name, theirs):
    """An integer over zero is unspecified, and PyTorch's own fmod overflows at extreme ratios."""

    def ours(a, b):
        if a.dtype().is_float:
            tame = ops.where(ops.isfinite(a) & (abs(a) > 1e3), 9, a), ops.where(abs(b) < 1e-5, 0, b)
            return getattr(ops, name)(*tame)
        return getattr(ops, name)(a, ops.where(ops.eq(b, 0), 1, b))

    def reference(a, b):
        if a.is_floating_point():
            a, b = (
                torch.where(a.isfinite() & (a.abs() > 1e3), 9, a),
                torch.where(b.abs() < 1e-5, 0, b),
            )
        return theirs(a, _nonzero(b))

    return Case(name, ours, reference, NUMBERS)


def _truncating(a, b):
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _logical_shift(a, b):
    width = 8 * a.itemsize
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    shifted = [(x % 2**width) >> n if 0 <= n < width else 0 for x, n in pairs]
    return torch.tensor([x - 2**64 * (x >> 63) for x in shifted], device=a.device).to(a.dtype)


def _erfcinv(x):
    return (-torch.special.ndtri(x.double() / 2) / 2**0.5).to(x.dtype)


def _cast(dtype):
    """A float that an integer cannot hold converts differently on each machine."""

    def ours(a, b):
        tame = a.dtype().is_float and dtype in INTEGERS
        return ops.cast(ops.where((a >= 0) & (a < 120), a, 3) if tame else a, dtype)

    def theirs(a, b):
        tame = a.is_floating_point() and dtype in INTEGERS
        return (torch.where((a >= 0) & (a < 120), a, 3) if tame else a).to(dtype)

    return Case(f"cast:{str(dtype).removeprefix('torch.')}", ours, theirs, ALL)


_TRANSCENDENTAL = """acos acosh asin asinh atan atanh cos cosh erf erfc erfinv exp exp2 expm1 lgamma
log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh sqrt tan tanh"""
_FLOATABLE = (*FLOATS, torch.int32)

# Each takes every pair of special values.
ELEMENTWISE = [
    *_alike(_TRANSCENDENTAL, _FLOATABLE, 1, to_float=True),
    *_alike("atan2 copysign", _FLOATABLE, 2, to_float=True),
    *_alike("nextafter", FLOATS, 2),
    *_alike("abs ceil floor relu round sign trunc", NUMBERS, 1, keeps_halves=True),
    *_alike("frac", FLOATS, 1, keeps_halves=True),
    *_alike("neg signbit", NUMBERS, 1),
    *_alike("isfinite isinf isnan isneginf isposinf isreal logical_not", ALL, 1),
    *_alike("bitwise_not", BITS, 1),
    *_alike("add mul maximum minimum eq ne lt le gt ge", ALL, 2),
    *_alike("logical_and logical_or logical_xor", ALL, 2),
    *_alike("bitwise_and bitwise_or bitwise_xor", BITS, 2),
    *_alike("bitwise_left_shift bitwise_right_shift gcd", INTEGERS, 2),
    *_alike("sub pow", NUMBERS, 2),
    *map(_cast, ALL),
    _dividing("div", _truncating),
    _dividing("floor_divide", torch.floor_divide),
    _dividing("fmod", torch.fmod),
    _dividing("mod", torch.fmod),
    _dividing("remainder", torch.remainder),
    Case("truediv", ops.truediv, torch.true_divide, ALL),
    Case("logical_right_shift", ops.logical_right_shift, _logical_shift, INTEGERS),
    Case("erfcinv", lambda a, b: ops.erfcinv(a), lambda a, b: _erfcinv(a), FLOATS),
    Case("silu", lambda a, b: ops.silu(a), lambda a, b: F.silu(a), FLOATS, True),
    Case("set", lambda a, b: ops.set(a), lambda a, b: a, ALL, True),
    Case("where", lambda a, b: ops.where(a < b, a, b), lambda a, b: a.where(a < b, b), ALL, True),
    Case("clamp", lambda a, b: ops.clamp(a, 1, 5), lambda a, b: a.clamp(1, 5), NUMBERS, True),
    Case("clamp:low", lambda a, b: ops.clamp(a, b), lambda a, b: a.clamp(b), NUMBERS, True),
    Case(
        "clamp:high", lambda a, b: ops.clamp(a, None, 2), lambda a, b: a.clamp(max=2), NUMBERS, True
    ),
    Case(
        "threshold",
        lambda a, b: ops.threshold(a, 1, 9),
        lambda a, b: F.threshold(a, 1, 9),
        NUMBERS,
        True,
    ),
    Case("addcmul", lambda a, b: ops.addcmul(a, b, b, 2), lambda a, b: a + 2 * b * b, NUMBERS),
    Case("lerp", lambda a, b: ops.lerp(a, b, 0.25), lambda a, b: a.lerp(b, 0.25), FLOATS),
    Case("lerp:far", lambda a, b: ops.lerp(a, b, 0.75), lambda a, b: a.lerp(b, 0.75), FLOATS),
    *(
        Case(f"pow:{n}", lambda a, b, n=n: a**n, lambda a, b, n=n: a**n, dtypes)
        for n, dtypes in [(0, NUMBERS), (2, NUMBERS), (5, NUMBERS), (0.5, FLOATS), (-1, FLOATS)]
    ),
]


def _rows(name, ours, theirs, dtypes=ALL, **typing):
    return Case(name, lambda x, i: ours(x), lambda x, i: theirs(x), dtypes, **typing)


def _moved(name, ours, theirs):
    return _rows(name, ours, theirs, keeps_halves=True)


def _scan(name, theirs):
    ours = getattr(ops, name)
    return _rows(
        name, lambda x: ours(x, 1), lambda x: theirs(x, 1).to(x.dtype), NUMBERS, keeps_halves=True
    )


def _welford(x):
    """Without the row that holds an infinity, whose running mean depends on the order."""
    variance, mean = torch.var_mean(x[:4], 1, correction=0)
    return mean, variance * x.size(1), torch.full_like(mean, x.size(1), dtype=torch.int64)


def _renormed(x, i):
    return F.embedding(i, x.clone(), max_norm=2.0)


def _top_values(x):
    return torch.topk(x, 3, 1).values


_WIDE = FLOATS[:2]

# Each takes a (6, 20) tensor and a (6, 4) tensor of indices below 6.
REDUCING = [
    _rows("sum", lambda x: ops.sum(x, [1]), lambda x: x.sum(1), keeps_halves=True),
    _rows(
        "sum:dtype",
        lambda x: ops.sum(x, dim=-1, dtype=DataType.Double),
        lambda x: x.double().sum(1),
    ),
    _rows("prod", lambda x: ops.prod(x, 1), lambda x: x.prod(1), keeps_halves=True),
    _rows("max", lambda x: ops.max(x, [1]), lambda x: x.amax(1), keeps_halves=True),
    _rows("min", lambda x: ops.min(x, [1], True), lambda x: x.amin(1, True), keeps_halves=True),
    _rows("any", lambda x: ops.any(x, 1), lambda x: x.bool().any(1)),
    _rows("all", lambda x: ops.all(x, 1), lambda x: x.bool().all(1)),
    _rows("argmax", lambda x: ops.argmax(x, 1), lambda x: x.argmax(1), NUMBERS),
    _rows("argmin", lambda x: ops.argmin(x, 1), lambda x: x.argmin(1), NUMBERS),
    _rows("mean", lambda x: ops.mean(x, [1]), lambda x: x.mean(1), to_float=True),
    _rows("var", lambda x: ops.var(x, [1]), lambda x: x.var(1), FLOATS),
    _rows(
        "var_mean",
        lambda x: ops.var_mean(x[:4], [1], 0),
        lambda x: torch.var_mean(x[:4], 1, correction=0),
        _WIDE,
    ),
    _rows("welford", lambda x: ops.welford(x[:4], [1]), _welford, _WIDE),
    _rows("softmax", ops.softmax, lambda x: x.softmax(-1), FLOATS),
    _rows("log_softmax", ops.log_softmax, lambda x: x.log_softmax(-1), FLOATS),
    _rows("logsumexp", ops.logsumexp, lambda x: x.logsumexp(-1), FLOATS),
    _rows(
        "layer_norm",
        lambda x: ops.layer_norm(x, [20], x[0], x[1]),
        lambda x: F.layer_norm(x, [20], x[0], x[1]),
        FLOATS,
    ),
    _rows(
        "rms_norm",
        lambda x: ops.rms_norm(x, x[0], eps=1e-6),
        lambda x: F.rms_norm(x, [20], x[0], 1e-6),
        FLOATS,
    ),
    _rows("gelu", lambda x: ops.gelu(x[:3]), lambda x: F.gelu(x[:3]), FLOATS),
    _rows(
        "gelu:tanh",
        lambda x: ops.gelu(x[:3], "tanh"),
        lambda x: F.gelu(x[:3], approximate="tanh"),
        FLOATS,
    ),
]

MOVING = [
    _moved("broadcast", lambda x: ops.broadcast(x, [False, True, False]), lambda x: x[:, None]),
    _moved(
        "broadcast_in_dim",
        lambda x: ops.broadcast_in_dim(x, [6, 2, x.size(1)], [2, 0]),
        lambda x: x[:, None].expand(6, 2, 20),
    ),
    _moved(
        "expand",
        lambda x: ops.expand(ops.unsqueeze(x, 1), [-1, 2, -1]),
        lambda x: x[:, None].expand(6, 2, 20),
    ),
    _moved("unsqueeze", lambda x: ops.unsqueeze(x, -2), lambda x: x[:, None]),
    _moved("squeeze", lambda x: ops.squeeze(x[None], [0]), lambda x: x),
    _moved("permute", lambda x: ops.permute(x, [1, 0]), lambda x: x.T),
    _moved("transpose", ops.transpose, lambda x: x.T),
    _moved("flip", lambda x: ops.flip(x, [0, 1]), lambda x: x.flip(0, 1)),
    _moved(
        "reshape", lambda x: ops.reshape(ops.transpose(x), [-1, 20]), lambda x: x.T.reshape(-1, 20)
    ),
    _moved("slice", lambda x: ops.slice(x, [1, 2], [99, 19], [1, 3]), lambda x: x[1:, 2:19:3]),
    _moved("getitem", lambda x: x[-2, None, ..., -5:-1], lambda x: x[-2, None, ..., -5:-1]),
    _moved("select", lambda x: ops.select(x, 3, 0), lambda x: x[3]),
    _moved(
        "pad", lambda x: ops.pad(x, [2, -2, -1, 1], 1), lambda x: F.pad(x, [2, -2, -1, 1], value=1)
    ),
    _moved("cat", lambda x: ops.cat([x[:, 5:], x[:, :5]], -1), lambda x: x.roll(-5, 1)),
    _moved("triu", lambda x: ops.triu(x, 2), lambda x: x.triu(2)),
    _moved("tril", lambda x: ops.tril(x, -1), lambda x: x.tril(-1)),
    _moved("segment_set", ops.segment_set, lambda x: x),
    _moved("stride_order", lambda x: ops.stride_order(x, [0, 1]), lambda x: x),
    _moved("full", lambda x: ops.full(ops.shape(x), 3, x.dtype()), lambda x: torch.full_like(x, 3)),
    _rows(
        "iota",
        lambda x: ops.iota(ops.size(x, 1), 2, 3, x.dtype()),
        lambda x: torch.arange(2, 62, 3).to(x),
        NUMBERS,
        keeps_halves=True,
    ),
    Case("gather", lambda x, i: ops.gather(x, i, 1), lambda x, i: x.gather(1, i), ALL, True),
    Case(
        "take_along_axis",
        lambda x, i: ops.take_along_axis(x[:1], i, 1),
        lambda x, i: x[:1].take_along_dim(i, 1),
        ALL,
        True,
    ),
    Case(
        "index_select",
        lambda x, i: ops.index_select(x, i[0], 1),
        lambda x, i: x.index_select(1, i[0]),
        ALL,
        True,
    ),
    Case("embedding", lambda x, i: ops.embedding(i, x), lambda x, i: x[i], ALL, True),
    Case(
        "embedding_fwd",
        lambda x, i: ops.embedding_fwd(i % 3, x, None, 2.0),
        lambda x, i: _renormed(x, i % 3),
        FLOATS,
        True,
    ),
]

LIBRARY = [
    _scan("cumsum", torch.cumsum),
    _scan("cumprod", torch.cumprod),
    _scan("cummax", lambda x, dim: x.cummax(dim).values),
    _scan("cummin", lambda x, dim: x.cummin(dim).values),
    _rows("cumsum:init", lambda x: ops.cumsum(x, 1, 2), lambda x: x.cumsum(1) + 2, _WIDE),
    _rows(
        "argsort",
        lambda x: ops.argsort(ops.abs(x), 1, True, True),
        lambda x: x.abs().argsort(dim=1, descending=True, stable=True),  # CUDA heeds a NaN's sign
        NUMBERS,
    ),
    _rows(
        "sort", lambda x: ops.sort(x, 0)[0], lambda x: x.sort(0).values, NUMBERS, keeps_halves=True
    ),
    _rows(
        "topk", lambda x: ops.topk(x, 3, 1, sorted=True)[0], _top_values, NUMBERS, keeps_halves=True
    ),
    _rows("matmul", lambda x: x[:3] @ x[0], lambda x: x[:3] @ x[0], FLOATS, keeps_halves=True),
    _rows(
        "linear",
        lambda x: ops.linear(x[:3], x[:2], x[0, :2]),
        lambda x: F.linear(x[:3], x[:2], x[0, :2]),
        FLOATS,
        keeps_halves=True,
    ),
    Case(
        "scatter", lambda x, i: ops.scatter(x, i, 1, 1), lambda x, i: x.scatter(1, i, 1), ALL, True
    ),
]

FAMILIES = {"elementwise": ELEMENTWISE, "reducing": REDUCING, "moving": MOVING, "library": LIBRARY}


def arguments(family, dtype):
    values = special_values(dtype)
    if family == "elementwise":
        return torch.cartesian_prod(values, values).T.contiguous().unbind()
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6, 20, generator=generator)
    if dtype in FLOATS:
        x[3, 4], x[4, 7], x[5, :10] = nan, -inf, x[5, 10:]
    else:
        x = (x * 3).long()
    return x.to(dtype), torch.randint(6, (6, 4), generator=generator)
