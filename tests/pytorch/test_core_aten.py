"""The rest of the table against eager, and what of Core ATen is left to PyTorch."""

from math import frexp, inf, nan

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_gradients_like_eager, assert_like_eager

from fuser_dsl import fuse
from fuser_dsl.pytorch.decompositions import decompositions
from fuser_dsl.pytorch.table import TABLE

aten = torch.ops.aten

LEFT = {
    "products": "addmm bmm mm",
    "PyTorch's is faster": "_embedding_bag",
    "sorts": "randperm sort",
    "transforms": "_fft_c2r _fft_r2c",
    "shapes and numbers that depend on data": "_local_scalar_dense nonzero",
}


def test_what_of_core_aten_is_left_to_pytorch():
    def is_left(name):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        return (
            torch.Tag.core in op.tags
            and not op._schema.is_mutable
            and not torch._C._dispatch_has_kernel_for_dispatch_key(
                name, "CompositeImplicitAutograd"
            )
            and op not in TABLE
            and op not in decompositions()
        )

    names = [x for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::")]
    left = {name.removeprefix("aten::").partition(".")[0] for name in filter(is_left, names)}
    assert left == set(" ".join(LEFT.values()).split())


def labels(x):
    return x.detach().argmax(1).roll(1, -1)


# Each takes a tensor of 2 x 4 x 6 x 6.
WITH_GRADIENTS = {
    "repeat": lambda x: (x[0].repeat(2, 1, 3, 2), x[0, 0, 0, 0].repeat(3)),
    "roll": lambda x: (x.roll((-2, 9), (1, -1)), x.roll(5), x.rot90(1, (2, 3))),
    "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 3), F.channel_shuffle(x, 2)),
    "reflect": lambda x: (F.pad(x, (5, 2, -1, 3), "reflect"), F.pad(x[0], (0, 4), "reflect")),
    "replicate": lambda x: (
        F.pad(x, (3, 0, -2, 8), "replicate"),
        F.pad(x[0], (40, 1), "replicate"),
    ),
    "pad_3d": lambda x: [F.pad(x, (1, 2, 0, 1, 3, 2), mode) for mode in ("reflect", "replicate")],
    "im2col": lambda x: (F.unfold(x, (3, 2), (1, 2), 1, (2, 1)), F.unfold(x[0], 2, stride=3)),
    "col2im": lambda x: F.fold(x.flatten(2), (10, 7), 2, padding=(1, 0), stride=(2, 1)),
    "unfold": lambda x: (x.unfold(2, 3, 2) * 2, x.unfold(-1, 2, 3).sum(-1), x.unfold(1, 3, 1) + 1),
    "diagonals": lambda x: (x.diagonal(1, 1, 3) * 2, x[0].diag_embed(-2, 0, 2), x[0, 0].trace()),
    "diagonal_scatter": lambda x: x.diagonal_scatter(x[:, :, 0, :4].exp(), 2, 2, 3),
    "steps": lambda x: (x[:, 1::2, :, ::4] * 2, x.slice_scatter(x[..., :2].exp(), 3, -5, None, 3)),
    "many_pieces": lambda x: torch.cat([x[:, :, : 1 + n % 3] * n for n in range(12)], 2),
    "norms": lambda x: (
        aten.norm(x, 3, [1]),
        aten.norm(x),
        x.dist(x.flip(0), 1),
        x.renorm(2, 1, 1),
    ),
    "extremes": lambda x: (x.fmax(x.flip(0)), x.fmin(x[0] * 2), x.hypot(x[1]), x.logaddexp2(x[0])),
    "entropy": lambda x: (torch.special.entr(x.abs()), torch.special.xlog1py(x, x[0].abs())),
    "shrinks": lambda x: (F.softshrink(x), F.hardshrink(x, 0.3)),
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:1, 1:], dim=1),
    "blocks": lambda x: torch.block_diag(x[0, 0], x[1, 1, 0], x[0, 1, :2]),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "masked_scatter": lambda x: x.transpose(2, 3).masked_scatter(x[0] > 0, x.exp()),
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1].contiguous()),
    "margins": lambda x: F.soft_margin_loss(x, x.detach().flip(0).sign()),
    "exponents": lambda x: (x.frexp().mantissa, x.ldexp(labels(x).unsqueeze(1))),
    "fake_quantize": lambda x: (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, x.new_full([1], 0.1), x.new_ones(1).int(), 0, 15),
    ),
    "pixel_losses": lambda x: (
        F.cross_entropy(x, labels(x), x.detach()[0, :, 0, 0].abs(), ignore_index=2),
        F.nll_loss(x, labels(x), reduction="none"),
    ),
}
COPIES = {
    "alias": (),
    "as_strided": ([3, 4], [7, 2], 5),
    "detach": (),
    "diagonal": (),
    "expand": ([3, 2, 4, 6, 6],),
    "narrow": (1, 1, 2),
    "permute": ([3, 1, 0, 2],),
    "select": (1, 2),
    "slice": (2, 1, 5, 2),
    "split": (4, 3),
    "split_with_sizes": ([1, 3], 1),
    "squeeze": (),
    "transpose": (1, 3),
    "unbind": (),
    "unfold": (2, 3, 2),
    "unsqueeze": (1,),
    "view": ([8, -1],),
}
FORWARD = {
    "copies": lambda x: [getattr(aten, f"{name}_copy")(x * 2, *COPIES[name]) for name in COPIES],
    "strides": lambda x: (x.transpose(1, 3) + 1).as_strided((5, 3), (11, 2), 4) * 2,
    "factories": lambda x: (
        torch.eye(x.size(1), 7, device=x.device),
        torch.eye(3, dtype=torch.bool, device=x.device),
        torch.linspace(-1, 2.5, x.size(2), device=x.device),
        torch.linspace(3, 4, 1, device=x.device),
        torch.logspace(0, 3, 7, 2, device=x.device),
        x.new_empty_strided((3, 4), (1, 3)).fill_(x[0, 0, 0, 0]),
    ),
    "numbers": lambda x: (
        x.round(decimals=2),
        (x * 100).round(decimals=-1),
        x.nextafter(x[0]),
        (x * 50).int().gcd((x[0] * 9).int()),
    ),
    "outer": lambda x: torch.addr(x[0, 0], x[0, 1, 0], x[1, 1, 1], beta=2),
    "members": lambda x: (
        torch.isin(labels(x).mT, labels(x)[0, 0, :2]),
        torch.isin(x.round(), labels(x)[0, :2, :1], invert=True),
    ),
    "triangles": lambda x: (
        torch.tril_indices(4, 6, -1, device=x.device),
        torch.triu_indices(5, 3, 1, device=x.device),
    ),
    "take": lambda x: x.take(labels(x) * 7 - 9),
    "distances": lambda x: (torch.cdist(x, x[0, :, 1:], 1), torch.cdist(x, x), F.pdist(x[0, 0], 3)),
    "affine_grid": lambda x: F.affine_grid(x[:, 0, :2, :3], [2, 1, 4, 5], False),
}
QUICK = ("reflect", "factories")


