"""Products and attention that come from PyTorch: what is one kernel, and that it is right."""

from functools import partial
from math import inf

import pytest
import torch
from support.attention import Case
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fuser_dsl import DefinitionError, fuse, testing
from fuser_dsl.ir.problem import H100
from fuser_dsl.pytorch.program import observing
from fuser_dsl.runtime.executor import recording


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "ours")


def halves(*shapes):
    return [(torch.randn(shape) * shape[-1] ** -0.25).bfloat16() for shape in shapes]


def agrees(function, args):
    exact = function(*(x.double() if x.is_floating_point() else x for x in args))
    torch.testing.assert_close(compiled(function)(*args).double(), exact, rtol=0.02, atol=0.02)


def compiled(function):
    return torch.compile(function, backend="fuser_dsl", dynamic=False, fullgraph=True)


def test_a_layer_with_its_activation_is_one_kernel(emulated):
    agrees(lambda *x: functional.gelu(functional.linear(*x)), halves((2, 50, 72), (88, 72), (88,)))
    assert emulated == ["matmul"]


def test_log_probabilities_never_store_the_logits(emulated):
    def losses(x, w, wanted):
        logits = functional.linear(x, w)
        return functional.cross_entropy(
            logits.to(torch.promote_types(x.dtype, torch.float32)), wanted, reduction="none"
        )

    wanted = torch.randint(840, (70,))
    wanted[:3] = torch.tensor([0, 839, -100])
    agrees(losses, [*halves((70, 64), (840, 64)), wanted])
    assert emulated == ["matmul"]


def test_a_norm_before_one_row_is_in_the_same_kernel(emulated):
    def step(x, gain, gate, up):
        x = functional.rms_norm(x, gain.shape, gain, 1e-6)
        return functional.silu(x @ gate.T) * (x @ up.T)

    x, gain, *weights = halves((1, 1, 520), (520,), (40, 520), (40, 520))
    agrees(step, [x, gain, *(w / 4 for w in weights)])
    assert emulated == ["matmul"]


def test_training_reads_transposed_heads_where_they_lie(emulated):
    case = Case(41, 67, change="soft cap", mask="causal", heads_inside=True)
    case.check_gradients(case.arguments(batch=2), compiled(case.function))
    assert sorted(emulated) == ["attention"] * 3 + ["pointwise", "reduction"]


@pytest.mark.parametrize(
    ("features", "kernels"), [pytest.param(64, 3, marks=pytest.mark.slow), (128, 4)]
)
def test_training_stores_no_scores(features, kernels, emulated):
    case = Case(72, 88, features, 1, change="soft cap", mask="window")
    case.check_gradients(case.arguments(batch=2), compiled(case.function))
    # The others copy the result, which the caller may overwrite, and sum it times its gradient.
    assert sorted(emulated) == ["attention"] * kernels + ["pointwise", "reduction"]


def test_what_training_keeps_is_linear_in_the_length():
    case = Case(16384, 16384, 128, 1, change="soft cap", mask="causal")
    args = [torch.empty(1, 1, 16384, 128, dtype=case.dtype, requires_grad=True) for _ in "qkv"]
    fused = fuse(lambda *qkv: case.function(*qkv, None, None))
    for backward in (False, True):
        plan = fused.explain(*args, backward=backward, target=H100)
        assert not plan.library_calls and plan.bytes_moved < 40 * args[0].nbytes


def test_a_bias_that_others_need_too_does_not_keep_the_products_apart(emulated):
    def attend(q, k, v, table):
        gaps = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
        bias = table[:, gaps.clamp(-8, 8) + 8]
        return (q @ k.mT + bias).softmax(-1) @ v, bias

    args = halves((2, 2, 72, 64), (2, 2, 88, 64), (2, 2, 88, 64), (2, 17))
    exact = attend(*(x.double() for x in args))
    found = compiled(attend)(*args)
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.02, check_dtype=False)
    assert emulated[-1] == "attention" and "matmul" not in emulated


@pytest.mark.parametrize("beta", [0, 0.5])
def test_scores_may_come_from_baddbmm(beta, emulated):
    def attend(q, k, v, bias):
        return (
            torch.baddbmm(bias if beta else bias * inf, q, k.mT, beta=beta, alpha=2).softmax(-1) @ v
        )

    agrees(attend, halves((2, 72, 64), (2, 88, 64), (2, 88, 64), (2, 1, 88)))
    assert emulated == ["attention"]


def test_keys_are_found_through_a_page_table(emulated):
    def decode(q, keys, values, pages, lengths):
        k, v = (x[pages].flatten(1, 2).transpose(1, 2) for x in (keys, values))
        scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) / 8
        is_past = torch.arange(k.shape[2]) >= lengths[:, None, None, None]
        return scores.masked_fill(is_past, -inf).softmax(-1).to(v.dtype) @ v

    pool = halves((2, 2, 1, 64), (12, 16, 2, 64), (12, 16, 2, 64))
    agrees(decode, [*pool, torch.randperm(12)[:10].view(2, 5), torch.tensor([80, 19])])
    assert emulated == ["attention"]


