"""A part of an input is assigned an update, of that part or of something else."""

import pytest
import torch

import fuser_dsl


def of_itself(x, i, v):
    x[1] = x[1].index_copy(0, i, v)


def of_another_part(x, i, v):
    x[1] = x[0].index_add(0, i, v)


def of_zeros(x, i, v):
    x[1:] = torch.zeros_like(x[1:]).index_fill(1, i, 1)


def of_a_changed_part(x, i, v):
    x[1] = (x[1] * 2).index_put((i,), v)


@pytest.mark.parametrize("function", [of_itself, of_another_part, of_zeros, of_a_changed_part])
def test_the_whole_part_is_assigned(function):
    ours, others = torch.randn(3, 7, 4), (torch.tensor([5, 2]), torch.randn(2, 4))
    function(theirs := ours.clone(), *others)
    fuser_dsl.fuse(function)(ours, *others)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("index", "values", "message"),
    [
        (torch.tensor([True]), torch.tensor(2.0), "shape of the mask"),
        (torch.tensor([0, 1]), torch.ones(2, 3).double(), "dtypes match"),
    ],
)
def test_what_eager_refuses_is_refused(index, values, message):
    put = fuser_dsl.fuse(lambda x, i, v: x.index_put_((i,), v))
    with pytest.raises((IndexError, RuntimeError), match=message):
        put(torch.zeros(4, 3), index, values)


def paged(cache, slots, new):
    cache.view(-1, 4)[slots] = new


def paged_pair(cache, slots, new):
    keys, values = cache[0].view(-1, 4), cache[1].view(-1, 4)
    keys[slots], values[slots] = new, -new
    return keys[slots] * 2


@pytest.mark.parametrize(("function", "outer"), [(paged, ()), (paged_pair, (2,))])
def test_a_paged_cache_is_written_where_it_lies(function, outer):
    fused = fuser_dsl.fuse(function)
    for page in (8, 5):
        ours = torch.randn(*outer, 500, page, 4)
        others = torch.tensor([77, -1, 3]), torch.randn(3, 4)
        expected = function(theirs := ours.clone(), *others)
        torch.testing.assert_close(fused(ours, *others), expected)
        torch.testing.assert_close(ours, theirs)
    assert fused.explain(ours, *others, target="cuda").bytes_moved < ours.nbytes / 10
    with pytest.raises(IndexError):
        fused(ours, torch.tensor([0, 1, 500 * page]), others[1])


def one_layer(cache, place, new):
    cache[2, 1].index_copy_(1, place[None], new[:, None])


def at_a_position(cache, place, new):
    cache[1, 0, :, place] = new.double()


@pytest.mark.parametrize("function", [one_layer, at_a_position])
def test_a_part_of_a_cache_is_written_where_it_lies(function, device):
    ours, new = torch.randn(3, 2, 5, 400, 4, device=device), torch.randn(5, 4, device=device)
    fused, place = fuser_dsl.fuse(function), torch.tensor(7, device=device)
    function(theirs := ours.clone(), place, new)
    fused(ours, place, new)
    torch.testing.assert_close(ours, theirs)
    assert fused.explain(ours, place, new).bytes_moved < ours.nbytes / 50
