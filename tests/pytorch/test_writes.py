"""PyTorch's updates and scans are ours, with eager's results and gradients."""

import pytest
import torch
import torch.nn.functional as F

import fuser_dsl
from fuser_dsl import testing
from fuser_dsl.planning import host

slow = pytest.mark.slow
ROWS = [2, 0, 2, 3]


def put(x, i, v):
    x = x.clone()
    x[:, i[:2]] = v[0, :2]
    x[1, 1:6:2] += 1
    return x


FUNCTIONS = {
    "index_add": lambda x, i, v: x.index_add(0, i, v, alpha=2),
    "index_put": put,
    "scatter_mean": lambda x, i, v: x.scatter_reduce(
        0, i[:, None, None].expand(v.shape), v, "mean", include_self=False
    ),
    "cumsum": lambda x, i, v: (x * v[0]).cumsum(1).tanh(),
    "topk": lambda x, i, v: x.softmax(-1).topk(2).values,
    "gradient_of_index_select": lambda x, i, v: x.index_select(0, i) * v,
}
MORE = {
    "index_copy": lambda x, i, v: x.index_copy(1, i[:2], v[:1, :2].expand(5, 2, 3)),
    "index_fill": lambda x, i, v: x.index_fill(1, -i, 7.0),
    "index_reduce": lambda x, i, v: x.index_reduce(0, i, v, "amax"),
    "apart_indices": lambda x, i, v: torch.ops.aten.index_put(x, [i[:2], None, i[:2]], v[0, :, 0]),
    "masked": lambda x, i, v: x.index_put((x[..., 0] > 0,), v[0, 0, 0]),
    "scatter_add": lambda x, i, v: x.scatter_add(1, i.view(1, 4, 1).expand(2, 4, 3), v[:2, :4]),
    "scatter_value": lambda x, i, v: x.scatter(0, i.view(4, 1, 1), 3.0),
    "cumprod": lambda x, i, v: x.cumprod(0),
    "cummax": lambda x, i, v: tuple(x.round().cummax(1)),
    "cummin": lambda x, i, v: x.cummin(-1).values,
    "logcumsumexp": lambda x, i, v: x.logcumsumexp(1),
    "embedding": lambda x, i, v: F.embedding(i, x[0], padding_idx=0),
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *(pytest.param(name, marks=slow) for name in MORE)])
def test_results_and_gradients_match_eager(device, name):
    fused = fuser_dsl.fuse((FUNCTIONS | MORE)[name])
    x, v = torch.randn(5, 6, 3, device=device), torch.randn(4, 6, 3, device=device)
    args = [x, torch.tensor(ROWS, device=device), v]
    testing.assert_plan(fused, args, library_calls=[])
    testing.assert_matches(fused, args, grad=True)


def by_index(cache, position, new):
    cache.index_copy_(1, position, new)
    return new + 1


def by_slices(cache, position, new):
    cache[1, 5:6] = new[0]
    return new + 1


def then_read(cache, position, new):
    cache[:, position] = new * 2
    return new @ cache.transpose(1, 2)


@pytest.mark.parametrize("function", [by_index, by_slices, then_read])
def test_a_cache_is_not_copied(device, function):
    fused = fuser_dsl.fuse(function)
    cache, new = torch.randn(2, 64, 8, device=device), torch.randn(2, 1, 8, device=device)
    args = [cache, torch.tensor([9], device=device), new]
    testing.assert_matches(fused, args)
    plan = fused.explain(*args)
    statements = [s for program in plan._programs for s in program.statements]
    assert not [s for s in statements if isinstance(s, host.Copy)]
    assert max(x.elements_computed for k in plan.kernels for x in k.tensors.values()) <= new.numel()
    assert len(plan.kernels) == 1


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_index_out_of_range_raises_on_the_cpu_before_anything_is_written(bad):
    x = torch.zeros(5)
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        fuser_dsl.fuse(lambda x, i: x.index_add_(0, i, x.new_ones(2)))(x, torch.tensor([1, bad]))
    assert not x.any()


def test_an_index_is_checked_as_the_type_that_it_is_viewed_as():
    x, places = torch.arange(5.0), torch.tensor([0, 4], dtype=torch.int32).view(torch.float32)
    fused = fuser_dsl.fuse(lambda x, places: x.index_select(0, places.view(torch.int32)) + 1)
    assert fused(x, places).tolist() == [1, 5]
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        fused(x[:4], places)
