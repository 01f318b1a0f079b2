"""The assertions that users get must fail when they should; timing must be sound in its method."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fuser_dsl import FuserError, FusionDefinition, InputError, bench, fuse, ops, testing
from fuser_dsl.runtime import binaries, timing


def softmax(x):
    return torch.softmax(x, -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_function_and_its_gradients_match(device, dtype):
    x = torch.randn(5, 33, dtype=dtype, device=device)
    testing.assert_matches(fuse(softmax), [x], grad=True)
    assert not x.requires_grad


def test_a_wrong_value_is_pointed_at(define):
    x = torch.randn(5, 33)
    fd = define(lambda x: x + 1, x)
    testing.assert_matches(fd, [x])
    nudge = torch.zeros(5, 33)
    nudge[4, 32] = 1e-3
    with pytest.raises(AssertionError, match=r"output 0 is wrong in 1 of 165 .* at \[4, 32\]"):
        testing.assert_matches(fd, [x], reference=lambda x: x + 1 + nudge)


def test_a_wrong_gradient_is_caught():
    with pytest.raises(AssertionError, match="the gradient of tensor argument 0 is wrong"):
        testing.assert_matches(lambda x: x + x.detach(), [torch.ones(3)], lambda x: 2 * x, True)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: torch.compile(f, backend="fuser_dsl"), lambda f: partial(fuse(f))],
    ids=["compiled", "inside a function"],
)
def test_a_wrong_kernel_is_not_its_own_reference(wrap, cache, monkeypatch):
    load = binaries.load

    def faulty(program):
        def entry(x, y):
            load(program)(x, y)
            y.detach().add_(y.dtype is torch.float32)

        return entry

    monkeypatch.setattr(binaries, "load", faulty)
    with pytest.raises(AssertionError, match="output 0 is wrong in 3 of 3"):
        testing.assert_matches(wrap(lambda x: x * 3), [torch.ones(3)])


def test_a_result_that_cannot_be_compared_is_refused():
    with pytest.raises(InputError, match="returns a SimpleNamespace, which cannot be compared"):
        testing.assert_matches(lambda x: SimpleNamespace(y=x), [torch.ones(3)])


def test_updates_and_random_numbers_are_checked_on_copies():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x + ops.uniform(0.0, 1.0, x.shape()), x)
    ones, state = torch.ones(8), torch.get_rng_state()
    testing.assert_matches(fd, [ones])
    with pytest.raises(AssertionError, match="tensor argument 0 after the call is wrong"):
        testing.assert_matches(fd, [ones], reference=lambda x: [])
    assert torch.equal(ones, torch.ones(8))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("actual", "exact", "fault"),
    [
        ([1.0, torch.nan, torch.inf], [1.0, torch.nan, torch.inf], None),
        ([1.0, torch.nan], [1.0, 2.0], "it is nan, but should be 2.0"),
        ([1.0, torch.inf], [1.0, -torch.inf], "it is inf, but should be -inf"),
        ([0.0, 0.0], [1e-20, 2e-20], "wrong in 2 of 2"),
        ([1.0, 1.1, 1e30], [1.0, 1.0, 1e30], "wrong in 1 of 3"),
        ([1.0], [[1.0]], "has shape (1,), but should have (1, 1)"),
    ],
)
def test_mismatch(actual, exact, fault):
    found = testing.mismatch([torch.tensor(actual)], [torch.tensor(exact, dtype=torch.float64)])
    assert found is None if fault is None else fault in found


def test_a_plan_that_differs_is_shown():
    fused, x = fuse(lambda x: (x @ x).tanh()), torch.ones(4, 4)
    calls = testing.assert_plan(fused, [x], kernels=1, target="cuda").library_calls
    assert len(calls) == 1
    with pytest.raises(AssertionError, match="Expected 2 kernels, but the plan has 1"):
        testing.assert_plan(fused, [x], kernels=2)
    with pytest.raises(AssertionError, match=r"Expected the library calls \[\]"):
        testing.assert_plan(fused, [x], library_calls=[])


def test_an_isolated_cache_is_empty_even_for_a_warm_fusion(define):
    x, outside = torch.ones(8), os.environ["FUSER_DSL_CACHE"]
    fd = define(lambda x: x + 1, x)
    fd.execute([x])
    refusal = pytest.raises(AssertionError, match="Expected no compiles, but there was 1")
    with testing.isolated_cache() as directory, refusal, testing.no_compiles():
        fd.execute([x])
    assert not directory.exists()
    assert os.environ["FUSER_DSL_CACHE"] == outside
    with testing.no_compiles():
        fd.execute([x])


def test_bench_checks_and_then_times(define, device):
    x = torch.randn(16, 64, device=device)
    fd = define(lambda x: x + 1, x)
    timings = bench({"mine": fd, "eager": lambda x: x + 1}, [x])
    assert list(timings) == ["mine", "eager"]
    assert all(t.seconds > 0 and t.spread >= 0 and t.share_of_limit > 0 for t in timings.values())
    with pytest.raises(FuserError, match="'eager' does not match the math of 'mine'"):
        bench({"mine": fd, "eager": lambda x: x + 2}, [x])


def test_rivals_take_turns():
    order = []
    samplers = [lambda n=n: order.append(n) or n + 1.0 for n in range(3)]
    assert [t.seconds for t in timing.interleaved(samplers, rounds=2)] == [1, 2, 3]
    assert order == [0, 1, 2, 1, 2, 0]


def test_a_replica_keeps_the_layout(device):
    base = torch.randn(8, 16, device=device)
    for x in (base.t(), base[1:, 1::2], base[0].expand(3, 16), base[:0], base[2, 3]):
        copy = timing.replica(x)
        assert torch.equal(copy, x)
        assert (copy.stride(), copy.data_ptr() % 16) == (x.stride(), x.data_ptr() % 16)
        assert copy.untyped_storage().data_ptr() != base.untyped_storage().data_ptr()


@pytest.mark.gpu
def test_inputs_rotate_through_more_than_any_cache():
    x = torch.ones(1 << 22, device="cuda")
    assert len(timing.rotation([x])) * x.nbytes >= timing.ROTATED_BYTES
