"""The errors of compiled elementary functions and conversions. `pytest -s` prints them."""

import math

import mpmath
import pytest
import torch
from support import emulator

from fuser_dsl import DataType, FusionDefinition, ops

# name: (the function in float64, the most ulps allowed on the CPU, and on CUDA)
FUNCTIONS = {
    "exp": (torch.exp, 2, 2.5),
    "exp2": (torch.exp2, 1, 2.5),
    "expm1": (torch.expm1, 2, 2),
    "log": (torch.log, 1.5, 1.5),
    "log2": (torch.log2, 2.5, 1.5),
    "log10": (torch.log10, 0.51, 3.5),
    "log1p": (torch.log1p, 2, 1.5),
    "sigmoid": (torch.sigmoid, 4, 4),
    "tanh": (torch.tanh, 3, 2.5),
    "erf": (torch.erf, 3, 2.5),
    "sin": (torch.sin, 2, 2.5),
    "cos": (torch.cos, 2, 2.5),
    "erfinv": (torch.erfinv, 5, 4),
    "erfcinv": (lambda c: 0 - torch.special.ndtri(c / 2) / math.sqrt(2), 8, 5),
}
FLOAT32 = torch.finfo(torch.float32)
HALVES = [torch.bfloat16, torch.float16]
SAMPLE = 2**18


def kernel(op, dtype=torch.float32, returned_on="cpu"):
    with FusionDefinition() as fd:
        fd.add_output(op(fd.define_tensor([-1], contiguity=True, dtype=dtype)))
    return lambda x: fd.execute([x])[0].to(returned_on)


def floats_with_bits(bits):
    return bits.to(torch.int32).view(torch.float32)


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


def with_neighbours(x):
    return torch.cat([floats_with_bits(x.view(torch.int32) + step) for step in (-1, 0, 1)])


@pytest.fixture(scope="module")
def sample():
    seed = torch.Generator().manual_seed(0)
    edges = [0, 2.0**-149, FLOAT32.tiny, 2.0**-25, 1e-6, 1, 2, 2**20, FLOAT32.max, math.inf]
    edges += [128, 149, 150, *map(math.log, (FLOAT32.max, FLOAT32.tiny, 2.0**-149, 2.0**-150))]
    edges = with_neighbours(torch.tensor(edges))
    any_bits = floats_with_bits(torch.randint(2**32, (SAMPLE,), generator=seed))
    uniform = [(torch.rand(SAMPLE, generator=seed) * 2 - 1) * top for top in (1, 4, 20, 160, 2**20)]
    quarter_turns = (torch.arange(SAMPLE, dtype=torch.float64) * math.pi / 2).float()
    return torch.cat([edges, -edges, any_bits, *uniform, quarter_turns])


def ulps(actual, exact):
    """Errors, in units of float32's spacing at `exact`. A wrong NaN or infinity is infinite."""
    _, exponent = torch.frexp(exact.abs().clamp(FLOAT32.tiny, FLOAT32.max))
    errors = (actual.double() - exact).abs() / torch.exp2(exponent.double() - 24)
    special = (actual.isnan() & exact.isnan()) | (actual.isinf() & (actual == exact.float()))
    return errors.nan_to_num(math.inf, math.inf).masked_fill(special, 0)


def assert_accurate(name, batches, device):
    reference, on_cpu, on_cuda = FUNCTIONS[name]
    function = kernel(getattr(ops, name), returned_on=device)
    worst = (0.0, 0.0)
    for x in batches:
        actual, exact = function(x := x.to(device)), reference(x.double())
        errors = ulps(actual, exact)
        if (name, device) == ("sigmoid", "cuda"):  # a subnormal result may be zero
            errors[(exact < FLOAT32.tiny) & (actual == 0)] = 0
        worst = max(worst, (errors.max().item(), x[errors.argmax()].item()))
        zero = (x == 0) & (exact == 0)
        assert torch.equal(actual[zero].signbit(), exact[zero].signbit())
    report = f"{name} on {device}: {worst[0]:.2f} ulps at {worst[1]!r}"
    print(report)
    assert worst[0] <= (on_cpu if device == "cpu" else on_cuda), report


