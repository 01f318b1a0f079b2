"""The benchmark's matrix product, at sizes that its tiles do not divide."""

import pytest
import torch
from support.fuzzing.trials import execute

from benchmarks.matmul import matmul


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(("m", "k", "n"), [(67, 37, 13), (5, 68, 68)])
def test_a_tiled_matrix_product(back_end, stages, m, k, n):
    a, b = (torch.randint(-4, 5, shape).float() for shape in ((m, k), (k, n)))
    (product,) = execute(matmul(stages, tile=64), [a, b], back_end)
    assert torch.equal(product, a @ b)
