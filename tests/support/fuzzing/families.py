"""The ops that random fusions are made of. Each move takes a `Drawing` and one of its values."""

from math import prod

import torch
from sympy import divisors

from support.fuzzing.fusions import HALVES, INTEGERS, SIZES, Family


def unary(d, x):
    x = d.cast(x, d.real)
    name = d.random.choice(["neg", "abs", "relu", "set", "tanh", "sigmoid", "sin"])
    eager = f"{x}.{'clone' if name == 'set' else name}()"
    return d.op(f"ops.{name}({x})", eager, x, exact=name not in ("tanh", "sigmoid", "sin"))


def with_scalar(d, x):
    x = d.number(x)
    scalar = d.scalar() if x.dtype is d.real and d.chance(0.3) else d.random.choice([-1, 2, 3])
    text = f"{x} {d.random.choice('+*')} {scalar}"
    return d.op(text, text, x)


def binary(d, x):
    y = d.partner(x)
    x = d.number(x) if x.dtype is y.dtype else d.cast(x, d.real)
    y = d.cast(y, x.dtype)
    a, b = d.random.sample([x, y], 2)
    name = d.random.choice(["add", "add", "sub", "mul", "maximum", "minimum"])
    return d.op(f"ops.{name}({a}, {b})", f"torch.{name}({a}, {b})", a, b)


def select(d, x):
    if not x.exact:
        return None
    x, y = d.cast(x, d.real), d.cast(d.partner(x), d.real)
    mask = d.op(f"ops.gt({x}, 1)", f"{x} > 1", x, dtype=torch.bool)
    if d.chance(0.2):
        return mask
    return d.op(f"ops.where({mask}, {x}, {y})", f"torch.where({mask}, {x}, {y})", x, y)


def convert(d, x):
    choices = [*HALVES, d.real, *([] if d.nans else INTEGERS)]
    return d.cast(x, d.random.choice(choices)) if x.exact else None


def reduce(d, x, dims=None, keepdim=None):
    if not x.rank:
        return None
    dims, keepdim = dims or d.dims(x), d.chance(0.3) if keepdim is None else keepdim
    name = d.random.choice(
        ["sum"] * 5 + ["max", "max", "min", "mean", "var", "welford", "prod", "arg"]
    )
    given, count = f"{dims}, keepdim={keepdim}", prod(x.shape[dim] for dim in dims)
    if name in ("max", "min"):
        return d.op(f"ops.{name}({x}, {given})", f"{x}.a{name}({given})", x)
    if name == "arg" and x.exact and len(dims) == 1 and x.dtype is not torch.bool:
        name, given = d.random.choice(["argmax", "argmin"]), f"{dims[0]}, keepdim={keepdim}"
        return d.op(f"ops.{name}({x}, {given})", f"{x}.{name}({given})", x, dtype=torch.int64)
    if name == "prod" and x.exact and len(dims) == 1:
        x = d.cast(x, d.real)
        signs = f"ops.cast(ops.gt({x}, 0), {d.real}) * 2 - 1", f"({x} > 0).to(real) * 2 - 1"
        x = d.op(*signs, x)
        return d.op(f"ops.prod({x}, {given})", f"{x}.prod({dims[0]}, keepdim={keepdim})", x)
    if name == "mean":
        x = d.cast(x, d.real)
        return d.op(f"ops.mean({x}, {given})", f"{x}.mean({given})", x, exact=False)
    if name in ("var", "welford"):
        x, given = d.cast(x, d.real), f"{dims}, correction={int(count > 1)}, keepdim={keepdim}"
        if name == "var":
            return d.op(f"ops.var({x}, {given})", f"{x}.var({given})", x, exact=False)
        ours, eager = (
            f"ops.sub(*ops.var_mean({x}, {given}))",
            f"torch.sub(*torch.var_mean({x}, {given}))",
        )
        return d.op(ours, eager, x, exact=False)
    x = d.number(x)
    dtype = x.dtype if x.dtype.is_floating_point else torch.int64
    return d.op(f"ops.sum({x}, {given})", f"{x}.sum({given})", x, dtype=dtype)


def total(d, x):
    if not x.rank:
        return None
    x, dims = d.cast(x, d.real), d.dims(x)
    return d.op(f"ops.sum({x}, {dims})", f"{x}.sum({dims})", x)


