"""A graph that is called again with like inputs runs as one function, with no lookups."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.eager import gradients
from torch import nn

import fuser_dsl
from fuser_dsl import settings
from fuser_dsl.pytorch import report
from fuser_dsl.runtime.executor import Executor
from fuser_dsl.runtime.lifetimes import Buffer, Line, reuse_buffers, with_frees

CALLS = 3  # the first runs the general way, the second is recorded, and the third is a replay


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def lookups(monkeypatch):
    seen, general = [], Executor.__call__
    monkeypatch.setattr(Executor, "__call__", lambda *args: seen.append(1) or general(*args))
    return seen


def compiled(function, **options):
    return torch.compile(function, backend="fuser_dsl", **options)


def attention(x, w):
    q, k, v = (x @ w).tanh().unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    return ((y + x)[:, 1:] @ w).softmax(-1), y[0], x.mT


def test_replays_match_eager_without_lookups(device, lookups):
    fast = compiled(attention)
    for _ in range(CALLS):
        args = [torch.randn(s, device=device, requires_grad=True) for s in [(3, 5, 8), (8, 24)]]
        lookups.clear()
        before = fuser_dsl.stats().launches
        found = gradients(fast, args)
        torch.testing.assert_close(found, gradients(attention, args), rtol=1e-4, atol=1e-4)
        assert [y.stride() for y in found[0]] == [y.stride() for y in attention(*args)]
    launches = fuser_dsl.stats().launches - before
    assert not lookups
    assert launches == sum(k.launches for k in report(gradients, fast, args).kernels)


def layer(x, w):
    return (x.exp() @ w).relu()


def test_other_strides_alignments_and_sizes_get_other_plans(device):
    fast, w = fuser_dsl.fuse(layer), torch.randn(16, 8, device=device)
    memory = torch.randn(1024, device=device)
    for offset, rows, step in [(0, 8, 16), (1, 8, 16), (0, 8, 19), (0, 5, 16), (0, 8, 16)]:
        for _ in range(2 * CALLS):
            x = memory.normal_().as_strided((rows, 16), (step, 1), offset)
            torch.testing.assert_close(fast(x, w), layer(x, w), rtol=1e-4, atol=1e-4)


def test_changed_settings_plan_again(lookups):
    fast, args = compiled(layer), (torch.randn(8, 16), torch.randn(16, 8))
    for _ in range(CALLS):
        fast(*args)
    lookups.clear()
    settings.invalidate()
    fast(*args)
    assert len(lookups) == 2


kept = []


@torch.library.custom_op("replays::fickle", mutates_args=())
def fickle(x: torch.Tensor) -> torch.Tensor:
    """It keeps its argument, and its third result is transposed and misaligned."""
    kept.append(x)
    if len(kept) < CALLS:
        return x.clone()
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).t().copy_(x)


fickle.register_fake(torch.empty_like)


def test_a_custom_op_may_keep_its_argument_and_change_its_strides():
    fast, x = compiled(lambda x: (fickle(x + 1).sin() @ x).cos()), torch.randn(8, 8)
    kept.clear()
    for _ in range(CALLS + 1):
        torch.testing.assert_close(fast(x), ((x + 1).sin() @ x).cos())
        assert torch.equal(kept[-1], x + 1)


def test_sizes_and_numbers_that_depend_on_data():
    def function(x):
        return (x[x > 0] * 2).sum() + x * x.max().item(), x[: (x > 1).sum().item()] + 1

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        fast = compiled(function, fullgraph=True)
        for _ in range(CALLS + 1):
            x = torch.randn(32)
            torch.testing.assert_close(fast(x), function(x))


def test_statistics_are_updated_and_dropout_draws_anew(device):
    ours = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 64), nn.Dropout())
    theirs, fast, masks = copy.deepcopy(ours.to(device)), compiled(ours), set()
    for _ in range(CALLS + 1):
        x = torch.randn(4, 64, device=device)
        masks.add(str((fast(x) == 0).tolist()))
        theirs(x)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(masks) == CALLS + 1


def test_an_update_that_reads_one_tensor_twice_needs_no_lookup(lookups):
    def step(cache, x):
        y = x @ x
        return cache.add_(y[:4] * y[2:6]) @ x

    fast, x = compiled(step), torch.randn(8, 8)
    for _ in range(CALLS):
        lookups.clear()
        torch.testing.assert_close(fast(torch.ones(4, 8), x), step(torch.ones(4, 8), x))
    assert not lookups


def test_an_input_that_comes_to_overlap_an_updated_one_is_read_first():
    fast = compiled(lambda x, y: x.add_(y.flip(0)))
    for _ in range(CALLS):
        fast(torch.ones(64), torch.ones(64))
    memory = torch.arange(80.0)
    fast(memory[:64], memory[16:])
    assert memory[:64].tolist() == [79.0] * 64


def test_an_index_is_still_checked():
    fast, x = compiled(lambda x, i: x[i] @ x), torch.randn(4, 4)
    for _ in range(CALLS):
        fast(x, torch.tensor([0, 3]))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        fast(x, torch.tensor([0, 4]))


@pytest.mark.parametrize(("budget", "last"), [(64, "v3 = v1"), (63, "v3 = allocate()")])
def test_a_dead_buffer_waits_for_reuse_only_within_the_budget(budget, last):
    def allocation(name):
        return Line(f"{name} = allocate()", True, Buffer(name, 64, "", "", ""), is_free=True)

    lines = [allocation("v1"), Line("v2 = call()", True), allocation("v3"), Line("return v3")]
    reuse_buffers(lines, budget)
    text = list(with_frees(lines))
    assert last in text
    assert (text.index("del v1") > text.index(last)) == (budget == 64)
