"""`mode="reduce-overhead"`."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import fuser_dsl


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


def test_training_steps_match_eager_and_are_replayed(device):
    ours = nn.Sequential(nn.Linear(32, 64, bias=False), nn.BatchNorm1d(64), nn.GELU()).to(device)
    theirs = copy.deepcopy(ours)
    fast = torch.compile(ours, backend="fuser_dsl", mode="reduce-overhead")
    for _ in range(5):
        x, before = torch.randn(4096, 32, device=device), fuser_dsl.stats().launches
        for model, run in ((ours, fast), (theirs, theirs)):
            model.zero_grad()
            run(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    assert (fuser_dsl.stats().launches == before) == (device == "cuda")
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_a_static_cache_is_updated_and_dropout_draws_anew():
    def step(cache, position, x):
        cache.index_copy_(0, position, x.sin())
        return torch.dropout(cache.sum(0), 0.5, True)

    fast = torch.compile(step, backend="fuser_dsl", options={"cuda_graphs": True})
    cache, rows = torch.zeros(6, 64, device="cuda"), torch.randn(6, 1, 64, device="cuda")
    torch._dynamo.mark_static_address(cache)
    masks = {
        str((fast(cache, torch.tensor([n], device="cuda"), x.clone()) == 0).tolist())
        for n, x in enumerate(rows)
    }
    torch.testing.assert_close(cache, rows[:, 0].sin())
    assert len(masks) == 6 and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_a_graph_that_needs_the_host_runs_without_capture():
    fast = torch.compile(lambda x: x.exp().cpu() + 1, backend="fuser_dsl", mode="reduce-overhead")
    for _ in range(3):
        x = torch.randn(8, device="cuda")
        torch.testing.assert_close(fast(x), x.exp().cpu() + 1)
    assert counters["inductor"]["cudagraph_skips"] == 1
