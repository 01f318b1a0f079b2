"""The padding of matrix products. The tests force it on, since it pays only for large ones."""

from math import prod

import pytest
import torch
import torch.nn.functional as F
from support.eager import assert_like_eager, calls_of, gradients
from torch._subclasses import FakeTensorMode

from fuser_dsl import fuse
from fuser_dsl.planning import host
from fuser_dsl.pytorch import alignment
from fuser_dsl.pytorch.program import observing


@pytest.fixture
def forced(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(alignment, "_pays", lambda *_: True)


def assert_aligned(programs):
    products = [n for p in programs for n in p.graph.nodes if n.target in alignment._PRODUCTS]
    assert products
    for node in products:
        assert all(alignment._has_aligned_rows(x.meta["val"]) for x in (node, *node.args[-2:]))


def matrices(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


PRODUCTS = {
    "every size": (torch.mm, (5, 7), (7, 3)),
    "transposed": (lambda a, b: a.t() @ b.t(), (7, 5), (3, 7)),
    "linear": (F.linear, (2, 3, 8), (5, 8), (5,)),
    "column bias": (lambda c, a, b: torch.addmm(c, a.t(), b, beta=2), (5, 1), (8, 5), (8, 3)),
    "batches": (lambda c, a, b: torch.baddbmm(c, a, b.mT), (3, 5), (2, 3, 6), (2, 5, 6)),
    "a stride alone": (lambda a, b: a[:, 1:] @ b, (4, 9), (8, 4)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_values_strides_and_gradients_are_eagers(name, device, forced):
    function, *shapes = PRODUCTS[name]
    args = matrices(device, *shapes)
    fast = torch.compile(function, backend="fuser_dsl")
    with observing() as programs:
        actual, expected = gradients(fast, args), gradients(function, args)
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert set(calls_of(programs)) <= {"mm", "addmm", "bmm", "baddbmm"}
    assert_aligned(programs)


def test_infinities_stay_where_they_were(device, forced):
    a, b = torch.ones(7, 5, device=device).t(), torch.ones(7, 3, device=device)
    a[1, 2] = b[3, 0] = torch.inf
    assert_like_eager(lambda a, b: a @ b @ b.t(), a, b, library_calls=["mm", "mm"])


@pytest.mark.gpu
def test_a_large_vocabulary_is_padded_unasked():
    x, w = (torch.randn(n, 1024, device="cuda").div(8).bfloat16() for n in (2048, 5001))
    args = [x.requires_grad_(), w.requires_grad_()]
    with observing() as programs:
        actual = gradients(fuse(lambda x, w: F.linear(x, w)), args)
    expected = gradients(F.linear, args)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.15, check_stride=True)
    assert_aligned(programs)


def loss(x, w, labels, bias=None):
    return F.cross_entropy(F.linear(x, w, bias).flatten(0, 1), labels.flatten())


def test_any_size_stays_right_in_one_graph(device, forced):
    fast = torch.compile(loss, backend="fuser_dsl", dynamic=True)
    with observing() as programs:
        for tokens, width, words in [(3, 6, 13), (5, 8, 16)]:
            labels = torch.randint(words, (2, tokens), device=device)
            args = [*matrices(device, (2, tokens, width), (words, width)), labels]
            args += matrices(device, (words,))
            torch.testing.assert_close(gradients(fast, args), gradients(loss, args))
    assert len(set(programs)) == 2 and set(calls_of(programs)) == {"addmm", "mm"}
    assert_aligned(programs)


def test_logits_are_never_copied(forced):
    fast, args = fuse(loss), (*matrices("cpu", (4, 16, 8), (101, 8)), torch.randint(101, (4, 16)))
    plans = [fast.explain(*args, backward=backward, target="cuda") for backward in (False, True)]
    written = [
        kernel._problem.shape(output.stage)
        for plan in plans
        for kernel in plan.kernels
        for output in kernel._problem.math.outputs
    ]
    large = [shape for shape in written if torch.Size(shape).numel() >= 64 * 101]
    assert [shape[-1] for shape in large] == [104]  # their gradient


def test_a_bias_does_not_keep_a_second_gradient_of_the_logits_alive(forced):
    x, w, bias = matrices("cpu", (4, 64, 8), (1001, 8), (1001,))
    plan = fuse(loss).explain(
        x, w, torch.randint(1001, (4, 64)), bias, backward=True, target="cuda"
    )
    held = peak = 0
    for step in plan.parts[0].host_program.statements:
        if isinstance(step, host.Allocate | host.Free):
            size = prod(step.tensor.shape) * step.tensor.dtype.itemsize
            held += size if isinstance(step, host.Allocate) else -size
            peak = max(peak, held)
    assert 1 < peak / (4 * 64 * 1001 * x.itemsize) < 1.1


def test_other_sums_of_a_padded_operand_are_eagers(device, forced):
    def sums(a, b):
        return a @ b, a.sum(0), a.sum(-1), a.sum((0, 1)), a.sum(0, dtype=torch.float64)

    a, b = torch.randn(5, 7, device=device), torch.randn(7, 3, device=device)
    assert_like_eager(sums, a, b, library_calls=["mm"])


@pytest.mark.parametrize(
    ("where", "dtype", "tokens", "pays"),
    [
        ("cuda", torch.bfloat16, 16384, True),
        ("cuda", torch.bfloat16, 128, False),  # copying the weights would cost more
        ("cuda", torch.float32, 16384, False),
        ("cpu", torch.bfloat16, 16384, False),
    ],
)
def test_what_pays(where, dtype, tokens, pays):
    with FakeTensorMode():
        logits = torch.empty(tokens, 50257, dtype=dtype, device=where)
    assert alignment._pays(logits, logits.numel() * 768, (tokens + 768) * 50257) is pays
