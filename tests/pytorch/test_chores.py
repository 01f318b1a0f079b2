"""Small elementwise regions share launches. The tests turn that on for the CPU too."""

import copy

import pytest
import torch
from torch import nn

from fuser_dsl.pytorch import chores
from fuser_dsl.pytorch.program import observing


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(chores, "_is_on_gpu", lambda x: True)


def casts(program):
    """How many weights, or gradients of them, each fusion casts."""
    counts = (
        sum(x.meta["val"].shape == (8, 8) for x in region.outputs) for region, _ in program.fusions
    )
    return [count for count in counts if count]


@pytest.mark.parametrize(("share", "gradients"), [(1.0, [4]), (0.0, [1] * 4)])
def test_weights_are_cast_together_and_gradients_as_memory_allows(
    device, share, gradients, monkeypatch
):
    monkeypatch.setattr(chores, "_HELD_SHARE", share)
    monkeypatch.setattr(chores, "_HELD_BYTES", 0)
    ours = nn.Sequential(*(nn.Linear(8, 8, bias=False, device=device) for _ in range(4)))
    theirs, x = copy.deepcopy(ours), torch.randn(3, 8, device=device, requires_grad=True)
    with observing() as programs:
        for run in (torch.compile(ours, backend="fuser_dsl"), theirs):
            with torch.autocast(device, torch.bfloat16):
                y = run(x)
            y.backward(y.detach())
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, other.grad, rtol=0.02, atol=1e-3)
    assert list(map(casts, programs)) == [[4], gradients]