def twin_reductions(d, x):
    """Two independent reductions of one shape, which can be grouped."""
    if not x.rank:
        return None
    dims = d.dims(x)
    a, b = (d.cast(reduce(d, x, dims, keepdim=False), d.real) for _ in range(2))
    return d.op(f"{a} + {b}", f"{a} + {b}", a, b)


def normalize(d, x):
    if not x.rank:
        return None
    x, dims, keepdim = d.cast(x, d.real), d.dims(x), d.chance(0.5)
    statistic = d.cast(reduce(d, x, dims, keepdim), d.real)
    if not keepdim:
        statistic = d.broadcast(statistic, x, [dim for dim in range(x.rank) if dim not in dims])
    return d.op(f"{x} - {statistic}", f"{x} - {statistic}", x, statistic)


def softmax(d, x):
    if not x.rank or not x.exact:
        return None
    x, given = d.cast(x, d.real), f"{d.dims(x)}, keepdim=True"
    top = d.op(f"ops.max({x}, {given})", f"{x}.amax({given})", x)
    weights = d.op(f"ops.exp({x} - {top})", f"({x} - {top}).exp()", x, exact=False)
    sums = d.record(f"ops.sum({weights}, {given})", f"{weights}.sum({given})", None, d.real, False)
    d.softmaxes.append((top.name, sums.name))
    return d.op(f"{weights} / {sums}", f"{weights} / {sums}", weights)


def product(d, x):
    """A matrix product, as broadcast, multiply and sum or in index notation."""
    if x.rank != 2 or not (widths := [n for n in SIZES if n * prod(x.shape) <= 3 * d.most]):
        return None
    x, y = d.cast(x, d.real), d.input([x.shape[1], d.random.choice(widths)], d.real)
    if d.chance(0.5):
        element = f"lambda i, j: ops.sum({x}[i, k] * {y}[k, j], k)"
        compute = f"ops.compute(({x}.size(0), {y}.size(1)), {element})"
        return d.op(f"(lambda k: {compute})(ops.reduce_axis({x}.size(1)))", f"{x} @ {y}", x, y)
    left, right = (
        f"ops.broadcast({x}, [False, False, True])",
        f"ops.broadcast({y}, [True, False, False])",
    )
    return d.op(f"ops.sum({left} * {right}, [1])", f"{x} @ {y}", x, y)


