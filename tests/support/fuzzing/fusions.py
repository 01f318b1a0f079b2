"""Draws a fusion, spelled twice: with our ops, and in plain PyTorch.

The data are small integers, so that most values are exact in any float type and any order of
summation. Only exact values meet the ops that would magnify a rounding error: comparisons, argmax
and casts to narrower types.
"""

from dataclasses import dataclass
from math import prod

import torch

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 31, 32, 33, 40, 64, 65, 96, 127, 128, 129, 257)
MAX_MAGNITUDE = 256  # every integer up to here is a bfloat16
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32)


def sample(shape, dtype, seed, low=-4, high=4, order=None, gap=0, offset=0, expand=None, nan=False):
    """Integers in [low, high], with their axes in `order` in memory, and `gap` after each row."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        if axis != expand:
            strides[axis], stride, gap = stride, stride * max(1, shape[axis]) + gap, 0
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(low, high + 1, (offset + stride,), generator=generator).to(dtype)
    if nan:
        data[torch.randint(len(data), (2,), generator=generator)] = torch.nan
    return data.as_strided(shape, strides, offset)


def recurrence(a, b, dim):
    """h[t] = a[t] * h[t - 1] + b[t], one step at a time."""
    if b.is_meta:
        return b
    states = []
    for decay, gain in zip(a.unbind(dim), b.unbind(dim), strict=True):
        states.append(states[-1] * decay + gain if states else gain)
    return torch.stack(states, dim) if states else b


def eagerly(values, args, float_type):
    """Every value by name, computed by PyTorch with `float_type` for all floats."""
    names = {"torch": torch, "real": float_type, "recurrence": recurrence}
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


@dataclass(frozen=True)
class Family:
    """A kind of fusion."""

    moves: dict  # the weight of each function that makes a value from another, or declines
    ranks: tuple[int, ...] = (1, 2, 2, 2, 2, 3, 3, 4)
    sizes: tuple[int, ...] = SIZES
    least: int = 0  # elements in the first input
    empty: bool = False
    branching: float = 0.3  # how often an op starts from an earlier value than the last
    permuted: float = 0.15  # the share of inputs whose axes lie in a random order
    dims: tuple[int, ...] | None = None  # that reductions are over
    copies: tuple[int, ...] = ()  # how many siblings there may be, all drawn with the same choices
    reshaped: bool = False  # whether each sibling has a shape of its own


class Drawing:
    def __init__(self, random, most):
        self.random, self.most = random, most  # elements in the first input
        self.real = random.choices([torch.float32, torch.float64], [6, 1])[0]
        self.symbolic = random.random() < 0.4
        self.nans = random.random() < 0.08
        self.values, self.pool, self.unused = [], [], []
        self.softmaxes = []  # (max, sum) pairs that `online` can join
        self._data = {
            "torch": torch,
            "real": torch.float64,
            "sample": sample,
            "recurrence": recurrence,
        }

    def draw(self, family):
        """Returns the values in order, and the outputs."""
        random, self.family = self.random, family
        self.most += family.least
        shapes = [self._drawn_shape()]
        for _ in range(1, random.choice(family.copies)) if family.copies else ():
            shapes.append(self._drawn_shape() if family.reshaped else shapes[0])
        state, outputs = random.getstate(), []
        for shape in shapes:
            random.setstate(state)
            self.pool, self.unused = [], []
            outputs += self._outputs(shape)
        return self.values, outputs

    def _drawn_shape(self):
        random, family, shape = self.random, self.family, None
        while not shape or not family.least <= prod(shape) <= self.most:
            shape = random.choices(family.sizes, k=random.choice(family.ranks))
        if family.empty:
            shape[random.randrange(len(shape))] = 0
        return shape

    def _outputs(self, shape):
        random, family = self.random, self.family
        self.unused.append(self.input(shape))
        self.pool += self.unused
        moves, weights = zip(*family.moves.items(), strict=True)
        wanted = random.choice([1, 2, 2, 3, 3, 4, 5, 6])
        for _ in range(100):
            x = random.choice(self.pool) if self.chance(family.branching) else self.pool[-1]
            if (result := random.choices(moves, weights)[0](self, x)) not in (None, x):
                self.unused = [v for v in self.unused if v is not x] + [result]
                self.pool.append(result)
            if len(self.pool) > wanted:
                break
        used = [v for v in self.pool[1:] if v not in self.unused]
        extra = [v for v in used if self.chance(family.branching / 2.5)]
        outputs = [self.narrowed(v) for v in self.unused] + extra
        if self.chance(0.03):  # an output may be an input, or be given twice
            outputs.append(random.choice([self.pool[0], outputs[0]]))
        return outputs

    def chance(self, probability):
        return self.random.random() < probability

    def record(self, ours, eager, argument, dtype, exact):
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
        if rank > 1 and self.chance(self.family.permuted):
            options["order"] = random.sample(range(rank), rank)
        for option, values in (("gap", [1, 3, 4]), ("offset", [1, 2, 4]), ("expand", range(rank))):
            if rank and self.chance(0.07):
                options[option] = random.choice(values)
        if self.nans and dtype.is_floating_point:
            options["nan"] = True
        declared = [-1 if self.symbolic and n != 1 and self.chance(0.9) else n for n in shape]
        spelled = "".join(f", {option}={value}" for option, value in options.items())
        argument = f"sample({list(shape)}, {dtype}, {len(self.values)}{spelled})"
        return self.record(
            f"fd.define_tensor({declared}, dtype={dtype})", None, argument, dtype, True
        )

    def scalar(self):
        number = str(self.random.choice([-2.0, 3.0]))
        return self.record(f"fd.define_scalar(dtype={self.real})", None, number, self.real, True)

    def op(self, ours, eager, *operands, dtype=None, exact=True):
        exact = exact and all(x.exact for x in operands)
        value = self.record(ours, eager, None, dtype or operands[0].dtype, exact)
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
        if self.family.dims:
            return sorted({dim % x.rank for dim in self.family.dims})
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
        return self.broadcast(self.input([x.shape[d] for d in kept]), x, kept)

    def broadcast(self, x, like, kept):
        """`x`, whose axes are those of `like` in `kept`, with the others put back."""
        ones = [n if d in kept else 1 for d, n in enumerate(like.shape)]
        if self.chance(0.5):
            flags = [d not in kept for d in range(like.rank)]
            return self.op(f"ops.broadcast({x}, {flags})", f"{x}.reshape({ones})", x)
        ours = f"ops.broadcast_in_dim({x}, {like}.shape(), {kept})"
        return self.op(ours, f"{x}.reshape({ones}).expand({list(like.shape)})", x)
