"""Draws a fusion, spelled twice: with our ops, and in plain PyTorch.

The data are small integers, so that most values are exact in any float type and any order of
summation. Only exact values meet the ops that would magnify a rounding error: comparisons, argmax
and casts to narrower types.
"""

from dataclasses import dataclass
from math import prod

import torch

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 31, 32, 33, 40, 64, 65, 96, 127, 128, 129, 257)
MAX_ELEMENTS = 1500
MAX_MAGNITUDE = 256  # every integer up to here is a bfloat16
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32)


def sample(shape, dtype, seed, low=-4, high=4, order=None, gap=0, offset=0, expand=None, nan=False):
    """Integers in [low, high], with their axes in `order` in memory, and `gap` after each row."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        if axis != expand:
            strides[axis], stride, gap = stride, stride * shape[axis] + gap, 0
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(low, high + 1, (offset + stride,), generator=generator).to(dtype)
    if nan:
        data[torch.randint(len(data), (2,), generator=generator)] = torch.nan
    return data.as_strided(shape, strides, offset)


def eagerly(values, args, float_type):
    """Every value by name, computed by PyTorch with `float_type` for all floats."""
    names = {"torch": torch, "real": float_type}
    given = iter(args)
    for value in values:
        if value.argument:
            arg = next(given)
            is_float = isinstance(arg, torch.Tensor) and arg.is_floating_point()
            names[value.name] = arg.to(float_type) if is_float else arg
        else:
            names[value.name] = eval(value.eager, names)
    return names


@dataclass(frozen=True)
class Value:
    """A tensor or a scalar input. In a format string it is its name."""

    name: str
    ours: str
    eager: str | None
    argument: str | None  # what makes it, if it is an input
    dtype: torch.dtype
    shape: tuple[int, ...] | None
    exact: bool

    def __format__(self, _):
        return self.name

    @property
    def rank(self):
        return len(self.shape)


class Drawing:
    def __init__(self, random):
        self.random = random
        self.real = random.choices([torch.float32, torch.float64], [6, 1])[0]
        self.symbolic = random.random() < 0.4
        self.nans = random.random() < 0.08
        self.values, self.pool, self.unused = [], [], []
        self.softmaxes = []  # (max, sum) pairs that `online` can join
        self._data = {"torch": torch, "real": torch.float64, "sample": sample}

    def draw(self):
        """Returns the values in order, and the outputs."""
        random = self.random
        self.unused.append(self.input(self.shape(random.choice([1, 2, 2, 2, 2, 3, 3, 4]))))
        self.pool += self.unused
        moves, weights = zip(*MOVES.items(), strict=True)
        wanted = random.choice([1, 2, 2, 3, 3, 4, 5, 6])
        while wanted:
            x = self.pool[-1] if random.random() < 0.7 else random.choice(self.pool)
            if (result := random.choices(moves, weights)[0](self, x)) not in (None, x):
                self.unused = [v for v in self.unused if v is not x] + [result]
                self.pool.append(result)
                wanted -= 1
        extra = [v for v in self.pool[1:] if v not in self.unused and random.random() < 0.12]
        outputs = [self.narrowed(v) for v in self.unused] + extra
        return self.values, outputs

    def shape(self, rank):
        while True:
            shape = [self.random.choice(SIZES) for _ in range(rank)]
            if prod(shape) <= MAX_ELEMENTS:
                return shape

    def chance(self, probability):
        return self.random.random() < probability

    def _record(self, ours, eager, argument, dtype, exact):
        name = f"{'x' if argument else 't'}{len(self.values)}"
        data = eval(argument or eager, self._data)
        shape = tuple(data.shape) if isinstance(data, torch.Tensor) else None
        is_float = shape is not None and data.is_floating_point()
        self._data[name] = data.double() if is_float else data
        self.values.append(Value(name, ours, eager, argument, dtype, shape, exact))
        return self.values[-1]

    def input(self, shape, dtype=None, **options):
        random, rank = self.random, len(shape)
        dtype = dtype or random.choices([self.real, *HALVES, *INTEGERS], [14, 2, 2, 1, 1])[0]
        if not options:
            options["low"], options["high"] = random.choice([(-4, 4), (-4, 4), (-9, -1), (1, 9)])
        if rank > 1 and self.chance(0.15):
            options["order"] = random.sample(range(rank), rank)
        for option, values in (("gap", [1, 3, 4]), ("offset", [1, 2, 4]), ("expand", range(rank))):
            if rank and self.chance(0.07):
                options[option] = random.choice(values)
        if self.nans and dtype.is_floating_point:
            options["nan"] = True
        declared = [-1 if self.symbolic and n > 1 and self.chance(0.9) else n for n in shape]
        spelled = "".join(f", {option}={value}" for option, value in options.items())
        argument = f"sample({list(shape)}, {dtype}, {len(self.values)}{spelled})"
        return self._record(
            f"fd.define_tensor({declared}, dtype={dtype})", None, argument, dtype, True
        )

    def scalar(self):
        number = str(self.random.choice([-2.0, 3.0]))
        return self._record(f"fd.define_scalar(dtype={self.real})", None, number, self.real, True)

    def op(self, ours, eager, *operands, dtype=None, exact=True):
        exact = exact and all(x.exact for x in operands)
        value = self._record(ours, eager, None, dtype or operands[0].dtype, exact)
        data = self._data[value.name]
        if data.numel() and data.double().nan_to_num().abs().max() > MAX_MAGNITUDE:
            if not value.dtype.is_floating_point:
                return self.op(f"ops.bitwise_and({value}, 63)", f"{value} & 63", value)
            scale = 2.0 ** -int(data.nan_to_num().abs().max().log2() - 2)
            return self.op(f"{value} * {scale}", f"{value} * {scale}", value, exact=False)
        return value

    def cast(self, x, dtype):
        if x.dtype is dtype:
            return x
        eager = f"{x}.to({'real' if dtype.is_floating_point else dtype})"
        return self.op(f"ops.cast({x}, {dtype})", eager, x, dtype=dtype)

    def number(self, x):
        """`x` in a type that arithmetic leaves alone."""
        return x if x.dtype in INTEGERS and self.chance(0.7) else self.cast(x, self.real)

    def narrowed(self, x):
        halve = x.dtype is torch.float32 and self.chance(0.15)
        return self.cast(x, self.random.choice(HALVES)) if halve else x

    def dims(self, x):
        count = min(x.rank, self.random.choice([1, 1, 1, 2, 3]))
        return (
            [x.rank - 1] if self.chance(0.4) else sorted(self.random.sample(range(x.rank), count))
        )

    def partner(self, x):
        """Another tensor that broadcasts to the shape of `x`."""
        like = [v for v in self.pool if v.shape == x.shape and v is not x]
        if like and self.chance(0.7):
            y = self.random.choice(like)
            self.unused = [v for v in self.unused if v is not y]
            return y
        if self.chance(0.35):
            return self.input(x.shape)
        kept = [d for d in range(x.rank) if self.chance(0.5)]
        if self.chance(0.5):
            return self.input([n if d in kept else 1 for d, n in enumerate(x.shape)])
        return self.spread(self.input([x.shape[d] for d in kept]), x, kept)

    def spread(self, x, like, kept):
        """`x`, whose axes are those of `like` in `kept`, with the others put back."""
        ones = [n if d in kept else 1 for d, n in enumerate(like.shape)]
        if self.chance(0.5):
            flags = [d not in kept for d in range(like.rank)]
            return self.op(f"ops.broadcast({x}, {flags})", f"{x}.reshape({ones})", x)
        ours = f"ops.broadcast_in_dim({x}, {like}.shape(), {kept})"
        return self.op(ours, f"{x}.reshape({ones}).expand({list(like.shape)})", x)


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
        statistic = d.spread(statistic, x, [dim for dim in range(x.rank) if dim not in dims])
    return d.op(f"{x} - {statistic}", f"{x} - {statistic}", x, statistic)


def softmax(d, x):
    if not x.rank or not x.exact:
        return None
    x, given = d.cast(x, d.real), f"{d.dims(x)}, keepdim=True"
    top = d.op(f"ops.max({x}, {given})", f"{x}.amax({given})", x)
    weights = d.op(f"ops.exp({x} - {top})", f"({x} - {top}).exp()", x, exact=False)
    total = d._record(
        f"ops.sum({weights}, {given})", f"{weights}.sum({given})", None, d.real, False
    )
    d.softmaxes.append((top.name, total.name))
    return d.op(f"{weights} / {total}", f"{weights} / {total}", weights)


def product(d, x):
    """A matrix product, as broadcast, multiply and sum or in index notation."""
    if x.rank != 2 or not (widths := [n for n in SIZES if n * prod(x.shape) <= 3 * MAX_ELEMENTS]):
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


def stencil(d, x):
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


def permute(d, x):
    order = d.random.sample(range(x.rank), x.rank)
    return d.op(f"ops.permute({x}, {order})", f"{x}.permute({order})", x) if x.rank > 1 else None


def reshape(d, x):
    """Merges a run of axes, and splits the result anew."""
    if not x.rank:
        return None
    start = d.random.randrange(x.rank)
    stop = min(x.rank, start + d.random.choice([1, 2, 2, 3]))
    total = prod(x.shape[start:stop])
    inner = d.random.choice([n for n in range(1, total + 1) if total % n == 0])
    pieces = [total] if d.chance(0.4) or x.rank > 3 else [total // inner, inner]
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
    if not widths or prod(x.shape) > MAX_ELEMENTS // 2:
        return None
    x = d.cast(x, d.real) if x.dtype is torch.bool else x
    fill = 5.0 if x.dtype.is_floating_point else 5
    eager = f"torch.nn.functional.pad({x}, {widths}, value={fill})"
    return d.op(f"ops.pad({x}, {widths}, {fill})", eager, x)


def cat(d, x):
    if not x.rank or prod(x.shape) > MAX_ELEMENTS // 2 or x.dtype is torch.bool:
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


MOVES = {
    unary: 5,
    with_scalar: 3,
    binary: 12,
    select: 2,
    convert: 1,
    reduce: 9,
    twin_reductions: 2,
    normalize: 5,
    softmax: 3,
    product: 3,
    stencil: 3,
    permute: 3,
    reshape: 3,
    cut: 2,
    pad: 2,
    cat: 2,
    gather: 2,
}