def assert_identical(actual, expected):
    """Equal bits, except that any NaN matches any other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_worst_error(name, sample, device):
    assert_accurate(name, [sample], device)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_worst_error_of_every_float32(name, device):
    steps = torch.arange(2**25 if device == "cuda" else 2**20, device=device)
    batches = (floats_with_bits(steps + start) for start in range(0, 2**32, len(steps)))
    assert_accurate(name, batches, device)


@pytest.mark.parametrize("name", ["erfinv", "erfcinv"])
def test_worst_error_of_float64_inverses(name, device):
    u = torch.rand(100, dtype=torch.float64)
    if name == "erfinv":
        forward, x = mpmath.erf, torch.cat([2 * u - 1, 10 ** (-300 * u), 1 - 10 ** (-15 * u)])
        edges = [-1, 0, 1, 2, math.nan], [-math.inf, 0, math.inf, math.nan, math.nan]
    else:
        forward, x = mpmath.erfc, torch.cat([2 * u, 10 ** (-300 * u), 2 - 10 ** (-15 * u)])
        edges = [-1, 0, 1, 2, math.nan], [math.nan, math.inf, 0, -math.inf, math.nan]
    special, expected = torch.tensor(edges, dtype=torch.float64)
    actual = kernel(getattr(ops, name), torch.float64)(torch.cat([x, special]).to(device))
    torch.testing.assert_close(actual[len(x) :], expected, rtol=0, atol=0, equal_nan=True)

    def error(argument, result):
        slope = 2 / mpmath.sqrt(mpmath.pi) * mpmath.exp(-(result**2))
        return float(abs(forward(result) - argument) / slope / math.ulp(result))

    with mpmath.workdps(40):
        worst = torch.tensor(list(map(error, x.tolist(), actual.tolist()))).max().item()
    print(f"float64 {name} on {device}: {worst:.2f} ulps")
    assert worst <= 7


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", [0, -math.inf, -1e30, -200], [1, 0, 0, 0]),
        ("exp2", range(-149, 128), [2.0**n for n in range(-149, 128)]),
        ("log2", [2.0**n for n in range(-149, 128)], range(-149, 128)),
        ("log10", [10.0**n for n in range(11)], range(11)),
        ("log", [1], [0]),
        ("expm1", [-math.inf, -100, 1e-40], [-1, -1, 1e-40]),
        ("sigmoid", [-math.inf, -200, 0, 100, math.inf], [0, 0, 0.5, 1, 1]),
        ("tanh", [-math.inf, -100, 1e-40, 100], [-1, -1, 1e-40, 1]),
        ("erf", [-math.inf, -5, 5], [-1, -1, 1]),
        ("sin", [math.pi / 2, 1e-6], [1, 1e-6]),
        ("cos", [0, 1e-6, math.pi], [1, 1, -1]),
    ],
)
def test_exact_values(name, x, expected):
    x, expected = (torch.tensor(values, dtype=torch.float32) for values in (x, expected))
    assert_identical(kernel(getattr(ops, name))(x), expected)


def test_a_power_is_rounded_once_on_the_cpu(sample):
    with FusionDefinition() as fd:
        fd.add_output(ops.pow(*(fd.define_tensor([-1], dtype=torch.float32) for _ in "xy")))
    edges = [0, 2.0**-149, 0.5, 1, 1.5, 2, 3, 10, 128, 149, 2**23 + 1, 2**24, math.inf, math.nan]
    x, y = torch.cartesian_prod(*[torch.tensor([*edges, *(-x for x in edges), -0.0])] * 2).T
    assert_identical(fd.execute([x, y])[0], (x.double() ** y.double()).float())
    y = torch.randn(len(sample)) * 60 / sample.abs().log2()
    assert ulps(fd.execute([sample, y])[0], sample.double() ** y.double()).max() <= 0.51


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name, sample):
    assert kernel(getattr(ops, name))(sample).nan_to_num().abs().max() == 1


@pytest.mark.parametrize("name", ["exp", "log", "sin", "erfinv"])
def test_scalar_and_vector_loops_give_the_same_bits(name, sample):
    x = sample[::101].contiguous()
    with FusionDefinition() as fd:
        y = getattr(ops, name)(fd.define_tensor([-1], contiguity=True, dtype=DataType.Float))
        fd.add_output(y)
    (scalar,) = fd.manual_execute([x])
    y.split(0, 8).parallelize(1, "vectorize")
    (vector,) = fd.manual_execute([x])
    assert_identical(vector, scalar)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_widens_exactly(dtype, device):
    x = every_value(dtype)
    assert_identical(kernel(lambda t: ops.cast(t, DataType.Float), dtype)(x.to(device)), x.float())


@pytest.mark.parametrize("dtype", HALVES)
def test_narrowing_is_right_at_every_rounding_boundary(dtype, sample, device):
    values = every_value(dtype).float()
    positive = values[: 2**15][values[: 2**15].isfinite()].double()
    # Overflow begins halfway to the value that would follow the largest.
    following = torch.cat([positive[1:], 2 * positive[-1:] - positive[-2:-1]])
    ties = ((positive + following) / 2).float()
    x = torch.cat([with_neighbours(torch.cat([values, ties, -ties])), sample[:SAMPLE]])
    narrow = kernel(lambda t: ops.cast(t, DataType.from_torch(dtype)))
    assert_identical(narrow(x.to(device)), x.to(dtype))

    def twice(t, cast):
        """The first step rounds, the second need not, and the third must again."""
        return cast(cast(abs(cast(t))) * 1.5)

    half, single = map(DataType.from_torch, (dtype, torch.float32))
    in_place = kernel(lambda t: twice(t, lambda y: ops.cast(ops.cast(y, half), single)))
    assert_identical(in_place(x.to(device)), twice(x, lambda y: y.to(dtype).float()))


@pytest.mark.parametrize("back_end", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_divided_by_a_constant_as_on_the_cpu(back_end, dtype):
    divisors, x = [3, -6, 50, 768, 2 - 2**-23, 1e9, 0.3], every_value(dtype)
    with FusionDefinition() as fd:
        wide = ops.cast(fd.define_tensor([-1], contiguity=True, dtype=dtype), torch.float32)
        for divisor in divisors:
            fd.add_output(ops.cast(wide / divisor, dtype))
    assert "fd_divide" in fd.explain([x], "cuda").kernels[0].code
    if back_end == "cuda":
        results = [y.cpu() for y in fd.execute([x.cuda()])]
    else:
        results = emulator.function_of(fd._executor().program([x], "cuda"))(x.device, x)
    for result, expected in zip(results, fd.execute([x]), strict=True):
        assert_identical(result, expected)