def test_flex_attention_is_one_kernel_and_gives_a_masked_row_zeros():
    q, k, v = (torch.randn(2, heads, 96, 32) for heads in (4, 2, 2))
    mask = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 40), None, None, 96, 96, "cpu")

    def attend(q, k, v):
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: s.tanh() + h * (j - i) / 64, mask, enable_gqa=True
        )

    with recording() as launches, observing() as programs:
        result = compiled(attend)(q, k, v)
    assert [run.scheduler.name for run in launches] == ["attention"]
    assert not programs[0].library_calls
    i, j, h = torch.arange(96)[:, None], torch.arange(96), torch.arange(4)[:, None, None]
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = ((q @ k.mT * 32**-0.5).tanh() + h * (j - i) / 64).where((i > j) & (i - j < 40), -inf)
    torch.testing.assert_close(result, scores.softmax(-1).nan_to_num() @ v)


def test_the_librarys_attention_is_ours_only_when_asked_for(monkeypatch):
    def attend(*qkv):
        return functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

    fused, args = fuse(attend), [torch.randn(1, heads, 70, 16) for heads in (2, 1, 1)]
    for setting, schedulers in (("ours", ["attention"]), ("auto", [])):
        monkeypatch.setenv("FUSER_DSL_MATMUL", setting)
        with recording() as launches:
            torch.testing.assert_close(fused(*args), attend(*args))
        assert [run.scheduler.name for run in launches] == schedulers


def test_a_wholly_masked_row_is_nan_as_in_eager():
    def attend(q, k, v):
        position = torch.arange(q.shape[0])
        return (q @ k.T).masked_fill(position[:, None] - 70 < position, -inf).softmax(-1) @ v

    args = [torch.randn(140, 16) for _ in range(3)]
    assert [kernel.scheduler for kernel in fuse(attend).explain(*args).kernels] == ["attention"]
    torch.testing.assert_close(fuse(attend)(*args), attend(*args), equal_nan=True)


def test_explain_says_why_attention_is_not_fused():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    assert "heads of 512 do not fit" in str(
        fuse(attend).explain(*halves(*[(2, 256, 512)] * 3), target=H100)
    )


def test_a_product_that_the_planner_refuses_stays_a_plain_call(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "auto")
    args = [torch.randn(128, n, 16) for n in (4, 2048, 2048)]
    plan = fuse(lambda q, k, v: (q @ k.mT).softmax(-1) @ v).explain(*args)
    assert plan.library_calls == ["bmm", "bmm"] and "its rows are few" in str(plan)


def test_explain_chooses_products_for_the_target_that_it_is_asked_about(monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "auto")
    fused = fuse(lambda *x: functional.gelu(functional.linear(*x), approximate="tanh"))
    args = [torch.empty(n, 1024, dtype=torch.bfloat16, device="meta") for n in (16384, 4096)]
    assert fused.explain(*args, target=H100).library_calls == []
    assert fused.explain(*args, target="cpu").library_calls == ["mm"]


def test_the_checks_allow_for_the_rounding_of_weights_and_no_more(monkeypatch):
    """The first rows of causal attention are far larger than the typical one."""

    def attend(q, k, v, shift=0):
        position = torch.arange(len(q))
        scores = (q @ k.T).masked_fill(position[:, None] + shift < position, -inf)
        return scores.softmax(-1) @ v

    args = halves(*[(1024, 32)] * 3)
    fused = fuse(attend)
    testing.assert_matches(fused, args)
    monkeypatch.setenv("FUSER_DSL_CHECK", "1")
    testing.assert_matches(fused.definition(*args), args)
    with pytest.raises(AssertionError, match="is wrong in"):
        testing.assert_matches(fused, args, partial(attend, shift=1))


def same_gradients(function, shapes, after=lambda *results: results):
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def step(run):
        results = after(*run(*args))
        return *results, *torch.autograd.grad(sum(x.square().sum() for x in results), args)

    torch.testing.assert_close(step(fuse(function)), step(function), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(2, 2, 32, 16), (2, 32, 16)])
def test_the_caller_may_overwrite_the_result_of_attention(shape):
    def attend(q, k, v):
        return ((q @ k.mT / 4).softmax(-1) @ v,)

    same_gradients(attend, [shape] * 3, lambda out: [out.add_(1)])


@pytest.mark.parametrize("values", [1, 2], ids=["the keys", "beside the keys"])
def test_a_sum_of_weights_times_scores_is_not_taken_for_the_gradients(values):
    def attend(x):
        parts = x.chunk(3, -1)
        scores = (parts[0] / 4) @ parts[1].mT
        weights = scores.softmax(-1)
        return (weights * scores).sum(-1, keepdim=True), weights @ parts[values]

    same_gradients(attend, [(2, 32, 48)])


def test_two_sets_of_values_in_one_tensor_are_told_apart():
    def attend(q, k, both):
        weights, (first, second) = (q @ k.mT / 4).softmax(-1), both.chunk(2, -1)
        return weights.detach() @ first, weights @ second

    same_gradients(attend, [(2, 32, 16), (2, 32, 16), (2, 32, 32)])


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:Dynamo does not know")
def test_fuse_sends_flex_attention_to_the_backend():
    with pytest.raises(DefinitionError, match=r'as flex_attention does(.|\n)*backend="fuser_dsl"'):
        fuse(lambda x: flex_attention(x, x, x))(torch.randn(1, 1, 8, 16))


@pytest.mark.parametrize(("length", "calls"), [(512, 4), (4096, 0)])
def test_the_cpu_makes_scores_again_only_where_they_are_huge(length, calls, monkeypatch):
    monkeypatch.setenv("FUSER_DSL_MATMUL", "auto")
    args = [torch.empty(4, length, 16, requires_grad=True) for _ in "qkv"]
    plan = fuse(lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v).explain(*args, backward=True)
    assert plan.library_calls == ["bmm"] * calls
