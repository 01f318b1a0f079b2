"""Inputs on which fusion compilers are known to go wrong. The answers are PyTorch's."""

from math import inf, nan, pi

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_like_eager

from fuser_dsl import fuse

t = torch.tensor


def ar(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


def wide(x, times=257):
    """Long enough rows for whole vectors and a tail."""
    return x.repeat_interleave(times, -1)


NANS = t([[nan, 1, 2], [1, nan, 2], [1, 2, nan], [1, 2, 3]])
CASES = {
    "extremes keep NaN": (lambda x: (x.amax(1), x.amin(1)), NANS),
    "extremes keep NaN in long rows": (lambda x: (x.amax(1), x.amin(1)), wide(NANS)),
    "extremes reach infinity": (lambda x: ((-x).amax(), x.amin()), torch.full((5,), inf)),
    "a missing bound": (lambda x: x.clamp(min=2) * 0.5, wide(t([inf, 0, 3]))),
    "tanh": (lambda x: (x.tanh(), x.half() == -inf), wide(t([nan, -100, 100, -inf]))),
    "masked softmax": (
        lambda x: (x.softmax(1), x.logsumexp(1)),
        wide(t([[-inf, -inf, 0, 0], [-inf] * 4])),
    ),
    "variance far from zero": (
        lambda x: (x.var(correction=0), torch.var_mean(x, correction=0)[0]),
        1e5 + t([-1.0, 0, 1]).repeat(1024),
    ),
    "half sums": (lambda x: (x.half().sum(), x.bfloat16().sum()), torch.ones(4096)),
    "a cast down and up": (lambda x: x.half().float(), wide(t([1.0001, 2049, 70000]))),
    "an empty kept axis": (lambda x: x.sum(1), torch.ones(2, 3, 0)),
    "an empty reduced axis": (lambda x: (x.sum(1), x.mean(1)), torch.ones(2, 0)),
    "empty softmax": (lambda x: (x.softmax(0), x.view(1, 0, 3) + 1), torch.ones(0)),
    "no axes": (lambda x: (x.sum(0, keepdim=True), x.softmax(0)), t(3.0)),
    "a slice inside": (lambda x: x[:, :8] * 2, ar(2, 9)),
    "clipped slices": (lambda x: (x[2:9] + 0, x[7:9] + 0, x[-9:2] + 0), ar(5)),
    "an empty piece": (lambda x: torch.cat([-x[:, 2:], x[:, :2], x[:, :0]], 1), ar(2, 4)),
    "a padded sum": (lambda x: F.pad(x, (1, 2), value=5).sum(), torch.ones(4099)),
    "division": (
        lambda a, b: (a // b, a % b, a.fmod(b)),
        wide(t([7, -7, 7, -7])),
        wide(t([2, 2, -2, -2])),
    ),
    "promotion": (
        lambda x, y: (torch.where(x > 0, 2.0, -1.0), x + y, x.int().sum()),
        t([1.0]).half(),
        t(2.0),
    ),
    "two reductions": (
        lambda x: x.sum(1, keepdim=True) + (2 * x).sum(1, keepdim=True) + x,
        torch.ones(8, 64),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_as_pytorch(name, device):
    function, *args = CASES[name]
    tolerances = {"rtol": 2e-3, "atol": 0} if "variance" in name else {}
    assert_like_eager(function, *(x.to(device) for x in args), **tolerances)


def test_one_function_on_many_layouts(device):
    fused, x = fuse(lambda x: x + 1), ar(8, 8).to(device)
    image = ar(2, 5, 2, 2).to(device, memory_format=torch.channels_last)[:, :4]
    row = [x.as_strided((1, 5), (stride, 1)) for stride in (5, 1, 99)]
    shifted = ar(65).to(device)[1:].view(8, 8)
    for given in [x, x.double(), x.t(), shifted, x[:4], x[:, :2].t(), image, image.half(), *row]:
        result, expected = fused(given), given + 1
        assert torch.equal(result, expected) and result.dtype == given.dtype
        assert result.squeeze().stride() == expected.squeeze().stride()


def test_expanded_inputs(device):
    total = fuse(lambda x: x.sum(0))
    assert total(t(2.0, device=device).expand(4, 3)).tolist() == [8] * 3
    assert total(t(1.0, device=device).expand(2**25)).item() == 2**25


def test_constants_keep_all_their_digits(device):
    y = fuse(lambda x: torch.sin(x * pi))(torch.ones(1, dtype=torch.float64, device=device))
    assert y.item() == pytest.approx(1.2246467991473532e-16, rel=1e-6, abs=0)


def test_integer_division_never_traps():
    divide = fuse(lambda a, b: a // b)
    assert divide(t([-(2**31)]).int(), t([-1]).int()).item() == -(2**31)
    for function in (divide, fuse(lambda a, b: a % (b * 2)), fuse(lambda a, b: a // 0)):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function(t([1, 2]), t([1, 0]))


def test_bad_axes():
    with pytest.raises(IndexError):
        fuse(lambda x: x.amax(1))(torch.ones(2, 0))
    with pytest.raises(IndexError):
        fuse(lambda x: torch.var_mean(x, 2))(torch.ones(2, 3))


def test_each_bfloat16_op_rounds_as_eagers_does(device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    assert_like_eager(lambda x: (x * 1.3 + x) * x - x, x, atol=0, rtol=0)