def sampled(cases):
    return [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in cases]


@pytest.mark.parametrize("name", sampled(WITH_GRADIENTS))
def test_ops_and_their_gradients(name, device):
    x = torch.randn(2, 4, 6, 6, device=device, requires_grad=True)
    assert_gradients_like_eager(WITH_GRADIENTS[name], x, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", sampled(FORWARD))
def test_ops(name, device):
    assert_like_eager(FORWARD[name], torch.randn(2, 4, 6, 6, device=device), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_searches(device):
    def function(rows, x):
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(rows, x, side="right", out_int32=True),
            torch.bucketize(x[0, 0], rows[0]),
            torch.bucketize(x.nan_to_num(0, 0, 0).long(), rows[1, :1], right=True),
        )

    rows = torch.tensor([[-inf, 0, 1, 1, 1, 2, 3, 3], [0, 1, 2, 3, 4, 5, inf, nan]], device=device)
    x = torch.tensor([1, -inf, 0.5, 3, 7, inf, nan], device=device).repeat(2, 1)
    assert_like_eager(function, rows, x)


def test_a_longer_sequence_gets_more_steps(device):
    search, x = fuse(torch.bucketize), torch.arange(0.5, 20, device=device)
    for n in (2, 3, 17):
        boundaries = torch.arange(n, device=device)
        assert torch.equal(search(x, boundaries), torch.bucketize(x, boundaries))


def test_the_gradient_of_a_mean_of_channels_last_images(device):
    x = torch.randn(2, 3, 4, 5, device=device).movedim(-1, 1).requires_grad_()
    assert_gradients_like_eager(lambda x: F.adaptive_avg_pool2d(x, 1) * 2, x)


def test_bits_are_seen_as_another_type_within_a_kernel(device):
    def function(x):
        power = (x.view(torch.int32) >> 23 << 23).view(torch.float32)
        code = (x / power).to(torch.float8_e4m3fn).view(torch.uint8)
        halved = (x.bfloat16().view(torch.int16) - 128).view(torch.bfloat16)
        return code, code.view(torch.float8_e5m2).float(), halved * 3

    x = torch.randn(3, 37, device=device)
    assert_like_eager(function, x, rtol=0, atol=0)
    assert len(fuse(function).explain(x).kernels) == 1


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.half, torch.double))],
)
def test_exponents_are_exact_for_any_bits(dtype, device):
    def function(x, n):
        return *torch.frexp(x), torch.ldexp(x, n)

    x = torch.randint(256, (4000 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    x[:4] = torch.tensor([0, inf, nan, torch.finfo(dtype).tiny / 8], dtype=dtype)
    reach = 3 * frexp(torch.finfo(dtype).max)[1]
    n = torch.randint(-reach, reach, x.shape)
    with numpy.errstate(all="ignore"):
        expected = *torch.frexp(x), torch.tensor(numpy.ldexp(x.numpy(), n.numpy()))
    fused, args = fuse(function), (x.to(device), n.to(device))
    actual = [y.cpu() for y in fused(*args)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert not fused.explain(*args).library_calls


def test_special_values(device):
    x = torch.tensor([0, 1, -3e38, 1e-40, inf, nan], device=device)
    assert_like_eager(lambda a, b: (a.fmax(b), a.fmin(b), a.hypot(b / 2)), x, x[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding, device):
    def function(x, grid):
        image = [
            F.grid_sample(x[:, :, 0], grid[:, 0, ..., 1:], mode, padding, a) for a in (False, True)
        ]
        return (
            image if mode == "bicubic" else [*image, F.grid_sample(x, grid, mode, padding, False)]
        )

    x, grid = torch.randn(2, 3, 4, 5, 7, device=device), torch.randn(2, 2, 6, 9, 3, device=device)
    assert_like_eager(function, x, grid * 1.5, atol=2e-5, rtol=1e-5)
