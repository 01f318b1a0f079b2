"""Planning is linear in the length of a chain, and so is the work of the kernels that it gives."""

import cProfile
from dataclasses import replace

import pytest
import torch

from benchmarks import chains
from fuser_dsl import FusionDefinition, reference
from fuser_dsl.analysis import inlining
from fuser_dsl.planning import registry, sections
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.segments import Extractor
from fuser_dsl.scheduling import reused_stages
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import Key, Winner

IMAGE = (2048, 2048)


def calls(function):
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())


def growth(step, length, target):
    short, long = (chains.chained(step, n) for n in (length, 10 * length))
    chains.plan(step, chains.chained(step, 1), target)
    fewer = calls(lambda: chains.plan(step, short, target))
    return calls(lambda: chains.plan(step, long, target)) / fewer


@pytest.mark.parametrize(
    ("step", "length", "target"),
    [
        (chains.stencil, 2, "cuda"),
        (chains.smooth_1d, 3, "cpu"),
        (chains.roll, 2, "cpu"),
        (chains.transpose, 20, "cuda"),
        (chains.norm, 3, "cuda"),
    ],
)
def test_ten_times_the_steps_take_at_most_fifteen_times_the_calls(step, length, target):
    assert growth(step, length, target) <= 15


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("step", chains.DEFINED + chains.TRACED)
def test_every_kind_of_chain_is_planned_in_linear_time(step, target):
    assert growth(step, 6, target) <= 15


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("step", [chains.stencil, chains.smooth])
def test_stencils_share_kernels_and_repeat_only_their_halos(step, target):
    kernels = chains.plan(step, chains.chained(step, 8), target, IMAGE).kernels
    assert [kernel.params.stages for kernel in kernels] == ["ttt", "ttt"]
    for kernel in kernels:
        stored = (x for x in kernel.tensors.values() if x.memory_type)
        assert max(x.elements_computed for x in stored) < 2 * IMAGE[0] * IMAGE[1]


def test_rolls_are_cut_before_their_reads_multiply():
    plan = chains.plan(chains.roll, chains.chained(chains.roll, 12), "cpu")
    assert {cut.reason for cut in plan.cuts} == {
        "inlining would compute the same elements too many times"
    }
    for launch in plan.host_program.launches:
        stages = inlining.computed(launch.choice.schedule).stages.values()
        assert sum(len(stage.reads) for stage in stages) <= 2 * sections.MAX_PLACES


@pytest.mark.parametrize("step", [chains.diamond, chains.transpose, chains.regroup])
def test_a_chain_that_repeats_nothing_stays_one_kernel(step):
    assert len(chains.plan(step, chains.chained(step, 60), "cpu").kernels) == 1


def test_a_chain_of_norms_is_cut_where_one_tensor_crosses():
    plan = chains.plan(chains.norm, chains.chained(chains.norm, sections.MAX_REDUCTIONS + 2), "cpu")
    assert len(plan.kernels) == 2
    assert len(plan.cuts) == 1


@pytest.mark.parametrize("step", [chains.smooth, chains.bare_roll])
def test_sections_give_the_values_of_the_whole(step):
    fd, x = chains.chained(step, 6), torch.randn(chains.shape_for(step))
    assert len(fd.explain([x]).kernels) > 1
    torch.testing.assert_close(fd.execute([x])[0], reference.evaluate(fd._math(), [x])[0].float())


def test_a_scheduler_refuses_a_whole_chain_without_inlining_it(monkeypatch):
    math = chains.chained(chains.roll, 12)._math()
    monkeypatch.delattr(inlining, "fold")
    assert "too many times" in registry.schedulers()["pointwise"].why_not(math)


def test_the_two_ends_of_a_roll_are_no_window(define):
    fd = define(lambda x: chains.roll(y := x * x, 0) + y, torch.ones(4, 4))
    assert [(x.places, x.has_window) for x in reused_stages(fd._math())] == [(3, False)]


def test_a_tuned_kernel_may_span_sections(cache):
    fd, x = chains.chained(chains.stencil, 5), torch.empty(chains.MATRIX)
    given = problem_for(fd._math(), [x])
    problem = replace(given, math=Extractor(given).whole().math)
    scheduler = registry.schedulers()["stencil"]
    params = scheduler.suggest(problem)
    steps = scheduler.apply(problem, params).steps
    Store.current().save_winner(
        Winner(Key.of(problem), scheduler.name, "", vars(params), steps, 1, 2, 0.5, True, True)
    )
    assert [(k.scheduler, k.origin) for k in fd.explain([x]).kernels] == [("stencil", "tuned")]


def longest_name(tv):
    return max(map(len, tv.loop_names))


def test_loop_names_stay_short_through_reshapes():
    with FusionDefinition() as fd:
        x = first = chains.shuffle(fd.define_tensor(list(chains.MATRIX)), 0)
        for step in range(30):
            x = chains.shuffle(x, step)
        fd.add_output(x)
    x.merge(0).split(0, 8)
    first.compute_at(x, 1)
    assert longest_name(first) < 200
    assert len(set(first.loop_names)) == len(first.loop_names)


def test_loop_names_stay_short_through_splits_and_merges(define):
    tv = define(lambda x: (x + 1).named("sum"), torch.ones(8))["sum"]
    for _ in range(30):
        tv.split(0, 2).merge(1, 0)
    assert longest_name(tv) < 200
