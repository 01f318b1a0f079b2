"""Windows with random sizes and options."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_gradients_like_eager


def pooling(draw, rank):
    kernel = [draw.randint(1, 4) for _ in range(rank)]
    options = {
        "kernel_size": kernel,
        "stride": [draw.randint(1, 4) for _ in range(rank)],
        "padding": [draw.randint(0, k // 2) for k in kernel],
        "ceil_mode": draw.random() < 0.5,
    }
    if draw.random() < 0.5:
        return partial(getattr(F, f"max_pool{rank}d"), dilation=draw.randint(1, 2), **options)
    return partial(getattr(F, f"avg_pool{rank}d"), count_include_pad=draw.random() < 0.5, **options)


def adaptive(draw, rank):
    pool = getattr(F, f"adaptive_{draw.choice(['avg', 'max'])}_pool{rank}d")
    return partial(pool, output_size=[draw.randint(1, 12) for _ in range(rank)])


def resampling(draw, rank):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    options = {"mode": draw.choice(["nearest", "nearest-exact", *smooth, *smooth])}
    if options["mode"] in smooth:
        options["align_corners"] = draw.random() < 0.4
        options["antialias"] = rank == 2 and draw.random() < 0.4
    if draw.random() < 0.5:  # not 1, at which eager's antialiasing gives every row the same value
        options["size"] = [draw.randint(2, 20) for _ in range(rank)]
    else:
        factors = [0.25, 1 / 3, 0.7, 1.0, 1.5, 2**0.5, 2.0, 3.0, 4.0]
        options["scale_factor"] = [draw.choice(factors) for _ in range(rank)]
    return partial(F.interpolate, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_a_random_window_matches_eager(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 3])
    window = draw.choice([pooling, pooling, adaptive, resampling, resampling])(draw, rank)
    x = torch.randn(2, 3, *(draw.randint(7, 13) for _ in range(rank)), requires_grad=True)
    assert_gradients_like_eager(lambda x: window(x), x, atol=3e-5, rtol=1e-5)
