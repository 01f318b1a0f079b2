"""The reference evaluator, on math built by hand. Random fusions check it against PyTorch too."""

import operator
from itertools import product
from math import erfc, inf, nan

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuser_dsl import primitives, reference
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import Math, Reduction, Stage
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Step
from fuser_dsl.reference.evaluator import evaluate


def math_of(tensors, shape, values, reducer=None, reduced=0):
    """One stage. `values(*roots, *readers)` gets a function that reads each of `tensors`."""
    stages, readers = {}, []
    for n, x in enumerate(tensors):
        dtype = DataType.from_torch(x.dtype)
        stages[n] = Stage(f"x{n}", "input", axes.roots(x.shape), (dtype,))
        readers.append(lambda *at, n=n, t=dtype: scalar.read(Ref(n), t, tuple(map(index.lift, at))))
    roots, last = axes.roots(shape), len(tensors)
    made, rank = values(*roots, *readers), len(shape) - reduced
    reduction = reducer and Reduction(reducer, roots[rank:])
    stages[last] = Stage("y", "op", roots[:rank], tuple(v.dtype for v in made), made, reduction)
    return Math(stages, tuple(range(last)), tuple(Ref(last, n) for n in range(len(made))))


def elementwise(function, *tensors, float64=True):
    math = math_of(tensors, tensors[0].shape, lambda i, *xs: (function(*(x(i) for x in xs)),))
    return evaluate(math, tensors, float64)[0]


def applied(op, *tensors, **options):
    return elementwise(lambda *xs: scalar.apply(op, *xs), *tensors, **options)


def assert_equal(result, expected):
    expected = torch.as_tensor(expected, dtype=result.dtype, device=result.device)
    torch.testing.assert_close(result, expected, equal_nan=True)


BINARY = {"pow", "atan2", "fmod", "div", "copysign", "add", "sub", "mul", "maximum", "minimum"}


@pytest.mark.parametrize(
    "op", sorted((scalar.FLOAT | scalar.ARITHMETIC) - {"erfcinv", "fma", "nextafter"})
)
def test_floats_are_computed_in_float64(op, device):
    x = torch.tensor([-inf, -2.5, -0.0, 0.1, 0.5, 1.5, inf, nan], device=device)
    operands = (x, x.flip(0)) if op in BINARY else (x,)
    result = applied(op, *operands)
    assert result.dtype is torch.float64
    assert_equal(result, getattr(torch, op)(*(x.double() for x in operands)))
    assert applied(op, *operands, float64=False).dtype is torch.float32


def test_the_float_ops_that_differ_from_pytorchs():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    assert applied("nextafter", one, two).item() == 1 + 2**-23
    assert applied("fma", two, two, one).item() == 5
    assert_equal(applied("erfcinv", torch.tensor([erfc(9.0), 1], dtype=torch.float64)), [9, 0])


def truncdiv(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


ON_INTEGERS = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "xor", "lt", "le", "eq", "ne")},
    **{"and": operator.and_, "or": operator.or_, "maximum": max, "minimum": min},
    **{"neg": operator.neg, "abs": abs, "not": operator.invert},
    **{"shl": operator.lshift, "shr": operator.rshift},
    **{"truncdiv": truncdiv, "truncmod": lambda a, b: a - truncdiv(a, b) * b},
}