def window(d, x):
    """A sum of neighbours along one axis."""
    wide = [dim for dim, n in enumerate(x.shape) if n > 3]
    if not wide:
        return None
    x, dim, reach = d.cast(x, d.real), d.random.choice(wide), d.random.choice([1, 2, 3])
    shifts, names = [0, *d.random.sample(range(1, reach), reach // 2), reach], "ijkl"[: x.rank]

    def read(shift):
        return f"{x}[{', '.join(f'{i} + {shift}' if n == dim else i for n, i in enumerate(names))}]"

    shape = [f"{x}.size({n})" + (f" - {reach}" if n == dim else "") for n in range(x.rank)]
    compute = f"ops.compute([{', '.join(shape)}], lambda {', '.join(names)}: {{}})"
    if d.chance(0.3):
        shifts = range(reach + 1)
        window = compute.format(f"ops.sum({read('r')}, r)")
        ours = f"(lambda r: {window})(ops.reduce_axis({reach + 1}))"
    else:
        ours = compute.format(" + ".join(map(read, shifts)))
    eager = " + ".join(f"{x}.narrow({dim}, {shift}, {x.shape[dim] - reach})" for shift in shifts)
    return d.op(ours, eager, x)


# For each way to read an axis of length n: the result's length, and the index at a shift of s.
READS = {
    "same": ("{n}", "{i}"),
    "shifted": ("{n} - 2", "{i} + {s} + 1"),
    "strided": ("({n} - 1) // 2", "2 * {i} + {s} + 1"),
    "stretched": ("2 * {n} - 2", "({i} + {s} + 1) // 2"),
    "flipped": ("{n} - 2", "{n} - 2 - {i} + {s}"),
    "clamped": ("{n}", "{module}.clamp({i} + 2 * {s}, 0, {n} - 1)"),
    "overhanging": ("{n} + 3", "{module}.clamp({i} + {s} - 1, 0, {n} - 1)"),
    "wrapped": ("{n}", "({i} + {s} + {n}) % {n}"),
    "bordered": ("{n}", "{i} + {s}"),
}


def stencil(d, x):
    """A weighted sum of a few reads, each axis in its own way."""
    if not x.rank:
        return None
    x, names = d.cast(x, d.real), "ijkl"[: x.rank]
    weights = [6, 8, 2, 2 * (prod(x.shape) < d.most // 2), 1, 6, 1, 1, 3]
    ways = [d.random.choices(list(READS), weights)[0] if n > 3 else "same" for n in x.shape]
    taps = [d.random.choices([-1, 0, 1], k=x.rank) for _ in range(d.random.choice([1, 2, 3, 3, 5]))]

    def spelled(module, sizes, read):
        shape = [READS[way][0].format(n=n) for way, n in zip(ways, sizes, strict=True)]
        terms = []
        for weight, shifts in enumerate(taps, 1):
            axes = list(zip(ways, names, sizes, shifts, strict=True))
            at = [READS[way][1].format(module=module, i=i, n=n, s=s) for way, i, n, s in axes]
            inside = " & ".join(
                f"({i} + {s} >= 0) & ({i} + {s} < {n})"
                for way, i, n, s in axes
                if way == "bordered"
            )
            term = f"{x}[{', '.join(map(read.format, at, sizes))}] * {weight}"
            terms.append(f"{module}.where({inside}, {term}, 0.0)" if inside else term)
        return shape, f"lambda {', '.join(names)}: {' + '.join(terms)}"

    shape, element = spelled("ops", [f"{x}.size({dim})" for dim in range(x.rank)], "{}")
    ours = f"ops.compute([{', '.join(shape)}], {element})"
    shape, element = spelled("torch", x.shape, "({}) % {}")
    grid = f"torch.meshgrid(*map(torch.arange, [{', '.join(shape)}]), indexing='ij')"
    return d.op(ours, f"({element})(*{grid})", x)


def with_column_sums(d, x):
    """The shape of a normalization's gradient."""
    if x.rank < 2:
        return None
    x, rows = d.cast(x, d.real), list(range(x.rank - 1))
    d.unused.append(d.op(f"ops.sum({x}, {rows})", f"{x}.sum({rows})", x))
    return normalize(d, x)


def permute(d, x):
    order = d.random.sample(range(x.rank), x.rank)
    return d.op(f"ops.permute({x}, {order})", f"{x}.permute({order})", x) if x.rank > 1 else None


def reshape(d, x):
    """Merges a run of axes, and splits the result anew."""
    if not x.rank:
        return None
    start = d.random.randrange(x.rank)
    stop = min(x.rank, start + d.random.choice([1, 2, 2, 3]))
    count = prod(x.shape[start:stop])
    inner = d.random.choice(divisors(count))
    pieces = [count] if d.chance(0.4) or x.rank > 3 else [count // inner, inner]
    sizes = [f"{x}.size({dim})" for dim in range(x.rank)]
    ours = ", ".join(map(str, [*sizes[:start], -1, *pieces[1:], *sizes[stop:]]))
    shape = [*x.shape[:start], *pieces, *x.shape[stop:]]
    return d.op(f"ops.reshape({x}, [{ours}])", f"{x}.reshape({shape})", x)


def cut(d, x):
    if not x.rank:
        return None
    dim = d.random.randrange(x.rank)
    start = d.random.randrange(min(5, x.shape[dim]))
    stop = d.random.choice(["", x.shape[dim] + 2, d.random.randint(start + 1, x.shape[dim])])
    text = f"{x}[{':, ' * dim}{start}:{stop}]"
    return d.op(text, text, x)


def pad(d, x):
    widths = [d.random.choice([0, 1, 2, 4]) for _ in range(2 * min(x.rank, d.random.randint(1, 2)))]
    if not widths or prod(x.shape) > d.most // 2:
        return None
    x = d.cast(x, d.real) if x.dtype is torch.bool else x
    fill = 5.0 if x.dtype.is_floating_point else 5
    eager = f"torch.nn.functional.pad({x}, {widths}, value={fill})"
    return d.op(f"ops.pad({x}, {widths}, {fill})", eager, x)


def cat(d, x):
    if not x.rank or prod(x.shape) > d.most // 2 or x.dtype is torch.bool:
        return None
    dim = d.random.randrange(x.rank)
    shape = [d.random.choice([1, 3, 4]) if n == dim else size for n, size in enumerate(x.shape)]
    like = [v for v in d.pool if v.shape == x.shape and v.dtype is x.dtype]
    y = d.random.choice(like) if d.chance(0.5) else d.input(shape, x.dtype)
    a, b = d.random.sample([x, y], 2)
    return d.op(f"ops.cat([{a}, {b}], {dim})", f"torch.cat([{a}, {b}], {dim})", a, b)


def gather(d, x):
    if not x.rank:
        return None
    dim = d.random.randrange(x.rank)
    count = d.random.choice([n for n in SIZES if n <= max(4, x.shape[dim])])
    name = d.random.choice(["gather", "index_select"])
    shape = [count if n == dim else size for n, size in enumerate(x.shape)]
    at = d.input(shape if name == "gather" else [count], torch.int64, low=0, high=x.shape[dim] - 1)
    return d.op(f"ops.{name}({x}, {at}, {dim})", f"{x}.{name}({dim}, {at})", x)


def scan(d, x):
    if not x.rank:
        return None
    dim, name = d.dims(x)[-1], d.random.choice(["cumsum", "cumsum", "cummax", "cummin", "own"])
    x = d.number(x)
    if name == "cumsum":
        return d.op(f"ops.cumsum({x}, {dim})", f"{x}.cumsum({dim}, dtype={x}.dtype)", x)
    if name != "own":
        return d.op(f"ops.{name}({x}, {dim})", f"{x}.{name}({dim}).values", x)
    x, signs = d.cast(x, d.real), d.input(x.shape, d.real, low=-1, high=1)
    ours = f"ops.scan(({signs}, {x}), {dim}, lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]))[1]"
    return d.op(ours, f"recurrence({signs}, {x}, {dim})", x, signs)


def update(d, x):
    """Places may collide only where the values are exact, and are combined in any order."""
    if not x.rank or not x.exact or not all(x.shape):
        return None
    x, dim = d.number(x), d.random.randrange(x.rank)
    combine = d.random.choice(["sum", "sum", "max", "min", None])
    count = d.random.choice([n for n in SIZES if n <= max(4, x.shape[dim])]) if combine else 1
    shape = [count if n == dim else size for n, size in enumerate(x.shape)]
    source, bounds = d.input(shape, x.dtype), {"low": 0, "high": x.shape[dim] - 1}
    how = {"sum": "sum", "max": "amax", "min": "amin"}.get(combine)
    if d.chance(0.4):
        at = d.input(shape, torch.int64, **bounds)
        ours, everywhere = f"ops.scatter({x}, {at}, {source}, {dim}, {combine!r})", f"{at}"
    else:
        at, i = d.input([count], torch.int64, **bounds), [f"i{n}" for n in range(x.rank)]
        place = [*i[:dim], f"ops.clamp({at}[{i[dim]}], 0, {x}.size({dim}) - 1)", *i[dim + 1 :]]
        point = f"lambda {', '.join(i)}: ([{', '.join(place)}], {source}[{', '.join(i)}])"
        sizes = [f"{at}.size(0)" if n == dim else f"{x}.size({n})" for n in range(x.rank)]
        ours = f"ops.update({x}, [{', '.join(sizes)}], {point}, {combine!r})"
        everywhere = f"{at}.view({[-1 if n == dim else 1 for n in range(x.rank)]}).expand({shape})"
    given = f"{dim}, {everywhere}, {source}"
    eager = f"{x}.scatter_reduce({given}, {how!r})" if how else f"{x}.scatter({given})"
    return d.op(ours, eager, x, source)


def ragged(d, x):
    """A sum over a stretch of the last axis that data bounds, or where a mask holds."""
    if x.rank not in (1, 2):
        return None
    x, length = d.cast(x, d.real), x.shape[-1]
    rows = x.shape[0] if x.rank == 2 else d.random.choice(SIZES[:8])
    low, high = (d.input([rows], d.random.choice(INTEGERS), low=-2, high=length + 2) for _ in "lh")
    ours, eager = d.random.choice(
        [
            (
                f"(k >= {low}[i]) & (k < {high}[i])",
                f"(k >= {low}[:, None]) & (k < {high}[:, None])",
            ),
            (f"k + 1 <= {high}[i] - i", f"k + 1 <= ({high} - torch.arange({rows}))[:, None]"),
            ("k <= i", f"k <= torch.arange({rows})[:, None]"),
            (f"(k < {high}[i]) & (k % 3 != 1)", f"(k < {high}[:, None]) & (k % 3 != 1)"),
        ]
    )
    total = f"lambda i: ops.sum({x}[{'i, k' if x.rank == 2 else 'k'}], k, where={ours})"
    count = f"{x}.size(0)" if x.rank == 2 else f"{low}.size(0)"
    return d.op(
        f"(lambda k: ops.compute([{count}], {total}))(ops.reduce_axis({x}.size(-1)))",
        f"(lambda k: torch.where({eager}, {x}, 0).sum(1))(torch.arange({length}))",
        x,
    )


def top(d, x):
    if not x.rank or x.dtype not in (torch.float32, torch.int32, *HALVES):
        return None
    dim = d.dims(x)[-1]
    k, largest = min(x.shape[dim], d.random.randint(1, 4)), d.chance(0.7)
    given = f"{k}, {dim}, {largest}, True"
    return d.op(f"ops.topk({x}, {given})[0]", f"{x}.topk({given}).values", x) if k else None


def quantize(d, x):
    if not x.exact:
        return None
    narrow, x = d.random.choice([torch.float8_e4m3fn, torch.float8_e5m2]), d.cast(x, d.real)
    stored = d.record(f"ops.cast({x}, {narrow})", f"{x}.to({narrow}).to(real)", None, narrow, True)
    return d.op(f"ops.cast({stored}, {d.real})", f"{stored}", stored, dtype=d.real)


POINTWISE = {unary: 5, with_scalar: 3, binary: 12, select: 2, convert: 1}
REDUCING = {reduce: 9, twin_reductions: 4, normalize: 5, softmax: 4, product: 3}
SHAPING = {window: 2, stencil: 2, permute: 3, reshape: 3, cut: 2, pad: 2, cat: 2, gather: 2}
NORMALIZING = POINTWISE | {normalize: 14, softmax: 8, reduce: 2}
LONG = (*SIZES, 300, 512, 768, 1023, 1024, 3001, 4096, 8193)
WIDE = tuple(n for n in LONG if n > 7)

FAMILIES = {
    "any": Family(POINTWISE | REDUCING | SHAPING, sizes=LONG),
    "empty": Family({unary: 1, binary: 2, total: 3, product: 1, pad: 2, cat: 2}, empty=True),
    "stencil": Family(
        {stencil: 12, window: 1, unary: 2, binary: 3, pad: 1, cut: 1},
        ranks=(1, 2, 2, 2, 2, 3),
        sizes=(3, *WIDE),
    ),
    "pointwise": Family(POINTWISE | SHAPING, sizes=LONG),
    "image": Family({stencil: 8, unary: 1, binary: 2}, ranks=(2, 2, 3), sizes=WIDE, branching=0),
    "transposed": Family(
        POINTWISE | {permute: 8}, ranks=(2, 2, 3), sizes=(2, 3, *WIDE), least=1 << 14, permuted=0.8
    ),
    "sums": Family(POINTWISE | {reduce: 10, twin_reductions: 4}, sizes=LONG),
    "rows": Family(NORMALIZING, sizes=LONG, dims=(-1,), permuted=0.05),
    "columns": Family(NORMALIZING, ranks=(2, 2, 3), sizes=LONG, dims=(0,), permuted=0.05),
    "channels": Family(NORMALIZING, ranks=(3, 4), sizes=LONG, dims=(0, 2, -1)),
    "scans": Family(POINTWISE | {scan: 20, permute: 1, reduce: 1, quantize: 1}, sizes=LONG),
    "updates": Family(POINTWISE | {update: 20, gather: 2, reduce: 1}, sizes=LONG),
    "ragged": Family(POINTWISE | {ragged: 30}, ranks=(1, 2, 2), sizes=LONG),
    "selection": Family(POINTWISE | {top: 14, softmax: 2, quantize: 3}, sizes=LONG),
    "optimizer": Family({unary: 4, binary: 4, total: 1}, sizes=LONG, copies=(3, 5), reshaped=True),
    "heads": Family(NORMALIZING | SHAPING, sizes=LONG, dims=(-1,), copies=(3, 4)),
    "gradient": Family(
        POINTWISE | {with_column_sums: 14}, ranks=(2, 2, 3), sizes=LONG, dims=(-1,), permuted=0.05
    ),
}
