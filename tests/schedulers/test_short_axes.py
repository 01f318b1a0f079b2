"""Axes that are too short for a vector or a tile, and windows that do not lie in a plane."""

import pytest
import torch
import torch.nn.functional as F
from support import emulator
from support.engines import SMALL

from fuser_dsl import fuse, testing


def corners(boxes):
    x, y, width, height = boxes.exp().unbind(-1)
    return torch.stack([x - width, y - height, x + width, y + height], -1)


def test_the_cpu_puts_its_lanes_across_points():
    fused = fuse(lambda a, b: torch.linalg.cross(a, b))
    args = [torch.randn(5, 37, 3) for _ in range(2)]
    assert fused.explain(*args).kernels[0].params.short_axes == 1
    testing.assert_matches(fused, args)


@pytest.mark.parametrize("target", ["cpu", SMALL])
def test_short_rows_are_not_tiled(target):
    fused, x = fuse(corners), torch.randn(150, 4)
    program = fused.definition(x)._executor().program([x], target)
    assert program.launches[0].choice.params.flat
    found = [fused(x)] if target == "cpu" else emulator.function_of(program)(x.device, x)
    torch.testing.assert_close(found[0], corners(x))


def test_costly_work_under_a_window_of_planes_is_stored_once(device):
    fused = fuse(lambda x: F.avg_pool3d(x.abs() ** 0.75, (5, 1, 1), 1))
    args = [torch.randn(2, 12, 9, 20, device=device)]
    assert [kernel.params.stages for kernel in fused.explain(*args).kernels] == ["w"]
    testing.assert_matches(fused, args)
