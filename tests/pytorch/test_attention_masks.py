"""Masks as model libraries make them: from positions alone, expanded, or shared by all layers."""

from math import inf

import pytest
import torch
from support.eager import gradients, real_strides
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fuser_dsl import fuse
from fuser_dsl.ir.problem import H100
from fuser_dsl.pytorch import report
from fuser_dsl.pytorch.attention import forms

LENGTH = 40


def positions(q):
    place = torch.arange(q.shape[-2], device=q.device)
    return place[:, None], place


def unpacked(q):
    """Says which sequence each token is in, where all are in the first."""
    rows, keys = positions(q)
    sequence = (torch.diff(keys, prepend=keys[:1] - 1) != 1).cumsum(-1)
    return (keys <= rows) & (sequence[rows] == sequence[keys])


def edited(q):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device)
    mask[:, 3:5].fill_(False)
    return mask


def filled(q, filler):
    return torch.full((LENGTH, LENGTH), filler, device=q.device).triu(1)


# Each mask, and what the library is then given: whether a tensor, and whether `is_causal`.
MASKS = {
    "all": (lambda q: (positions(q)[0] >= 0).expand(2, 1, LENGTH, LENGTH), (False, False)),
    "unpacked": (unpacked, (False, True)),
    "infinities": (lambda q: filled(q, -inf), (False, True)),
    "finite": (lambda q: filled(q, -3.0), (True, False)),
    "strict": (lambda q: positions(q)[1] < positions(q)[0], (True, False)),
    "first key": (lambda q: positions(q)[1][None] < 1, (True, False)),
    "edited": (edited, (True, False)),
    "whole rows": (lambda q: (q[:, :1, :, :1] > -1).expand(2, 1, LENGTH, LENGTH), (True, False)),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_library_gets_the_simplest_mask_that_means_the_same(name, device, monkeypatch):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, MASKS[name][0](q))

    def noting(q, k, v, mask, is_causal, library=forms.LIBRARY, **options):
        asked.append((mask, is_causal))
        return library(q, k, v, mask, is_causal=is_causal, **options)

    asked = []
    monkeypatch.setattr(forms, "LIBRARY", noting)
    args = [torch.randn(2, LENGTH, 3, 16, device=device).transpose(1, 2) for _ in "qkv"]
    args = [x.requires_grad_() for x in args]
    torch.compiler.reset()
    found = gradients(torch.compile(attend, backend="fuser_dsl", fullgraph=True), args)
    expected = gradients(attend, args)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert real_strides(found[0][0]) == real_strides(expected[0][0])
    mask, is_causal = asked[-1]
    assert (mask is not None, is_causal) == MASKS[name][1]
    assert mask is None or mask.stride(-1) == 1


def test_an_expanded_mask_follows_new_lengths(device):
    def attend(q, kept):
        mask = kept[:, None, :, None].expand(-1, -1, -1, q.shape[-2])
        return functional.scaled_dot_product_attention(q, q, q, mask)

    torch.compiler.reset()
    for run in (fuse(attend), torch.compile(attend, backend="fuser_dsl", dynamic=True)):
        for length in (LENGTH, 23):
            q = torch.randn(2, 3, length, 16, device=device)
            kept = torch.rand(2, length, device=device) < 0.8
            torch.testing.assert_close(run(q, kept), attend(q, kept), rtol=1e-4, atol=1e-4)


def test_integers_that_are_all_alike_need_no_kernel():
    def masked(x):
        return x.where(unpacked(x), 0)

    torch.compiler.reset()
    x, run = torch.randn(LENGTH, LENGTH), torch.compile(masked, backend="fuser_dsl")
    torch.testing.assert_close(run(x), masked(x))
    assert [kernel.scheduler for kernel in report(run, x).kernels] == ["pointwise"]


def test_random_and_overwritten_integers_are_not_taken_for_constants():
    def counted(x):
        counts = torch.zeros(4, dtype=torch.int64).cumsum(0)
        counts[1:].add_(x[1:] > 0)
        return counts, torch.randint(2**40, (1,))

    x, run = torch.ones(4), fuse(counted)
    (counts, first), (_, second) = run(x), run(x)
    assert counts.tolist() == [0, 1, 1, 1] and first != second


