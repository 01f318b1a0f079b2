"""Attention as people write it: with sinks, a logsumexp, dropout, or a softmax spelled out."""

from math import inf

import pytest
import torch
from support.attention_graphs import (
    LENGTH,
    arguments,
    causal,
    check_halves,
    ops_over_scores,
    rewritten,
    scores,
    step,
)
from torch.nn import functional

from fuser_dsl import fuse
from fuser_dsl.ir.problem import H100
from fuser_dsl.pytorch import nodes, products
from fuser_dsl.pytorch.attention import forms


def column(z, s):
    return z.to(s.dtype).expand(*s.shape[:-1], 1)


def peak(s):
    return s.amax(-1, keepdim=True)


def normalised(e, more=0):
    return e / (e.sum(-1, keepdim=True) + more)


def twice_shifted(s, z):
    both = torch.cat([s, column(z, s)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1]


def sink_by_hand(s, z):
    top = torch.maximum(peak(s), z)
    return normalised((s - top).exp(), (z - top).exp())


# Each makes weights of the scores, and of a number for each head.
WEIGHTS = {
    "a sink last": lambda s, z: torch.cat([s, column(z, s)], -1).softmax(-1)[..., :-1],
    "two sinks first": lambda s, z: torch.cat([column(z, s), column(-z, s), s], 3).softmax(3)[
        ..., 2:
    ],
    "a sink of zero": lambda s, z: functional.pad(s, (0, 1)).softmax(-1)[..., :-1],
    "a sink, shifted twice": twice_shifted,
    "a sink by hand": sink_by_hand,
    "a sink by logsumexp": lambda s, z: (s - s.logsumexp(-1, keepdim=True).logaddexp(z)).exp(),
    "by max": lambda s, z: normalised((s - s.max(-1, keepdim=True).values).exp()),
    "by amax": lambda s, z: normalised((s - peak(s)).exp()),
    "by logsumexp": lambda s, z: (s - s.logsumexp(-1, keepdim=True)).exp(),
    "by log_softmax": lambda s, z: s.log_softmax(-1).exp(),
    "sigmoid": lambda s, z: (s - 4).sigmoid(),
}


def weighted(name, shift=0):
    return lambda q, k, v, z: WEIGHTS[name](causal(scores(q, k), shift), z).to(v.dtype) @ v


def gated_by_logsumexp(q, k, v, z):
    s = causal(scores(q, k))
    total = s.logsumexp(-1)
    return (s.softmax(-1).to(v.dtype) @ v) * (total[..., None] - z).sigmoid(), total


def divided_last(q, k, v, z):
    s = causal(scores(q, k))
    e = (s - peak(s).detach()).exp()
    return (e.to(v.dtype) @ v) / e.sum(-1, keepdim=True)


FORMS = {name: weighted(name) for name in WEIGHTS}
FORMS |= {"gated by a logsumexp": gated_by_logsumexp, "divided last": divided_last}


def in_fp8(x):
    """With the gradient of no rounding."""
    return x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.fixture
def ours(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "ours")


@pytest.mark.parametrize("name", FORMS)
def test_each_form_comes_to_one_softmax_and_its_backward_pass_to_no_sum_over_keys(name, ours):
    args, run = arguments(), rewritten(FORMS[name])
    torch.testing.assert_close(step(run, args), step(FORMS[name], args))
    forward, backward = run.graphs
    reductions = ops_over_scores(forward, "amax", "max", "sum")
    assert len(reductions) == (0 if name == "sigmoid" else 2)
    assert not ops_over_scores(backward, "sum")
    assert max(map(products.elements, nodes.placeholders(backward))) <= args[0].numel()


@pytest.mark.parametrize("name", ["a sink last", "a sink, shifted twice", "by logsumexp"])
def test_a_wholly_masked_row_gives_what_eager_gives(name, ours):
    """With a sink, that is zeros."""
    function, args = weighted(name, shift=-3), arguments()
    with torch.no_grad():
        torch.testing.assert_close(rewritten(function)(*args), function(*args), equal_nan=True)


def test_a_logsumexp_keeps_its_infinities(ours):
    def attend(q, k, v, bias):
        s = scores(q, k) + bias
        return s.softmax(-1) @ v, s.logsumexp(-1)

    bias = torch.zeros(LENGTH, LENGTH, dtype=torch.double)
    bias[0], bias[1, 5], bias[2, 5], bias[3] = -inf, inf, torch.nan, -1e30
    args = [x.detach() for x in (*arguments()[:3], bias)]
    torch.testing.assert_close(rewritten(attend)(*args), attend(*args), equal_nan=True)


def test_the_gradient_of_a_gate_that_is_zero_is_not_divided_by_it(ours):
    def attend(q, k, v, gate):
        return (scores(q, k).softmax(-1) * gate) @ v

    args = [*arguments()[:3], torch.randn(2, 3, LENGTH, 1).double().relu().requires_grad_()]
    torch.testing.assert_close(step(rewritten(attend), args), step(attend, args))


def test_weights_that_are_rounded_on_purpose_keep_their_own_gradient(ours):
    def attend(q, k, v, z):
        return in_fp8(scores(q, k).softmax(-1)) @ v

    args = arguments()
    torch.testing.assert_close(step(rewritten(attend), args), step(attend, args))


def test_scores_that_are_rounded_on_purpose_stay_so(ours):
    args, attend = [x.detach() for x in arguments()], NOT_STANDARD["rounded scores"]
    torch.testing.assert_close(rewritten(attend)(*args), attend(*args))


def test_an_exponential_may_overflow_harmlessly(ours):
    def attend(q, k, v, z):
        s = scores(q, k) * 900
        return (s.softmax(-1) + 1 / (1 + (s - s.mean(-1, keepdim=True)).exp())) @ v

    args = [x.detach() for x in arguments()]
    torch.testing.assert_close(rewritten(attend)(*args), attend(*args))


def test_dropout_saves_only_its_mask(ours):
    def attend(q, k, v, z):
        return functional.dropout(causal(scores(q, k)).softmax(-1), 0.25) @ v

    args, run = arguments(), rewritten(attend)
    torch.manual_seed(0)
    found = step(run, args)
    torch.manual_seed(0)
    kept = torch.rand(2, 3, LENGTH, LENGTH) >= 0.25
    expected = step(lambda q, k, v, z: (causal(scores(q, k)).softmax(-1) * kept / 0.75) @ v, args)
    torch.testing.assert_close(found, expected)
    saved = map(nodes.value, nodes.placeholders(run.graphs[1]))
    assert [x.dtype for x in saved if x.shape[-1] == x.shape[-2]] == [torch.bool]


QUICK = ("a sink last",)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in FORMS]
)
def test_each_form_is_right_in_our_kernels_and_needs_no_library_on_a_gpu(name, ours, device):
    args = [x.detach().to(device).requires_grad_() for x in arguments(torch.float32)]
    run = torch.compile(FORMS[name], backend="fuser_dsl", dynamic=False, fullgraph=True)
    torch.testing.assert_close(step(run, args), step(FORMS[name], args), rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        plan = fuse(FORMS[name]).explain(*arguments(torch.bfloat16, 256, 64), target=H100)
    assert [kernel.scheduler for kernel in plan.kernels] == ["attention"] and not plan.library_calls


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_right_on_emulated_tensor_cores(name, ours, emulated):
    check_halves(FORMS[name], "cpu")
    assert "attention" in emulated and "matmul" not in emulated


# Standard attention, which goes to PyTorch's own kernel


def ones(s):
    return torch.ones(s.shape[-2:])


def layer(q, k, v, z):
    """The heads are cut from the features of linear layers, and joined again for another."""
    weights = (torch.arange(48.0) * torch.arange(48.0)[:, None]).sin().to(q.dtype) / 7
    made = (x.transpose(1, 2).flatten(2) @ weights for x in (q, k, v))
    q, k, v = (x.unflatten(2, (3, -1)).transpose(1, 2) for x in made)
    return (causal(q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2) @ weights


def by_einsum(q, k, v, z):
    weights = torch.einsum("bhid,bhjd->bhij", q * 0.25, k).softmax(-1)
    return torch.einsum("bhij,bhjd->bihd", weights, v)


def plain(change):
    return lambda q, k, v, z: change(q @ k.mT, z).softmax(-1) @ v


STANDARD = {
    "no mask": plain(lambda s, z: s),
    "tril": plain(lambda s, z: (s / 3).masked_fill(ones(s).tril() == 0, -inf)),
    "tril of truths": plain(lambda s, z: torch.where(ones(s).bool().tril(), 0.3 * s, -inf)),
    "an added mask": plain(lambda s, z: s / 3 + torch.full(s.shape[-2:], -inf).triu(1)),
    "by max": weighted("by max"),
    "a layer": layer,
    "einsum": by_einsum,
    "no heads": lambda q, k, v, z: scores(q[0], k[0]).softmax(-1) @ v[0],
    "fixed keys": lambda q, k, v, z: scores(q, k.detach()).softmax(-1) @ v,
    "keys as values": lambda q, k, v, z: scores(q, k).softmax(-1) @ k,
    "fewer queries": lambda q, k, v, z: causal(scores(q[:, :, :40], k)).softmax(-1) @ v,
}
NOT_STANDARD = {
    "another diagonal": plain(lambda s, z: causal(s, 1)),
    "earlier keys masked": plain(lambda s, z: s.masked_fill(ones(s).tril(-1) != 0, -inf)),
    "a window": plain(lambda s, z: s.masked_fill(ones(s).tril().triu(-9) == 0, -inf)),
    "a finite mask": plain(lambda s, z: s.masked_fill(ones(s).tril() == 0, -5.0)),
    "a scale for each head": plain(lambda s, z: s * z),
    "transposed": plain(lambda s, z: s.mT),
    "along the queries": lambda q, k, v, z: scores(q, k).softmax(-2) @ v,
    "doubled": lambda q, k, v, z: (2 * scores(q, k).softmax(-1)) @ v,
    "half a gradient": plain(lambda s, z: (s + s.detach()) / 2),
    "no gradient through the total": lambda q, k, v, z: (
        (e := (scores(q, k) - 3).exp()) / e.sum(-1, keepdim=True).detach() @ v
    ),
    "a negative scale": plain(lambda s, z: causal(s * -0.25)),
    "a scale of zero": plain(lambda s, z: causal(s * 0.0)),
    "rounded scores": plain(lambda s, z: s.to(torch.float8_e4m3fn).to(s.dtype).detach()),
    "two types": lambda q, k, v, z: scores(q, k).softmax(-1).float() @ v.float(),
    "both ways": lambda q, k, v, z: ((w := scores(q, k).softmax(-1)) @ v, w.mT @ q[..., :8]),
    "weights returned": lambda q, k, v, z: ((w := scores(q, k).softmax(-1)) @ v, w),
}


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "auto")
    monkeypatch.setattr(products, "suits_library", lambda *_: True)


def library_calls(graph):
    names = map(nodes.op_name, graph.nodes)
    return ["sdpa" if "scaled_dot" in x else x for x in names if "scaled_dot" in x or x == "bmm"]


@pytest.mark.parametrize("name", STANDARD | NOT_STANDARD)
def test_just_what_means_standard_attention_goes_to_the_library(name, any_size):
    function = (STANDARD | NOT_STANDARD)[name]
    args, run = arguments(), rewritten(function)
    found, expected = step(run, args), step(function, args)
    torch.testing.assert_close(found, expected)
    assert found[0].stride() == expected[0].stride()
    calls = [x for graph in run.graphs for x in library_calls(graph)]
    assert calls == ["sdpa", "sdpa"] if name in STANDARD else "sdpa" not in calls


def test_heads_that_are_cut_from_the_features_are_never_copied(any_size):
    args = [torch.randn(2, LENGTH, 3, 16).transpose(1, 2).requires_grad_() for _ in "qkvz"]
    step(run := rewritten(layer), args)
    assert "clone" not in {nodes.op_name(x) for graph in run.graphs for x in graph.nodes}


@pytest.mark.parametrize("by_rows", [False, True])
def test_the_library_is_told_of_dropout_of_single_weights(by_rows, any_size, monkeypatch):
    def attend(q, k, v, z):
        s = causal(scores(q, k))
        e = (s - peak(s).detach()).exp()
        if by_rows:
            return (e * functional.dropout(1 / e.sum(-1, keepdim=True), 0.25)) @ v
        return functional.dropout(normalised(e), 0.25) @ v

    asked = []
    monkeypatch.setattr(forms, "LIBRARY", lambda q, k, v, **x: asked.append(x) or q * k * v)
    step(rewritten(attend), arguments())
    assert asked == ([] if by_rows else [{"dropout_p": 0.25, "is_causal": True, "scale": 0.25}])


def test_a_scale_follows_the_size_that_it_comes_from(any_size):
    run = rewritten(function := plain(lambda s, z: s * s.shape[-1] ** -0.5), dynamic=True)
    for length in (LENGTH, 90):
        args = [x.detach() for x in arguments(length=length)]
        torch.testing.assert_close(run(*args), function(*args))
    assert library_calls(run.graphs[-1]) == ["sdpa"]


def test_returned_views_of_the_result_share_its_memory(any_size):
    def attend(q, k, v):
        result = scores(q, k).softmax(-1) @ v
        return result[..., :8], result.transpose(1, 2)

    a, b = rewritten(attend)(*torch.randn(3, 2, LENGTH, 3, 16).transpose(2, 3))
    assert a.untyped_storage() is b.untyped_storage()


def test_a_fused_function_follows_new_sizes_and_may_have_its_result_overwritten(any_size):
    fused = fuse(function := weighted("by max"))
    for length, features in ((LENGTH, 16), (90, 16), (90, 8)):
        args = arguments(torch.float32, length, features)
        found, expected = (step(lambda *x, f=f: f(*x).add_(1), args) for f in (fused, function))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert "scaled_dot_product" in fused.explain(*args).library_calls[0]


def test_the_library_is_chosen_where_it_is_faster_and_never_for_a_definition(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "auto")
    fused = fuse(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)
    q, k, v = torch.empty(3, 2, 8, 1024, 64, dtype=torch.bfloat16, device="meta")
    assert "part of standard attention" in str(fused.explain(q, k, v, target=H100))
    assert not fused.explain(q[:, :, :2], k, v, target=H100).library_calls
    assert not fused.definition(q, k, v).explain([q, k, v], H100).library_calls
