"""Each family of ATen ops against eager: values, types and strides."""

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_like_eager, gradients

from fuser_dsl import fuse

UNARY = """abs acos asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac
    lgamma log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh
    trunc isnan isinf isfinite signbit logical_not square nan_to_num"""
BINARY = """add sub mul div atan2 copysign fmod remainder floor_divide maximum minimum pow
    eq ne lt le gt ge logical_and logical_or logical_xor"""
ACTIVATIONS = """celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu
    silu softplus softsign tanhshrink"""


def test_unary_ops(device):
    x = torch.randn(5, 19, device=device)
    assert_like_eager(lambda x: [getattr(torch, name)(x) for name in UNARY.split()], x)


def test_binary_ops_broadcast(device):
    x, y = torch.randn(5, 19, device=device), torch.randn(19, device=device)
    assert_like_eager(lambda x, y: [getattr(torch, name)(x, y) for name in BINARY.split()], x, y)


def test_activations_and_their_gradients(device):
    def activations(x):
        return [getattr(F, name)(x) for name in ACTIVATIONS.split()] + [
            F.gelu(x, approximate="tanh")
        ]

    args = [(3 * torch.randn(41, device=device)).requires_grad_()]
    torch.testing.assert_close(gradients(fuse(activations), args), gradients(activations, args))


def test_integer_and_boolean_ops(device):
    def function(a, b, mask):
        return (
            *(a & b, a | 5, a ^ b, ~a, a << 3, a >> 1, a**2, a * 1000, abs(a), a.sign(), -a),
            *(a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a.clamp(-3, 2.5)),
            *(mask + mask, mask * mask, mask & ~mask, mask + 1, mask * 0.5, a.sqrt(), a > 0.5),
            *(a < 1000, torch.add(a, b, alpha=3), 2 - a, 2 ** b.abs(), a.masked_fill(mask, 7)),
        )

    a = torch.randint(-128, 128, (37,), dtype=torch.int8, device=device)
    b = torch.tensor([3, -5], dtype=torch.int16, device=device).repeat(19)[:37]
    assert_like_eager(function, a, b, a > 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_after_each_op(dtype, device):
    def function(x, y):
        return (x + y) * y - x, (x * 0.1) * 3, x / y * y, x == 0.1, x.clamp(-0.3, 0.7)

    x, y = torch.randn(2, 257, device=device).to(dtype)
    x[0] = 0.1
    assert_like_eager(function, x, y, rtol=0, atol=0)


def test_mixed_types(device):
    def function(half, brain, whole, wide):
        return (
            half + brain,
            half * whole,
            half + wide,
            whole / wide,
            torch.where(whole > 3, half, 1),
        )

    x = torch.randn(9, device=device)
    whole, wide = torch.arange(9, device=device), torch.tensor(2.5, dtype=torch.float64)
    assert_like_eager(function, x.half(), x.bfloat16(), whole, wide)


REDUCTIONS = {
    "totals": lambda x: (x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), x.prod(2)),
    "typed": lambda x: (x.sum(2, dtype=torch.float64), (x > 0).sum(2), x.half().mean(2)),
    "extremes": lambda x: (x.amax(1), x.min(), *x.max(2), x.min(0).indices, x.argmax()),
    "spread": lambda x: (x.var(2), x.std(2, correction=0), *torch.var_mean(x, (0, 1))),
    "truth": lambda x: ((x > 1).any(2), (x > -1).all(2), x.any()),
    "norms": lambda x: (x.norm(dim=2), x.logsumexp(2), F.normalize(x, dim=2), x.log_softmax(1)),
}
SHAPES = {
    "views": lambda x: x.permute(2, 0, 1).reshape(10, -1).t().unsqueeze(1).squeeze()[1:, ::3] * 2,
    "pieces": lambda x: [2 * piece for piece in (*x.split(4, 2), *x.unbind(0), x[:, -1, -4:-1])],
    "joins": lambda x: (torch.cat([x, x.half()], 1), torch.stack([x, -x], -1), x.flip(0, 2)),
    "pads": lambda x: (F.pad(x, (2, -1, 0, 3), value=1.5), x.tril(1), x.triu()),
    "fills": lambda x: (torch.ones_like(x), x.new_full((2,), 3), torch.full_like(x, 2) * x),
    "ranges": lambda x: (
        x + torch.arange(x.size(2), device=x.device),
        torch.arange(0.5, 2, 0.25, device=x.device) * torch.tensor(2.0),
    ),
    "layouts": lambda x: (x.transpose(0, 2) + 1, x.transpose(0, 2).contiguous(), x.clone()),
}


@pytest.mark.parametrize("name", [*REDUCTIONS, *SHAPES])
def test_reductions_and_shape_ops(name, device):
    assert_like_eager((REDUCTIONS | SHAPES)[name], torch.randn(3, 6, 10, device=device))


def test_indexing(device):
    def function(x, rows, columns):
        picked = (x.exp() + x[0]).gather(1, columns)
        return x[rows - 2], x[:, rows], x.index_select(0, rows), F.embedding(columns, x.t()), picked

    x = torch.randn(5, 7, device=device)
    rows, columns = torch.tensor([4, 0, 1], device=device), torch.randint(7, (5, 2), device=device)
    assert_like_eager(function, x, rows, columns)


def test_writes_to_parts_of_a_tensor(device):
    def function(x):
        y = x.clone()
        y[:, 1:-2] = x[:, :4] * 2
        y[-1] += 1
        return y

    assert_like_eager(function, torch.randn(5, 7, device=device))


LAYERS = {
    "layer_norm": lambda x, w, _: F.layer_norm(x.transpose(1, 2), (6,), w, w * 2),
    "rms_norm": lambda x, w, _: F.rms_norm(x.transpose(1, 2), (6,), w),
    "group_norm": lambda x, w, _: F.group_norm(x, 2, w, w),
    "batch_norm": lambda x, w, _: F.batch_norm(x, None, None, w, w, training=True),
    "variance": lambda x, w, _: x.std((0, 2)) * w,
    "softmax": lambda x, w, _: (x * w[:, None]).softmax(-1)[1:, 2],
    "cross_entropy": lambda x, w, labels: F.cross_entropy(x[..., 0] * w, labels),
    "weighted": lambda x, w, labels: F.cross_entropy(x[..., 0], labels, w.detach().abs()) + w.sum(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients(name, device):
    x = torch.randn(4, 6, 10, device=device, requires_grad=True)
    w = torch.randn(6, device=device, requires_grad=True)
    args, fused = [x, w, torch.tensor([5, -100, 0, 2], device=device)], fuse(LAYERS[name])
    torch.testing.assert_close(gradients(fused, args), gradients(LAYERS[name], args))


def test_what_the_table_lacks_runs_in_pytorch(device):
    def function(x, w):
        y = (x @ w).relu().cumsum(1)
        return y.sort(1).values + 1, torch.complex(y, y).acos().real, (y[y > 1] * 2).sum()

    args = torch.randn(4, 5, device=device), torch.randn(5, 3, device=device)
    calls = ["mm", "sort", "acos", "index", "mul", "sum"]
    assert_like_eager(function, *args, library_calls=calls)
