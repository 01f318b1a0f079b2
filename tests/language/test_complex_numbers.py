"""Complex values in the language, against PyTorch."""

import pytest
import torch
from torch.testing import assert_close

from fuser_dsl import DataType, DefinitionError, FusionDefinition, InputError, ops, reference
from fuser_dsl.language import complexes

UNARY = "abs neg reciprocal exp log sqrt rsqrt sin cos tan sinh cosh tanh sigmoid isnan isfinite"
BINARY = "add sub mul div pow eq ne"


def defined(function, *examples):
    with FusionDefinition() as fd:
        for result in function(*map(fd.from_pytorch, examples)):
            fd.add_output(result)
    return fd


def by_reference(function, *args):
    """Checks the math without compiling it."""
    fd = defined(function, *args)
    results = reference.evaluate(fd._math(), fd._arguments(args), float64=False)
    return complexes.complex_results(fd._builder, [x.contiguous() for x in results])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_arithmetic(dtype):
    def function(m, z, w, x):
        operands = [(z, w), (z, x), (x, w), (z, 2), (z, -1.5), (z, 0.5 - 2j), (x, 1j)]
        unary = [getattr(m, name)(z) for name in UNARY.split()]
        return unary + [getattr(m, name)(*pair) for name in BINARY.split() for pair in operands]

    args = torch.randn(3, 5, dtype=dtype), torch.randn(5, dtype=dtype), torch.randn(3, 1)
    expected = function(torch, *args)
    assert_close(by_reference(lambda *x: function(ops, *x), *args), expected, atol=1e-5, rtol=1e-5)


def test_large_and_zero_values():
    z = torch.tensor([3e30 + 4e30j, 1e-30j, 0, -4, complex(-4, -0.0)])
    actual = by_reference(lambda z: [abs(z), ops.sqrt(z), (z + 1) / (z - 1), ops.isnan(z**0.5)], z)
    assert_close(actual[:3], [abs(z), z.sqrt(), (z + 1) / (z - 1)], atol=0, rtol=1e-6)
    assert not actual[3].any()


def test_shapes_sums_and_casts():
    def ours(z, rows):
        joined = ops.cat([z, ops.pad(z[:, 1:], [1, 0], 2j)], 0)
        return [
            ops.sum(ops.reshape(joined, [z.size(1), -1]), [1]),
            ops.mean(ops.transpose(z)[rows], keepdim=True),
            ops.where(ops.real(z) > 0, z, 1),
            ops.cast(ops.imag(z), DataType.ComplexDouble),
            ops.cast(z, DataType.Bool),
            ops.full(z.shape(), 1 + 1j, torch.complex64),
            ops.compute([z.size(0)], lambda i: ops.imag(z[i, 0] * z[i, 1])),
        ]

    z, rows = torch.randn(3, 4, dtype=torch.complex64), torch.tensor([3, 1])
    joined = torch.cat([z, torch.cat([torch.full((3, 1), 2j), z[:, 1:]], 1)])
    expected = [
        joined.view(4, -1).sum(1),
        z.t()[rows].mean((0, 1), keepdim=True),
        torch.where(z.real > 0, z, 1),
        z.imag.cdouble(),
        z.bool(),
        torch.full_like(z, 1 + 1j),
        (z[:, 0] * z[:, 1]).imag,
    ]
    assert_close(by_reference(ours, z, rows), expected)


def test_complex_arguments_and_results(device):
    with FusionDefinition() as fd:
        z = fd.define_tensor([-1, -1], dtype=DataType.ComplexFloat)
        factor, x = fd.define_scalar(DataType.ComplexDouble), fd.define_tensor([-1])
        fd.add_output(z * factor + ops.complex(x, -x) * fd.define_scalar(2j))
    given, x = torch.randn(7, 4, dtype=torch.cfloat, device=device), torch.randn(7, device=device)
    args = [given.t().conj(), 1 - 3j, x]
    expected = args[0] * (1 - 3j) + torch.complex(x, -x) * 2j
    assert_close(fd.execute(args), [expected])
    assert_close(fd.validate(args, [expected]), [expected])
    assert len(fd.explain(args).kernels) == 1
    script = {}
    exec(fd.repro_script_for(args), script)
    assert_close(script["fd"].execute(args), [expected])
    with pytest.raises(InputError, match=r"expected a tensor of torch\.complex64 of rank 2"):
        fd.execute([torch.view_as_real(given), 1, x])


def test_a_complex_input_is_overwritten(device):
    with FusionDefinition() as fd:
        z = fd.define_tensor([-1], dtype=torch.complex64)
        fd.add_output(z * 1j, z)
    given = torch.randn(9, dtype=torch.complex64, device=device)
    expected = given * 1j
    fd.execute([given])
    assert_close(given, expected)


@pytest.mark.parametrize(
    "function",
    [ops.floor, ops.max, lambda z: z < 1, lambda z: ops.compute(z.shape(), lambda i: z[i])],
)
def test_what_has_no_complex_form_says_so(function):
    with FusionDefinition() as fd, pytest.raises(DefinitionError, match=r"complex.*ops\.real"):
        function(fd.define_tensor([4], dtype=DataType.ComplexFloat))
