"""Reads in a fixed pattern, which the CPU serves with whole vectors and a shuffle."""

import re

import pytest
import torch
import torch.nn.functional as F

from fuser_dsl import FusionDefinition, fuse, ops

PATTERNS = {
    "a stride": lambda x: x[..., 1::3] + 1,
    "a reversal": lambda x: x.flip(-1) + 1,
    "repeats": lambda x: x.repeat_interleave(2, -1) + 1,
    "interleaving": lambda x: torch.stack([x, -x], -1).flatten(-2),
    "a padded window": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "a clamped window": lambda x: F.max_pool2d(x, 3, 2, 1),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
}


@pytest.mark.parametrize("width", [pytest.param(70, marks=pytest.mark.slow), 384])
@pytest.mark.parametrize("name", PATTERNS)
def test_elements_are_not_loaded_one_by_one(name, width):
    x = torch.randn(1, 5, 6, width + 1)[..., 1:]
    fused = fuse(PATTERNS[name])
    torch.testing.assert_close(fused(x), PATTERNS[name](x))
    (kernel,) = fused.explain(x).kernels
    places = re.findall(r"\bx_0\[([^\]]*)\]", str(kernel.tir))
    assert sum("Ramp" in place for place in places) > 0.9 * len(places)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("lanes", [3, 16])
def test_any_type_and_number_of_lanes(dtype, lanes):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=dtype)
        fd.add_output(y := ops.compute([50], lambda i: x[ops.maximum(40 - 3 * i // 2, 0)]))
    y.split(0, 2 * lanes).split(1, lanes).parallelize(2, "vectorize")
    given = torch.randint(0, 2 if dtype is torch.bool else 100, (41,)).to(dtype)
    assert torch.equal(fd.execute([given])[0], given[(40 - 3 * torch.arange(50) // 2).clamp(min=0)])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_floats_wrap_around_as_bytes(dtype):
    x = torch.tensor([0.9, -1.5, 127.9, 300.0, -300.0, 2.0**31 - 128, 2.0**31, -3e9, 1e30] * 9)
    assert torch.equal(fuse(lambda x: x.to(dtype))(x), x.long().to(dtype))
