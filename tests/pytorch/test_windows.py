"""Pooling, depthwise convolution and interpolation against eager, gradients too."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_gradients_like_eager, assert_like_eager, gradients

from fuser_dsl import fuse, testing
from fuser_dsl.pytorch.table import convolutions


@pytest.fixture(autouse=True)
def convolutions_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(convolutions, "MOST_CPU_AXES", 3)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def resized(**options):
    return partial(F.interpolate, **options)


def depthwise(convolve, *window, **options):
    def function(x):
        weight = x.flatten(2)[0, :, None, 1 : 1 + torch.Size(window).numel()].unflatten(2, window)
        return convolve(x, weight, x.flatten(2)[1, :, 0], groups=x.size(1), **options)

    return function


LINE, PLANE, VOLUME = (2, 3, 23), (2, 4, 11, 14), (2, 2, 5, 7, 6)
WINDOWS = {
    "max": (PLANE, lambda x: F.max_pool2d(x.relu(), 3, 2, 1, ceil_mode=True)),
    "max_1d": (LINE, lambda x: F.max_pool1d(x, 3, 2, 1)),
    "max_3d": (VOLUME, lambda x: F.max_pool3d(x, (2, 3, 2), (1, 2, 2), (0, 1, 1))),
    "max_unbatched": (PLANE[1:], lambda x: F.max_pool2d(x, 2)),
    "max_dilated": (PLANE, lambda x: F.max_pool2d(x, (2, 3), (1, 2), 1, (2, 3))),
    "max_large": (PLANE, lambda x: F.max_pool2d(x, 7, 1, 3)),
    "max_adaptive": (PLANE, lambda x: F.adaptive_max_pool2d(x, (4, 17))),
    "max_adaptive_3d": (VOLUME, lambda x: F.adaptive_max_pool3d(x, (2, 3, 3))),
    "average": (PLANE, lambda x: F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False)),
    "average_whole": (PLANE, lambda x: F.avg_pool2d(x, 2)),
    "average_ceil": (PLANE, lambda x: F.avg_pool2d(x, (4, 3), (3, 2), 1, ceil_mode=True)),
    "average_1d": (LINE, lambda x: F.avg_pool1d(x, 4, 1, 2)),
    "average_3d": (VOLUME, lambda x: F.avg_pool3d(x, 2, (1, 3, 2), 1, divisor_override=5)),
    "average_large": (PLANE, lambda x: F.avg_pool2d(x, (7, 9), 2, 3)),
    "average_adaptive": (PLANE, lambda x: F.adaptive_avg_pool2d(x, (5, 7))),
    "average_adaptive_3d": (VOLUME, lambda x: F.adaptive_avg_pool3d(x, (2, 9, 4))),
    "depthwise": (PLANE, depthwise(F.conv2d, 3, 3, padding=1)),
    "depthwise_strided": (PLANE, depthwise(F.conv2d, 3, 2, stride=2, padding=2, dilation=(1, 3))),
    "depthwise_1d": (LINE, depthwise(F.conv1d, 4, padding=3, dilation=2)),
    "area": (LINE, resized(size=9, mode="area")),
    "nearest": (PLANE, resized(scale_factor=2)),
    "nearest_odd": (PLANE, resized(scale_factor=(1.7, 0.6))),
    "nearest_size": (VOLUME, resized(size=(7, 3, 18))),
    "nearest_exact": (PLANE, resized(size=(29, 7), mode="nearest-exact")),
    "nearest_exact_1d": (LINE, resized(scale_factor=2.5, mode="nearest-exact")),
    "linear": (LINE, resized(scale_factor=1.3, mode="linear")),
    "linear_recomputed": (LINE, resized(scale_factor=1.5, mode="linear", recompute_scale_factor=1)),
    "bilinear": (PLANE, resized(scale_factor=2.0, mode="bilinear")),
    "bilinear_corners": (PLANE, resized(size=(1, 31), mode="bilinear", align_corners=True)),
    "bilinear_from_one": ((2, 3, 1, 5), resized(size=(4, 2), mode="bilinear", align_corners=True)),
    "trilinear": (VOLUME, resized(size=(9, 7, 4), mode="trilinear")),
    "bicubic": (PLANE, resized(scale_factor=(2, 0.7), mode="bicubic")),
    "bicubic_corners": (PLANE, resized(size=(15, 9), mode="bicubic", align_corners=True)),
    "antialiased": (PLANE, resized(size=(4, 19), mode="bilinear", antialias=True)),
    "antialiased_cubic": (PLANE, resized(scale_factor=0.5, mode="bicubic", antialias=True)),
    "antialiased_corners": (
        PLANE,
        resized(size=(5, 6), mode="bilinear", antialias=True, align_corners=True),
    ),
}
QUICK = ("max", "bilinear")
NAMES = [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in WINDOWS]


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(lambda *args: function(*args), backend="fuser_dsl", fullgraph=True)


@pytest.mark.parametrize("name", NAMES)
def test_windows_and_their_gradients(name, device):
    shape, function = WINDOWS[name]
    x = torch.randn(shape, device=device, requires_grad=True)
    assert_gradients_like_eager(function, x, atol=2e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WINDOWS if "depthwise" not in name])
def test_windows_of_constant_size_with_channels_last(name, device):
    shape, function = WINDOWS[name]
    x = torch.randn(shape, device=device)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if shape in (PLANE, VOLUME) else x
    # On CUDA, PyTorch 2.11's own gradient of a padded average is wrong in this layout.
    close = {"atol": 2e-5, "rtol": 1e-5, "eager_on": "cpu" if "average" in name else device}
    assert_gradients_like_eager(function, x.requires_grad_(), wrap=compiled, **close)


@pytest.mark.parametrize("size", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_the_first_maximum_wins_and_the_last_nan(size, device):
    x = torch.randint(3, (2, 2, 9, 10), device=device).float()
    x[0, 0], x[1, 1, 3:5, 4] = -torch.inf, torch.nan
    assert_like_eager(lambda x: F.max_pool2d(x, size, 2, 1, return_indices=True), x)


def test_pooling_comes_before_rectifying(device):
    def function(x):
        return F.max_pool2d(x.relu(), 3, 2, 1)

    x = torch.randn(2, 9, 10, 8, device=device).bfloat16().movedim(-1, 1)
    x[0, 0, 3, 3] = torch.nan
    assert_like_eager(function, x, rtol=0, atol=0)
    (kernel,) = fuse(function).explain(x).kernels
    assert kernel.scheduler == "pointwise"


def test_pooling_saves_a_byte_for_each_window(device):
    x, saved = torch.randn(2, 3, 8, 8, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fuse(lambda x: F.avg_pool2d(F.max_pool2d(x + 1, 3, 2, 1), 2))(x)
    assert [(t.dtype, t.numel()) for t in saved] == [(torch.uint8, 2 * 3 * 4 * 4)]


def test_small_planes_are_swept_flat_on_a_gpu(device):
    function = fuse(lambda x: F.avg_pool2d(x.sigmoid(), 3, 1, 1))
    x = torch.randn(4, 8, 14, 14, device=device)
    (kernel,) = function.explain(x, target="cuda").kernels
    assert kernel.params.flat
    fd = kernel.definition()
    fd.auto_schedule([x], target="cuda")
    torch.testing.assert_close(fd.execute([x]), [function.function(x)])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 2, 4), (1, 2, 4, 4)])
@pytest.mark.parametrize("factor", [1.125, 2.2])
def test_a_factor_that_the_sizes_belie_is_left_to_pytorch(shape, factor, device):
    function, x = resized(scale_factor=factor), torch.randn(shape, device=device)
    assert_like_eager(function, x, library_calls=["fuser_dsl.interpolate"])
    args = [x.requires_grad_()]
    torch.testing.assert_close(gradients(fuse(function), args), gradients(function, args))


def test_indexing_by_several_tensors(device):
    def function(x, a, b):
        return x[a, b], x[:, a, b], x[a, :, b] * 2

    x, a = torch.randn(4, 5, 6, device=device), torch.tensor([[3], [-4], [0]], device=device)
    b = torch.tensor([-1, 2], dtype=torch.int32, device=device)
    assert_like_eager(function, x, a, b)
    if device == "cpu":
        with pytest.raises(IndexError, match="index 4 is out of bounds"):
            fuse(function)(x, a + 1, b)


def causal_convolution(x, w, b):
    return F.silu(F.conv1d(x, w, b, padding=3, groups=x.size(1))[..., : x.size(2)])


def test_a_causal_convolution_is_one_kernel(device):
    args = [torch.randn(shape, device=device) for shape in ((2, 6, 40), (6, 1, 4), (6,))]
    assert_like_eager(causal_convolution, *args, atol=1e-5, rtol=1e-5)
    assert len(fuse(causal_convolution).explain(*args).kernels) == 1


@pytest.mark.parametrize("copied", [False, True])
def test_narrow_groups_with_channels_last_are_summed_a_channel_at_a_time(device, copied):
    x = (torch.randn(2, 24, 112, 112, device=device) + 100).to(memory_format=torch.channels_last)
    args = [x, *torch.randn(2, 24, device=device)]
    fused = fuse(lambda x, w, b: F.group_norm(x.contiguous() if copied else x, 4, w, b))
    testing.assert_plan(fused, args, kernels=3, library_calls=[])
    assert "rsqrt" not in str(fused.explain(*args).kernels[-1].loop_nest)  # nor any gather of it
    exact = fused.function(*(each.double() for each in args)).float()
    torch.testing.assert_close(fused(*args), exact, rtol=1e-4, atol=1e-4)
