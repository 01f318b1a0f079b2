"""Random ops, and the functions that densities are made of."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_gradients_like_eager, assert_like_eager, calls_of, real_strides

from fuser_dsl import fuse
from fuser_dsl.pytorch.program import observing


def draws(x):
    def new():
        return torch.empty_like(x)

    return (
        new().bernoulli_(0.2),
        new().bernoulli_(x[0]),
        torch.bernoulli(x),
        new().uniform_(-1, 3),
        new().normal_(2, 3),
        torch.normal(x * 4, x[0]),
        new().exponential_(2),
        new().log_normal_(1, 0.5),
        new().cauchy_(1, 2),
        F.dropout1d(x, 0.25),
    )


@pytest.mark.slow
def test_draws_are_ours_and_have_the_distributions_of_eager(device):
    x = torch.rand(4, 5000, device=device).T
    with observing() as programs:
        ours = fuse(draws)(x)
    assert calls_of(programs) == []
    for a, b in zip(ours, draws(x), strict=True):
        assert (a.shape, a.dtype, real_strides(a)) == (b.shape, b.dtype, real_strides(b))
        marks = b.quantile(torch.linspace(0.05, 0.95, 10, device=device))
        below = [(y[..., None] <= marks).float().mean((0, 1)) for y in (a, b)]
        torch.testing.assert_close(*below, rtol=0, atol=0.05)


def test_halves_keep_small_probabilities_and_open_ends(device):
    def function(x):
        return x.bernoulli(1e-4), x.clone().uniform_(1, 2), x.clone().exponential_()

    rare, even, waits = fuse(function)(torch.empty(200_000, dtype=torch.bfloat16, device=device))
    assert 1 < rare.sum() < 60 and even.max() < 2 and waits.min() > 0
    assert abs(even.float().mean() - 1.5) < 0.02 and abs(waits.float().mean() - 1) < 0.02


def test_a_bad_probability_is_refused():
    with pytest.raises(RuntimeError, match=r"expects p to be in \[0, 1\]"):
        fuse(lambda x: x.bernoulli(1.5))(torch.ones(3))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 2e-6), pytest.param(torch.float64, 1e-8, marks=pytest.mark.slow)],
)
def test_the_derivatives_of_lgamma(dtype, tolerance, device):
    x = torch.tensor([-7.3, -2.5, -0.01, 1e-6, 0.3, 1, 1.4616, 2, 5.5, 40, 1e6, 1e30])
    x = x.to(device, dtype)
    ours = fuse(lambda x: (x.digamma(), x.polygamma(1)))(x)
    exact = x.double().digamma(), x.double().polygamma(1)
    torch.testing.assert_close(ours, exact, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_the_poles_of_digamma_and_the_gradient_of_lgamma(device):
    assert_like_eager(torch.digamma, torch.tensor([0, -0.0, -3, inf, -inf, nan], device=device))
    assert_gradients_like_eager(torch.lgamma, torch.rand(7, device=device).requires_grad_())