def test_layers_that_share_a_mask_from_data_store_no_scores_for_their_gradients():
    def layers(q, k, v, kept):
        rows, keys = positions(q)
        mask = torch.where((keys <= rows) & kept[:, None, None], 0, -1e30).to(q.dtype)
        for _ in range(2):
            q = ((q @ k.mT) / 8 + mask).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        return q

    args = [torch.empty(2, 8, 512, 64, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    plan = fuse(layers).explain(*args, torch.ones(2, 512).bool(), target=H100, backward=True)
    written = (x for kernel in plan.kernels for x in kernel._launch.outputs)
    assert not plan.library_calls
    assert max(torch.Size(x.shape).numel() for x in written) < 2 * 8 * 512 * 512


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


@pytest.mark.parametrize("sharing", [1, 4])
@pytest.mark.parametrize("is_turned", [False, True])
def test_training_at_an_odd_length_copies_no_heads_and_stores_no_scores(sharing, is_turned):
    def layer(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k + k.roll(32, -1) if is_turned else k, v))
        k, v = (x[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2) for x in (k, v))
        return capped(q, k, v).sum(1)

    heads = 8, 8 // sharing, 8 // sharing
    args = [torch.empty(2, 509, n, 64, dtype=torch.bfloat16, requires_grad=True) for n in heads]
    forward, backward = (fuse(layer).explain(*args, target=H100, backward=x) for x in (False, True))
    assert not forward.library_calls and not backward.library_calls
    assert [x.scheduler for x in forward.kernels][:-1] == ["pointwise"] * is_turned + ["attention"]


def test_keys_that_are_overwritten_after_attention_give_their_old_gradients(monkeypatch):
    def remembering(q, memory):
        result = capped(*(x.transpose(1, 2) for x in (q, memory, memory)))
        memory.copy_(q.detach())
        return result

    def gradient(function):
        leaf = q.clone().requires_grad_()
        return torch.autograd.grad(function(leaf, memory.clone()).square().sum(), leaf)

    monkeypatch.setenv("FUSER_DSL_MATMUL", "ours")
    q, memory = torch.randn(2, 2, LENGTH, 3, 16) / 2
    for run in (fuse(remembering), torch.compile(remembering, backend="fuser_dsl")):
        torch.testing.assert_close(gradient(run), gradient(remembering), rtol=1e-4, atol=1e-4)


def test_the_gradient_of_the_keys_is_made_in_the_order_in_which_it_is_read():
    def scores(q, k):
        return q @ (k + k.roll(1, -1)).mT

    args = [torch.randn(2, 3, LENGTH, 16, requires_grad=True) for _ in "qk"]
    torch.testing.assert_close(gradients(fuse(scores), args), gradients(scores, args))
    (kernel,) = fuse(scores).explain(*args, backward=True).kernels
    assert all(x.strides[-1] == 1 for x in kernel._launch.problem.layouts.values())


def test_a_gradient_that_is_only_viewed_keeps_its_strides():
    def scores(q, k):
        return q @ k.transpose(1, 2).mT

    q, k = torch.randn(2, 5, 4), torch.randn(2, 4, 6, requires_grad=True)
    assert torch.autograd.grad(fuse(scores)(q, k).sum(), k)[0].is_contiguous()


@pytest.mark.parametrize("scale", [-1.0, 0.0])
def test_a_causal_mask_stays_a_tensor_unless_the_scale_is_positive(scale):
    def attend(q):
        mask = torch.ones(6, 6, dtype=torch.bool).tril()
        return functional.scaled_dot_product_attention(q, q, q, mask, scale=scale)

    torch.compiler.reset()
    q = torch.randn(1, 1, 6, 8)
    torch.testing.assert_close(torch.compile(attend, backend="fuser_dsl")(q), attend(q))


def test_constants_may_have_types_that_pytorch_cannot_compare():
    def shifted(x):
        return x + torch.arange(4).to(torch.uint16).float()

    assert fuse(shifted)(torch.ones(4)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_checkpoint_may_hold_the_library_s_attention(dropout, dtype, device):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q.sin(), k, v, None, dropout, True)

    def checkpointed(*args):
        return checkpoint(attend, *args, use_reentrant=False)

    torch.compiler.reset()
    q, k, v = (torch.randn(2, 3, 64, 64, dtype=dtype, device=device) for _ in "qkv")
    run = torch.compile(checkpointed, backend="fuser_dsl", fullgraph=True)
    args, close = [x.requires_grad_() for x in (q, k, v)], 1e-4 if dtype.itemsize > 2 else 0.1
    if not dropout:
        torch.testing.assert_close(
            gradients(run, args), gradients(attend, args), rtol=close, atol=close
        )
    # The result is linear in the values, so backward must have used forward's mask.
    energy = run(*args).float().square().sum()
    along = (torch.autograd.grad(energy, v)[0].float() * v).sum()
    torch.testing.assert_close(along, 2 * energy, rtol=close / 4, atol=0)
