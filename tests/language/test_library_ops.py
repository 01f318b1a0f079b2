"""Matrix products and attention, which PyTorch runs between our kernels."""

import pytest
import torch
from language_support import declared, run, same
from torch.nn import functional as F

from fuser_dsl import InputError, ops


def randn(device, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((3,), (2, 3, 4)), ((5, 1, 2, 3), (6, 3, 4)), ((2, 0), (0, 4))]
)
def test_matmul_shapes(shapes, device):
    a, b = randn(device, *shapes)
    same(run(ops.matmul, a, b), a @ b)


def test_the_plan_names_what_it_leaves_to_pytorch(device):
    x, w = randn(device, (4, 3), (5, 3))
    fd = declared(lambda x, w: ops.relu(ops.linear(x * 2, w)), x, w)
    assert fd.explain([x, w]).library_calls == ["linear"]
    with torch.autocast(device):
        same(fd.execute([x, w])[0], (2 * x @ w.T).relu())


def test_grouped_products(device):
    a, b, stack = randn(device, (5, 4), (4, 5), (2, 4, 4))
    ends = torch.tensor([1, 4], device=device)
    pairs = lambda a, b, stack: [(a, stack), (stack, b), (a, b)]  # noqa: E731
    fd = declared(lambda *x: [ops.grouped_mm(*p, x[3]) for p in pairs(*x[:3])], a, b, stack, ends)
    expected = [
        torch.cat([a[:1] @ stack[0], a[1:4] @ stack[1], a[4:] * 0]),
        torch.cat([stack[0] @ b[:, :1], stack[1] @ b[:, 1:4], b[:, 4:] * 0], 1),
        torch.stack([a[:, :1] @ b[:1], a[:, 1:] @ b[1:]]),
    ]
    same(fd.execute([a, b, stack, ends]), expected)
    with pytest.raises(InputError, match="offsets must rise"):
        fd.execute([a, b, stack, ends.flip(0)])


def attention_and_gradients(p, causal):
    def function(q, k, v, grad):
        out, lse, seed, offset = ops.sdpfa_fwd(q, k, v, dropout_p=p, is_causal=causal)
        return out, lse, *ops.sdpfa_bwd(grad, q, k, v, out, lse, p, causal, seed, offset, None)

    return function


def test_causal_attention_and_its_gradients(device):
    *qkv, grad = randn(device, *[(2, 2, 5, 8)] * 4)
    out, lse, *gradients = run(attention_and_gradients(None, True), *qkv, grad)
    q, k, v = (x.requires_grad_() for x in qkv)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    hidden = torch.ones(5, 5, device=device).triu(1).bool()
    same([out, lse], [expected, (q @ k.mT / 8**0.5).masked_fill(hidden, -torch.inf).logsumexp(-1)])
    same(gradients, list(torch.autograd.grad(expected, qkv, grad)))


def test_the_gradients_see_the_dropout_that_the_output_saw(device):
    q, k, grad = randn(device, *[(2, 6, 6)] * 3)
    v = torch.eye(6, dtype=q.dtype, device=device).repeat(2, 1, 1)  # so the output shows the mask
    out, _, *gradients = run(attention_and_gradients(0.5, False), q, k, v, grad)
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    expected = ((q @ k.mT / 6**0.5).softmax(-1) * (out != 0) * 2) @ v
    assert 0 < out.count_nonzero() < out.numel()
    same([out, *gradients], [expected, *torch.autograd.grad(expected, (q, k, v), grad)])


def test_attention_with_a_bias_a_mask_and_a_scale(device):
    q, k, v, bias = randn(device, (2, 3, 8), (2, 5, 8), (2, 5, 4), (3, 5))
    mask = torch.tensor([1, 0, 1, 1, 0], device=device).bool()
    out = run(lambda *x: ops.sdpfa_fwd(*x[:5], scale=x[5])[0], q, k, v, bias, mask, 0.3)
    same(out, F.scaled_dot_product_attention(q, k, v, bias.where(mask, -torch.inf), scale=0.3))
