"""Attention with learned scores, masks from data and work after it stores no matrix of scores."""

from math import inf

import pytest
import torch
from support.attention_graphs import (
    LENGTH,
    arguments,
    causal,
    check_halves,
    rewritten,
    scores,
    step,
)

from fuser_dsl import fuse
from fuser_dsl.ir.problem import H100


def distances(s):
    rows, keys = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return rows[:, None] - keys


def changed(change):
    def attend(q, k, v, z):
        return causal(change(scores(q, k), z, k)).softmax(-1).to(v.dtype) @ v

    return attend


def decaying(q, k, v, z):
    s = scores(q, k)
    return (s * torch.where(distances(s) >= 0, z.sigmoid() ** distances(s).abs(), 0)).to(
        v.dtype
    ) @ v


def divided_by_its_total(q, k, v, z):
    weights = causal(scores(q, k) * z).sigmoid()
    return (weights.to(v.dtype) @ v) / (weights.sum(-1, keepdim=True) + 1)


def forgetting(s, z, k):
    gates = torch.nn.functional.logsigmoid(k[..., 0] + 3 + z[..., 0]).cumsum(-1)
    return s + gates[..., None] - gates[..., None, :]


def documents(s, z, k):
    numbers = (k[:, :1, :, 0] > 1).cumsum(-1)
    return s.masked_fill(numbers[..., None] != numbers[..., None, :], -inf)


# Each takes a number to learn for each head.
FORMS = {
    "a temperature": changed(lambda s, z, k: s * z),
    "a slope": changed(lambda s, z, k: s - z / 8 * distances(s)),
    "a cap for all heads": changed(lambda s, z, k: (s / z[0].exp()).tanh() * z[0].exp()),
    "a bias for each key": changed(lambda s, z, k: s + z * k[0, :, None, :, 0]),
    "a gate that forgets": changed(forgetting),
    "documents": changed(documents),
    "a scale by position": changed(lambda s, z, k: s * (distances(s)[:, :1] + 2).log() * z),
    "a decay": decaying,
    "a total beside the product": divided_by_its_total,
}


@pytest.fixture(autouse=True)
def ours(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv("FUSER_DSL_MATMUL", "ours")


def some(*quick):
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in FORMS]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMS)
def test_the_rewritten_gradients_are_right(name, dynamic):
    args = arguments()
    torch.testing.assert_close(step(rewritten(FORMS[name], dynamic), args), step(FORMS[name], args))


def check_memory(function):
    args, fused = arguments(torch.bfloat16, 512, 64), fuse(function)
    for backward in (False, True):
        plan = fused.explain(*args, target=H100, backward=backward)
        assert not plan.library_calls
        shapes = [x.shape for kernel in plan.kernels for x in kernel._launch.outputs]
        assert max(torch.Size(shape).numel() for shape in shapes) < 512 * 512


@pytest.mark.parametrize("name", some("a slope", "documents"))
def test_neither_pass_stores_anything_of_rows_by_keys(name):
    check_memory(FORMS[name])


def projected_after(q, k, v, z):
    heads = FORMS["a temperature"](q, k, v, z).transpose(1, 2).flatten(2)
    return heads @ torch.ones(heads.shape[-1], 32, dtype=q.dtype, device=q.device)


def projected_before(q, k, v, z):
    return FORMS["a temperature"](q @ v[:, :, : q.shape[-1]] + z.to(q.dtype), k, v, z)


def stacked(q, k, v, z):
    return FORMS["a temperature"](FORMS["a temperature"](q, k, v, z) + q, k, v, z)


LAYERS = [projected_after, projected_before, stacked]


@pytest.mark.parametrize("layer", LAYERS)
def test_the_products_around_attention_are_not_taken_for_its_scores(layer):
    args, run = arguments(), rewritten(layer)
    torch.testing.assert_close(step(run, args), step(layer, args))
    remade = {x.name for x in run.graphs[0].nodes} & {x.name for x in run.graphs[1].nodes}
    products = run.graphs[1].find_nodes(op="call_function", target=torch.ops.aten.bmm.default)
    assert {x.meta["val"].shape[1:] for x in products if x.name in remade} == {(LENGTH, LENGTH)}


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_attention_among_other_products_stores_no_scores(layer):
    check_memory(layer)


@pytest.mark.parametrize("name", some("a gate that forgets"))
def test_our_kernels_give_the_gradients(name, device):
    args = [x.detach().to(device).requires_grad_() for x in arguments(torch.float32)]
    found, expected = step(fuse(FORMS[name]), args), step(FORMS[name], args)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_emulated_tensor_cores_give_the_gradients(name, emulated):
    check_halves(FORMS[name], "cpu")
    assert "attention" in emulated and "matmul" not in emulated


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMS)
def test_tensor_cores_give_the_gradients(name):
    check_halves(FORMS[name], "cuda")


def gated_and_joined(q, k, v, z):
    heads = FORMS["a scale by position"](q, k, v, z) * q.sigmoid()
    return heads.transpose(1, 2).flatten(2)


def test_the_work_after_attention_is_a_part_of_its_kernel(emulated):
    args = [x.detach() for x in arguments(torch.bfloat16, 2 * LENGTH, 64)]
    exact = gated_and_joined(*(x.double() for x in args))
    torch.testing.assert_close(fuse(gated_and_joined)(*args).double(), exact, rtol=0, atol=0.03)
    assert list(emulated) == ["attention"]


def test_a_bias_for_each_score_has_the_gradient_of_the_whole_batch():
    def attend(q, k, v, bias):
        return (scores(q, k) + bias.tanh() * 2).softmax(-1) @ v

    args = [*arguments()[:3], torch.randn(3, LENGTH, LENGTH).double().requires_grad_()]
    torch.testing.assert_close(step(rewritten(attend), args), step(attend, args))
