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
