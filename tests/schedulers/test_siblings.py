"""Independent work that shares a launch: `_foreach` ops, optimizers, and a query with its key."""

import copy
import math
import re

import pytest
import torch
from support.fuzzing.trials import check, survey

import fuser_dsl
from fuser_dsl import FusionDefinition, ScheduleError, schedule, testing

SHAPES = [(7,), (33, 5), (1,), (300, 64), (4, 3, 5), (9000,)]


def tensors(device, shapes=SHAPES):
    return [torch.randn(shape, device=device) for shape in shapes]


def adam(params, grads, means, squares):
    torch._foreach_lerp_(means, grads, 0.1)
    torch._foreach_mul_(squares, 0.99)
    torch._foreach_addcmul_(squares, grads, grads, 0.01)
    roots = torch._foreach_add(torch._foreach_sqrt(squares), 1e-8)
    torch._foreach_addcdiv_(params, means, roots, -1e-3)


def clip(grads):
    total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    torch._foreach_mul_(grads, (1 / total).clamp(max=1))
    return total


def assert_like_eager(function, args, kernels):
    fused, own = fuser_dsl.fuse(function), copy.deepcopy(args)
    testing.assert_plan(fused, args, kernels=kernels, library_calls=[])
    torch.testing.assert_close(fused(*args), function(*own))
    torch.testing.assert_close(args, own)
    return fused


def test_an_optimizer_step_is_one_kernel(device):
    args = [*(tensors(device) for _ in range(3)), [x.abs() for x in tensors(device)]]
    assert_like_eager(adam, args, kernels=1)


def test_a_state_that_two_results_read_is_overwritten_in_the_same_launch(device):
    def lion(params, grads, means):
        for param, grad, mean in zip(params, grads, means, strict=True):
            param.sub_(mean.lerp(grad, 0.1).sign(), alpha=1e-2)
            mean.lerp_(grad, 0.01)

    args = [tensors(device, [(7,), (33, 5), (9000,)]) for _ in range(3)]
    assert assert_like_eager(lion, args, kernels=1).explain(*args).copies == 0


def test_clipping_is_three_kernels(device):
    plan = assert_like_eager(clip, [tensors(device)], kernels=3).explain(tensors(device))
    assert (
        8 * sum(map(math.prod, SHAPES))
        <= plan.least_bytes
        < plan.bytes_moved
        < 2 * plan.least_bytes
    )


def test_the_code_stands_once_however_many_tensors_there_are():
    fused = fuser_dsl.fuse(lambda xs: torch._foreach_tanh(xs))
    few, many = (
        fused.explain(tensors("cpu", SHAPES * n), target="cuda").kernels[0].code for n in (12, 16)
    )
    assert len(re.findall(r"tanhf?\(", few)) == len(re.findall(r"tanhf?\(", many)) > 0


def test_many_tensors_may_still_change_their_sizes():
    fused = fuser_dsl.fuse(lambda xs: torch._foreach_neg(xs))
    for length in (3, 5, 8):
        xs = tensors("cpu", [(length,)] * 65)
        torch.testing.assert_close(fused(xs), [-x for x in xs])
    assert len(fused._traces) == 2


def test_tensors_with_gaps_or_no_elements_are_left_to_kernels_of_their_own(device):
    def scale(xs):
        torch._foreach_mul_(xs, 3)

    base = torch.ones(8, 8, device=device)
    xs = [*tensors(device), base[:, ::2], torch.ones(0, device=device), *tensors(device)]
    expected = [x * 3 for x in xs]
    fuser_dsl.fuse(scale)(xs)
    torch.testing.assert_close(xs, expected)
    assert base[:, 1::2].eq(1).all()


def test_a_sibling_does_not_overwrite_what_another_has_yet_to_read(device):
    def shift(xs):
        torch._foreach_copy_(xs, [x * 2 for x in (*xs[1:], xs[0])])

    xs = tensors(device, [(5000,)] * 4)
    expected = [x * 2 for x in (*xs[1:], xs[0])]
    fuser_dsl.fuse(shift)(xs)
    torch.testing.assert_close(xs, expected)


def test_a_query_and_its_key_share_a_launch(device):
    def rotated(x, cos):
        x = x * torch.rsqrt((x * x).mean(-1, keepdim=True))
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1)

    def both(packed, cos):
        q, k, _ = packed.unflatten(-1, (7, 64)).split((4, 2, 1), 1)
        return rotated(q, cos), rotated(k, cos)

    assert_like_eager(both, tensors(device, [(500, 7 * 64), (500, 1, 64)]), kernels=1)


def sums_and_a_double():
    with FusionDefinition() as fd:
        for _ in range(2):
            fd.add_output(fuser_dsl.ops.sum(fd.define_tensor([-1]), [0]).named("total"))
        fd.add_output((fd.define_tensor([6, 40]) * 2).named("twice"))
    return fd


@pytest.mark.parametrize("back_end", ["cpu", "simulator", "emulator"])
def test_each_family_is_scheduled_by_hand(back_end):
    def sums(fd):
        total = fd["total"].split(0, 32).outer_split(0, 3)
        total.parallelize(0, "grid_x").parallelize(2, "block_x")

    def double(fd):
        fd["twice"].split(1, 32).parallelize(0, "grid_x").parallelize(2, "block_x")

    schedule.side_by_side(fd := sums_and_a_double(), sums, double)
    check(fd, tensors("cpu", [(1000,), (77,), (6, 40)]), back_end)


def test_every_family_needs_a_schedule():
    with pytest.raises(ScheduleError, match="each of the 2 families"):
        schedule.side_by_side(sums_and_a_double(), lambda fd: None)


@pytest.mark.parametrize(
    ("back_end", "seeds"),
    [("simulator", range(30)), pytest.param("cuda", range(60), marks=pytest.mark.gpu)],
)
def test_random_siblings_are_right(back_end, seeds):
    assert survey(seeds, back_end, "siblings")["siblings"] >= len(seeds) // 8
