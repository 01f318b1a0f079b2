"""Stores that go past the CPU's caches."""

import pytest
import torch

from fuser_dsl import FusionDefinition, ops


@pytest.mark.parametrize("lanes", [4, 8, 64])
def test_rows_that_begin_on_a_cache_line_and_rows_that_do_not(lanes):
    with FusionDefinition() as fd:
        fd.add_output(y := ops.add(fd.define_tensor([-1, -1], contiguity=True), 1))
    y.split(1, lanes).parallelize(2, "vectorize")
    y.bypass_cache()
    x = torch.randn(9, 132)
    assert torch.equal(fd.execute([x])[0], x + 1)
    assert f"stream{lanes}" in str(fd.explain([x]).kernels[0].tir)
