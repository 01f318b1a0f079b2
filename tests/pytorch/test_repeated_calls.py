"""A repeated call takes a shortcut, which must give way whenever anything differs."""

import pytest
import torch
from torch.autograd import forward_ad

from fuser_dsl import InputError, fuse, stats, testing
from fuser_dsl.pytorch import report

SETTINGS = {"scale": 2.0}


def function(x, unused, y):
    return {"product": x * y * SETTINGS["scale"], "steps": torch.arange(4, device=x.device) / 2}


@pytest.fixture
def warm(device):
    fused, args = fuse(function), [torch.randn(4, 4, device=device) for _ in range(3)]
    for _ in range(4):
        fused(*args)
    assert fused._shortcut.take(tuple(args)) is not None
    return fused, args


@pytest.mark.parametrize(
    "changed",
    [
        torch.clone,
        torch.t,
        torch.Tensor.double,
        torch._neg_view,
        lambda x: x[:1],
        lambda x: torch.cat([x.flatten()] * 2)[1:17].view(4, 4),
        lambda x: x.clone().requires_grad_(),
        lambda x: 3.0 * torch.ones((), device=x.device),
    ],
)
def test_other_tensors_get_their_own_answer(warm, changed):
    fused, (x, *rest) = warm
    got, expected = fused(changed(x), *rest), function(changed(x), *rest)
    torch.testing.assert_close(got, expected)
    assert got["product"].requires_grad == expected["product"].requires_grad


def test_other_circumstances_are_noticed(warm, monkeypatch):
    fused, args = warm
    torch.testing.assert_close(fused(args[0], None, 2), function(args[0], None, 2))
    torch.testing.assert_close(fused(*[args[0]] * 3), function(*[args[0]] * 3))
    assert report(fused, *args).kernels
    with testing.isolated_cache():
        before = stats().compiles
        fused(*args)
        assert stats().compiles > before
    torch.set_default_dtype(torch.float64)
    try:
        assert fused(*args)["steps"].dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.setitem(SETTINGS, "scale", 3.0)
    torch.testing.assert_close(fused(*args), function(*args))


def test_a_tensor_whose_memory_was_released_is_refused(warm):
    fused, args = warm
    args[0].untyped_storage().resize_(0)
    with pytest.raises(InputError, match="expected a tensor with data"):
        fused(*args)


def test_a_tangent_is_refused_rather_than_dropped(warm):
    fused, (x, *rest) = warm
    with forward_ad.dual_level():
        for _ in range(4):
            fused(x, *rest)
        with pytest.raises(InputError, match="no forward-mode derivative"):
            fused(forward_ad.make_dual(x, x), *rest)


def test_a_kernel_that_used_threads_runs_in_a_forked_data_loader():
    softmax, x = fuse(lambda x: x.softmax(1)), torch.randn(512, 512)
    expected = softmax(x)
    loader = torch.utils.data.DataLoader(
        [x], None, num_workers=1, collate_fn=softmax, timeout=120, multiprocessing_context="fork"
    )
    torch.testing.assert_close(list(loader), [expected])


def test_a_module_takes_the_shortcut_with_its_latest_parameters():
    layer, x = torch.nn.PReLU().requires_grad_(False), -torch.ones(4)
    fused = fuse(layer)
    for _ in range(4):
        fused(x)
    layer.weight = torch.nn.Parameter(torch.tensor([2.0]), requires_grad=False)
    assert fused._shortcut.take((x,))[0].tolist() == [-2] * 4
    layer.requires_grad_()
    assert fused(x).requires_grad


def append(cache, places, keys):
    cache.index_copy_(0, places, keys * 2)


@pytest.fixture
def appending(device):
    fused, places = fuse(append), torch.tensor([1, 0], device=device)
    args = [torch.zeros(9, 4, device=device), places, torch.ones(2, 4, device=device)]
    for _ in range(4):
        fused(*args)
    assert fused._shortcut.take(tuple(args))
    return fused, args


def test_a_write_takes_the_shortcut_and_autograd_hears_of_it(appending):
    fused, (cache, places, keys) = appending
    expected, version = cache.clone(), cache._version
    append(expected, places + 7, keys)
    assert fused(cache, places + 7, keys) is None
    assert cache.equal(expected) and cache._version > version


def test_a_repeated_write_still_refuses_tensors_that_overlap(appending):
    fused, (cache, places, _) = appending
    with pytest.raises(InputError, match="shares memory"):
        fused(cache, places, cache[:2])


def test_a_repeated_write_happens_once():
    def count(x):
        x += 1

    fused, x = fuse(count), torch.zeros(4)
    for _ in range(6):
        fused(x)
    assert x.tolist() == [6] * 4


@pytest.mark.parametrize("count", [2, 40])
def test_a_repeated_call_still_checks_its_indices_against_the_present_size(count):
    fused, places = fuse(append), torch.arange(count)
    for rows in (90, 50):
        cache, keys = torch.zeros(rows, 4), torch.ones(count, 4)
        for _ in range(4):
            fused(cache, places, keys)
        assert fused._shortcut.take((cache, places + rows - count, keys))
        with pytest.raises(IndexError, match=f"index {rows} is out of bounds for a size of {rows}"):
            fused(cache, places + rows - count + 1, keys)


def test_a_written_argument_that_is_returned_stays_the_same_tensor():
    fused, x = fuse(lambda x: x.mul_(2)), torch.ones(4)
    assert all(fused(x) is x for _ in range(6)) and x.tolist() == [64] * 4
