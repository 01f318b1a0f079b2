"""The attention scheduler, and the steps that it is made of."""

from math import inf

import pytest
import torch
from support import engines
from support.attention import Case
from support.engines import SMALL
from support.products import scheduled

from fuser_dsl import FusionDefinition, ScheduleError, fuse, ops, schedule
from fuser_dsl.codegen.targets import cpu_target, cuda_target
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import find
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.lowering import lower, nest


def run(case, args, machine, seed=None, target=SMALL):
    fd = fuse(case.function).definition(*args)
    return engines.run(*scheduled(fd, args, target, seed, "attention"), args, machine)[0]


@pytest.mark.parametrize("seed", range(5))
def test_random_attention_is_right_in_the_emulator(seed):
    case = Case.drawn(seed, 150)
    args = case.arguments(batch=1 + seed % 2)
    case.check(args, run(case, args, "emulator", seed if seed % 3 else None))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_attention_is_right_on_the_gpu(seed):
    case = Case.drawn(seed, 700)
    args = case.arguments()
    case.check(args, run(case, args, "cuda", seed, cuda_target(0)))


@pytest.mark.parametrize("seed", range(10, 14))
def test_random_attention_is_right_on_the_cpu(seed):
    case = Case.drawn(seed, 90, [torch.float32])
    args = case.arguments()
    case.check(args, run(case, args, "cpu", seed, cpu_target()))


def test_scores_pass_through_registers_without_a_race():
    case = Case(20, 40, 64, 1, mask="causal")
    args = case.arguments(batch=1)
    case.check(args, run(case, args, "simulator"))


@pytest.mark.parametrize(
    ("mask", "turns"),
    [("causal", 8), ("tril", 8), ("tril of truths", 8), ("window", 2), ("finite", 32)],
)
def test_tiles_that_a_mask_of_indices_rules_out_are_skipped(mask, turns):
    """For rows 448 to 511, against tiles of 64 keys."""
    case = Case(2048, 2048, heads=1, mask=mask)
    args = case.arguments("meta", batch=1)
    program = lower(
        *scheduled(fuse(case.function).definition(*args), args, SMALL, name="attention")
    )
    (roles,) = engines.statements(program, nest.Roles)
    eighth = Rewriter({program.launches[0].blocks[0]: index.lift(7)})

    def fills(body):
        return sum(
            max(0, eighth(index.sub(s.stop, s.start)).value) * fills(s.body)
            if isinstance(s, nest.For)
            else fills(s.body)
            if isinstance(s, nest.If)
            else isinstance(s, nest.Fill)
            for s in body
        )

    assert fills(roles.producer) == 1 + turns  # the first is for the queries


def weighted_mean(x, v):
    with FusionDefinition() as fd:
        scores, values = (fd.define_tensor(list(y.shape)) for y in (x, v))
        peak = ops.max(scores, [1], keepdim=True)
        total = ops.sum(powers := ops.exp(scores - peak), [1], keepdim=True)
        mean = ops.sum(powers / total * values, [1])
        for y in (peak, total, mean):
            fd.add_output(y)
    schedule.online(peak, total.split(-1, 4), mean, axis=-2)
    return fd, total, mean


@pytest.mark.parametrize("in_step", [False, True])
def test_online_tiles_agree_with_two_passes_on_special_rows(in_step):
    lowest, x, v = torch.finfo(torch.float32).min, torch.randn(6, 10) * 30, torch.randn(6, 10)
    x[0], x[1, :7], x[2], x[3, 5], x[4, 9] = -inf, -inf, lowest, inf, torch.nan
    fd, total, mean = weighted_mean(x, v)
    if in_step:
        schedule.transform_like(total)
        schedule.share_loops([total, mean], 3)
        schedule.inline_at(total, 3, best_effort=True)
    powers = (x - (peak := x.amax(1, keepdim=True))).exp()
    expected = [peak, powers.sum(1, keepdim=True), (x.softmax(1) * v).sum(1)]
    torch.testing.assert_close(fd.execute([x, v]), expected, equal_nan=True)


def test_a_sum_that_is_not_linear_in_the_exponential_is_refused():
    with FusionDefinition() as fd:
        x = fd.define_tensor([16])
        total = ops.sum(powers := ops.exp(x - (peak := ops.max(x, [0]))), [0])
        fd.add_output(entropy := ops.sum(powers * ops.log(powers / total), [0]))
    with pytest.raises(ScheduleError, match="must be a plain sum"):
        schedule.online(peak, total.split(0, 4), entropy, axis=0)
    with pytest.raises(ScheduleError, match="give its outer part as axis"):
        schedule.online(peak, total, entropy)


def test_ragged_tiles_on_the_cpu_keep_masks_off_their_sums():
    case = Case(197, 197, 64, 1, dtype=torch.float32)
    args = case.arguments("meta", batch=1)
    fd = fuse(case.function).definition(*args)
    program = lower(*scheduled(fd, args, cpu_target(), name="attention"))
    sums = [x for x in engines.statements(program, nest.Store) if find("fma", *x.values)]
    assert len(sums) >= 4  # both products, in full tiles of keys and in the last
    assert not any(nest.varies_by_lane(x.guard) for x in sums if len(find("load", *x.values)) == 3)
