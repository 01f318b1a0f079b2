"""Squares that the CPU transposes in registers."""

import re

import pytest
import torch

from fuser_dsl import FusionDefinition, ops


@pytest.mark.parametrize(
    ("dtype", "side"),
    [
        (torch.float32, 8),
        (torch.float64, 4),
        (torch.bfloat16, 16),
        (torch.int8, 8),
        (torch.bool, 4),
    ],
)
def test_squares_and_their_ragged_edges(dtype, side):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=dtype)
        fd.add_output(y := ops.permute(x, [1, 0]))
    y.tile({0: side, 1: side}).parallelize(2, "unroll").parallelize(3, "vectorize")
    given = torch.randint(0, 2 if dtype is torch.bool else 100, (37, 52)).to(dtype)[:, 1:]
    assert torch.equal(fd.execute([given])[0], given.T)


def test_the_scheduler_loads_no_single_elements():
    with FusionDefinition() as fd:
        fd.add_output(ops.permute(fd.define_tensor([-1, -1]), [1, 0]) + 1)
    (kernel,) = fd.explain([torch.empty(512, 256)]).kernels
    loads = re.findall(r"input_0\[(.*)\]", str(kernel.tir))
    assert kernel.scheduler == "transpose"
    assert len(loads) == kernel.params.square
    assert all(index.startswith("T.Ramp") for index in loads)
