"""Compares a fused function with the same function in eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser_dsl import fuse
from fuser_dsl.pytorch.program import observing


def copied(args):
    def copy(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, args)


def assert_like_eager(function, *args, library_calls=(), strides=True, **tolerances):
    """Values, types, shapes and strides agree, and only `library_calls` are left to PyTorch."""
    with observing() as programs:
        actual = fuse(function)(*args)
    expected = function(*args)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if strides and isinstance(ours, torch.Tensor) and ours.numel():
            assert real_strides(ours) == real_strides(theirs)
    if library_calls is not None:
        assert calls_of(programs) == list(library_calls)
    return actual


def real_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def calls_of(programs):
    return [call for program in programs for call in program.library_calls]


def gradients(function, args):
    """The results on copies of `args`, and the gradients of a fixed mix of them."""
    args = copied(args)
    results = tree_leaves(function(*args))
    weights = [torch.arange(y.numel()).view(y.shape).cos().to(y) for y in results]
    sum((y * w).sum() for y, w in zip(results, weights, strict=True)).backward()
    return results, [x.grad for x in tree_leaves(args) if isinstance(x, torch.Tensor)]


def assert_gradients_like_eager(function, *args, wrap=fuse, eager_on=None, **tolerances):
    """Results, their strides and gradients agree, and nothing is left to PyTorch."""
    with observing() as programs:
        actual = gradients(wrap(function), args)
    expected = gradients(function, tree_map_only(torch.Tensor, lambda x: x.to(eager_on), args))
    torch.testing.assert_close(
        actual, expected, equal_nan=True, check_device=not eager_on, **tolerances
    )
    assert list(map(real_strides, actual[0])) == list(map(real_strides, expected[0]))
    assert programs and calls_of(programs) == []
