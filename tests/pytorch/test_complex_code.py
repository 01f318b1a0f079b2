"""PyTorch's complex ops, fused as pairs of reals."""

import pytest
import torch
from support.eager import assert_gradients_like_eager, assert_like_eager

from fuser_dsl import fuse


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)


def compiled(function):
    return torch.compile(function, backend="fuser_dsl", fullgraph=True)


@pytest.mark.parametrize("wrap", [fuse, pytest.param(compiled, marks=pytest.mark.slow)])
def test_rotary_embeddings(wrap, device):
    x = torch.randn(2, 5, 3, 8, device=device, requires_grad=True)
    turns = torch.randn(5, 4, dtype=torch.complex64, device=device)
    assert_gradients_like_eager(rotary, x, turns, wrap=wrap)
    assert len(fuse(rotary).explain(x.detach().bfloat16(), turns).kernels) == 1


CASES = {
    "arithmetic": lambda z, x: ((z.conj() * 2j + x) / (z - 0.5), torch.sub(x, z, alpha=2), 1 / z),
    "polar": lambda z, x: (torch.polar(x.abs(), x) * z, z.abs(), z.angle(), z.sgn()),
    "functions": lambda z, x: (z.exp(), z.log(), z.sqrt(), z.sin(), z.tanh(), z**2),
    "parts": lambda z, x: (torch.complex(x, x * 2).square().real * 2, (z * z).imag + 1),
    "sums": lambda z, x: ((z * x).sum(1), z.mean(), torch.where(x > 0, z, 0).sum(0).abs()),
    "shapes": lambda z, x: (z.t() * 2, torch.cat([z, -z])[1:, ::2].flip(0) + 1j, z.flatten() * 3),
    "casts": lambda z, x: (x.to(z.dtype) * z, z.cdouble() + x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_complex_ops_and_their_gradients(name, device):
    def function(z, x):
        return [torch.view_as_real(y) if y.is_complex() else y for y in CASES[name](z, x)]

    z = torch.randn(4, 6, dtype=torch.complex64, device=device)
    x = torch.randn(6, device=device)
    assert_like_eager(CASES[name], z, x)
    args = z.requires_grad_(), x.requires_grad_()
    assert_gradients_like_eager(function, *args, atol=1e-4, rtol=1e-4)


def test_between_transforms_and_on_lazy_conjugates(device):
    def function(x, z):
        return torch.fft.irfft(torch.fft.rfft(x) * z.conj() + 1), z * 2

    x, z = torch.randn(3, 8, device=device), torch.randn(5, dtype=torch.complex64, device=device)
    assert_like_eager(function, x, z, library_calls=["_fft_r2c", "_fft_c2r"])
    double = fuse(lambda z: z * 2)
    for given in (z, z.conj(), z):
        torch.testing.assert_close(double(given), given * 2)
