"""A `_foreach` op in place takes its tensors in turn, as eager does."""

import pytest
import torch

import fuser_dsl


def twice(a, b):
    torch._foreach_add_([a, b, a], [b, b, b], alpha=2)
    torch._foreach_mul_([a, a], [2, 3])


def crossed(a, b):
    torch._foreach_copy_([a, b], [b, a])


def overlapping(a, b):
    torch._foreach_addcmul_([a[:3], a[1:]], [b[:3], b[1:]], [b[:3], b[1:]], value=2)


def through_backend(function):
    return torch.compile(function, backend="fuser_dsl")


@pytest.mark.parametrize("function", [twice, crossed, overlapping])
@pytest.mark.parametrize("compiled", [fuser_dsl.fuse, through_backend])
def test_a_row_sees_what_earlier_rows_wrote(function, compiled):
    ours, theirs = ([torch.arange(5.0), torch.ones(5)] for _ in range(2))
    compiled(function)(*ours)
    function(*theirs)
    torch.testing.assert_close(ours, theirs)


def test_integers_take_no_fractions():
    scale = fuser_dsl.fuse(lambda xs, factor: torch._foreach_mul_(xs, factor))
    scale(xs := [torch.arange(3)], 2)
    with pytest.raises(RuntimeError, match="can't be cast"):
        scale(xs, 1.5)
    assert xs[0].tolist() == [0, 2, 4]
