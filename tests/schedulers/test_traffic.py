"""Programs whose plans move no more than they must."""

import pytest
import torch
import torch.nn.functional as F

from fuser_dsl import fuse, testing
from fuser_dsl.ir.problem import H100


@pytest.mark.parametrize("dim", [0, 1])
def test_a_tensor_that_is_updated_and_summed_is_written_where_it_lies(dim, device):
    fused = fuse(lambda total, x: total.add_(x).square().sum(dim))
    args = [torch.randn(37, 53, device=device) for _ in range(2)]
    testing.assert_matches(fused, args)
    for target in (None, H100):
        assert testing.assert_plan(fused, args, kernels=1, target=target).copies == 0


def test_a_softmax_of_rows_that_are_sliced_and_then_merged_is_one_kernel(device):
    fused = fuse(lambda x: F.log_softmax(x[:, :-1].reshape(-1, x.size(-1)), -1))
    args = [torch.randn(3, 6, 70, device=device)]
    testing.assert_matches(fused, args)
    testing.assert_plan(fused, args, kernels=1, target=H100)
