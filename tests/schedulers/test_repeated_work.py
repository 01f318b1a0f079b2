"""A heuristic never computes a whole tensor again for each element of another."""

import pytest
import torch
import torch.nn.functional as F

from fuser_dsl import fuse
from fuser_dsl.ir.expr import find
from fuser_dsl.ir.problem import H100
from fuser_dsl.runtime.executor import recording


def pooled(x):
    return F.max_pool2d(x.relu(), 3, 2, 1, return_indices=True)


def tokens(patches, first, positions):
    x = torch.cat([first.expand(len(patches), -1, -1), patches.flatten(2).mT], 1) + positions
    return x, F.layer_norm(x, [x.shape[-1]])


def meta(*shape):
    return torch.empty(shape, device="meta")


CASES = {
    "a maximum and its place": (pooled, meta(32, 112, 112, 64).permute(0, 3, 1, 2)),
    "a class token": (tokens, meta(32, 768, 14, 14), meta(1, 1, 768), meta(1, 197, 768)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_no_large_tensor_has_a_loop_over_an_axis_that_it_lacks(case):
    function, *args = case
    for kernel in fuse(function).explain(*args, target=H100).kernels:
        schedule = kernel._launch.choice.schedule
        for ref in schedule.math.outputs:
            assert not find("phantom", *(x.axis for x in schedule.placements[ref.stage].loops))


def test_the_gradient_of_a_loss_is_not_inlined_into_each_tap_of_an_upsampling():
    def head(x, labels):
        return F.cross_entropy(F.interpolate(x, size=(32, 32), mode="bilinear"), labels), x * 2

    x = torch.randn(2, 8, 8, 3).movedim(-1, 1).requires_grad_()
    args, given = (x, torch.randint(3, (2, 32, 32))), (torch.tensor(1.0), torch.randn_like(x))
    torch.compiler.reset()
    ours, theirs = (f(*args) for f in (torch.compile(head, backend="fuser_dsl"), head))
    with recording() as runs:
        (gradient,) = torch.autograd.grad(ours, x, given)
    torch.testing.assert_close(gradient, torch.autograd.grad(theirs, x, given)[0])
    assert len(runs) > 1