@pytest.mark.parametrize(
    "dtype", [t for t in DataType if t.is_integer and t is not DataType.Index], ids=str
)
def test_integers_wrap_around_as_in_c(dtype):
    low, high = dtype.limits
    edges = sorted({n for n in (low, low + 1, -7, -1, 1, 2, 7, high // 2, high) if n and n >= low})
    for op, function in ON_INTEGERS.items():
        others = [0, 1, 8 * dtype.itemsize - 1] if op in ("shl", "shr") else edges
        cases = list(product(*([edges] if op in ("neg", "abs", "not") else [edges, others])))
        operands = (torch.tensor(xs, dtype=dtype.torch_dtype) for xs in zip(*cases, strict=True))
        expected = [scalar.const(function(*case), dtype).value for case in cases]
        assert applied(op, *operands).tolist() == expected, op


def test_casts_round_even_in_float64():
    x = torch.tensor([1.0001, 2049, 70000])
    there_and_back = elementwise(lambda v: scalar.cast(scalar.cast(v, DataType.Half), v.dtype), x)
    assert there_and_back.tolist() == [1, 2048, inf]
    assert elementwise(lambda v: scalar.bitcast(v, DataType.UInt32), -x).tolist() == (
        (-x).view(torch.uint32).tolist()
    )


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        (lambda i: index.add(index.mul(i, 2), 1), [1, 3, 5, 7]),
        (lambda i: index.sub(7, i), [7, 6, 5, 4]),
        (lambda i: index.mul(i, index.floordiv(i, 2)), [0, 0, 2, 3]),
        (lambda i: index.mod(index.sub(i, 1), 3), [2, 0, 1, 2]),
        (lambda i: index.minimum(index.maximum(i, 1), 2), [1, 1, 2, 2]),
        (lambda i: index.mod(5, i), [0, 0, 1, 2]),
    ],
)
def test_index_arithmetic(position, expected):
    x = torch.arange(16)[::2] // 2
    math = math_of([x], [4], lambda i, read: (read(position(i)),))
    assert evaluate(math, [x])[0].tolist() == expected


def test_gathered_indices_are_clamped():
    tensors = torch.arange(5), torch.tensor([-9, 2, 9])
    math = math_of(tensors, [3], lambda i, x, at: (x(index.clamped(at(i), 5)),))
    assert evaluate(math, tensors)[0].tolist() == [0, 2, 4]


ROWS = torch.tensor([[3, 1, 3, 2, 1], [0, nan, 5, nan, 1], [-4, -2, -2, -8, -8]])


def constant(value):
    return scalar.const(value, DataType.Float)


REDUCTIONS = {
    "sum": (lambda x, r: (x,), lambda x: [x.sum(1)]),
    "prod": (lambda x, r: (x,), lambda x: [x.prod(1)]),
    "max": (lambda x, r: (x,), lambda x: [x.amax(1)]),
    "min": (lambda x, r: (x,), lambda x: [x.amin(1)]),
    "argmax": (lambda x, r: (x, scalar.cast(r, DataType.Int)), lambda x: x.max(1)),
    "argmin": (lambda x, r: (x, scalar.cast(r, DataType.Int)), lambda x: x.min(1)),
    "welford": (
        lambda x, r: (x, constant(0), constant(1)),
        lambda x: [x.mean(1), x.var(1) * 4, [5] * 3],
    ),
    "online": (
        lambda x, r: (constant(1), x),
        lambda x: [(x - x.amax(1, keepdim=True)).exp().sum(1), x.amax(1)],
    ),
}


@pytest.mark.parametrize("reducer", REDUCTIONS)
@pytest.mark.parametrize("manner", ["whole", "in pieces", "rfactored"])
def test_reducers(reducer, manner, monkeypatch):
    element, expected = REDUCTIONS[reducer]
    math = math_of([ROWS], ROWS.shape, lambda i, r, x: element(x(i, r), r), reducer, 1)
    if manner == "in pieces":
        monkeypatch.setattr(reference.evaluator, "_POINTS", 10)
    if manner == "rfactored":
        split = Step("split", {"stage": 1, "axis": 1, "factor": 7, "inner_split": True})
        math = primitives.replay(math, [split, Step("rfactor", {"stage": 1, "loops": [1]})]).math
    for result, wanted in zip(evaluate(math, [ROWS]), expected(ROWS.double()), strict=True):
        assert_equal(result, wanted)


@pytest.mark.parametrize(("reducer", "identity"), [("sum", 0), ("prod", 1), ("max", -inf)])
def test_a_reduction_of_nothing_is_its_identity(reducer, identity):
    x = torch.empty(2, 0)
    math = math_of([x], x.shape, lambda i, r, read: (read(i, r),), reducer, 1)
    assert evaluate(math, [x])[0].tolist() == [identity] * 2


def test_the_mean_of_nothing_is_nan():
    x, (element, _) = torch.empty(2, 0), REDUCTIONS["welford"]
    math = math_of([x], x.shape, lambda i, r, read: element(read(i, r), r), "welford", 1)
    assert_equal(torch.stack(evaluate(math, [x])), [[nan, nan], [0, 0], [0, 0]])


def test_broadcast_reads_take_no_memory():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.bytes = max(self.bytes, result.untyped_storage().nbytes())
            return result

    x = torch.ones(1000)
    math = math_of([x], [1000, 1000], lambda i, r, read: (read(i),), "sum", 1)
    with Largest() as largest:
        assert evaluate(math, [x])[0].tolist() == [1000] * 1000
    assert largest.bytes <= 8000
