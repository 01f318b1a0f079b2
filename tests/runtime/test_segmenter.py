"""How fusions are cut. Stand-in schedulers fix what is accepted, whatever the real ones learn."""

import random
import zlib
from dataclasses import dataclass

import pytest
import torch

from fuser_dsl import DataType, FusionDefinition, ScheduleError, ops, reference
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning import host, registry
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.segmenter import Segmenter
from fuser_dsl.runtime import binaries


@dataclass(frozen=True)
class NoParams:
    pass


class StandIn:
    name, priority = "stand_in", 0

    def __init__(self, why_not):
        self.rule, self.stages_shown = why_not, 0

    def why_not(self, math):
        self.stages_shown += len(math.stages)
        return self.rule(math)

    def why_not_for(self, problem):
        return None

    def suggest(self, problem):
        return NoParams()

    def apply(self, problem, params):
        return Schedule.initial(problem.math)


def reductions(math):
    return [stage for stage in math.stages.values() if stage.reduction]


def one_reduction(math):
    return "it has two reductions" if len(reductions(math)) > 1 else None


def nothing_after_a_reduction(math):
    read = any(math.consumers[n] for n, stage in math.stages.items() if stage.reduction)
    return "a reduction is read" if read else one_reduction(math)


@pytest.fixture
def accepting(monkeypatch):
    def install(why_not):
        scheduler = StandIn(why_not)
        monkeypatch.setattr(registry, "schedulers", lambda: {scheduler.name: scheduler})
        return scheduler

    return install


@pytest.fixture
def plan_of(define):
    return lambda function, *args: define(function, *args).explain(list(args))


def across(x, axis):
    return ops.sum(x, [axis], keepdim=True)


def test_a_cut_falls_on_the_smallest_tensor_and_says_why(accepting, plan_of):
    accepting(one_reduction)
    plan = plan_of(lambda x: ops.sum(x * across(x * x, 0), [1]), torch.ones(12, 16))
    assert len(plan.kernels) == 2
    (cut,) = plan.cuts
    assert cut.bytes == 16 * 4
    assert "stand_in: it has two reductions" in cut.reason
    assert f"# cut at {cut.tensor} (64 bytes)" in str(plan)


def test_a_widening_cast_is_made_again_and_a_narrowing_one_is_stored(accepting, plan_of):
    accepting(lambda math: "too much" if len(math.outputs) > 2 else one_reduction(math))

    def both_sums(x, y, z):
        narrow = ops.cast(x * y + z, DataType.BFloat16).named("narrow")
        wide = ops.cast(narrow, DataType.Float)
        return ops.sum(wide, [0]), ops.sum(wide, [1])

    plan = plan_of(both_sums, *[torch.ones(12, 16)] * 3)
    assert [cut.tensor for cut in plan.cuts] == ["narrow"]


def test_a_tensor_is_computed_again_where_that_reads_less(accepting, plan_of):
    accepting(nothing_after_a_reduction)

    def normalised(x):
        exponentials = ops.exp(x)
        return exponentials / across(exponentials, 1)

    plan = plan_of(normalised, torch.ones(8, 16))
    assert len(plan.kernels) == 2
    assert [cut.bytes for cut in plan.cuts] == [8 * 4]


def test_a_whole_is_found_though_its_parts_are_refused(accepting, plan_of):
    accepting(lambda math: "two is unlucky" if len(reductions(math)) == 2 else None)

    def three_sums(x, y):
        for _ in range(3):
            x = x - across(x, 1)
        return ops.matmul(x, y)

    plan = plan_of(three_sums, torch.ones(8, 16), torch.ones(16, 4))
    assert (len(plan.kernels), plan.library_calls) == (1, ["matmul"])
    assert plan.cuts[0].reason == "the library call matmul reads it"


def test_kernels_on_both_sides_of_a_library_call_stay_apart(accepting, plan_of):
    accepting(lambda math: None)

    def residual(x, y):
        h = ops.tanh(x * y + 1)
        return ops.matmul(h, y) + h

    plan = plan_of(residual, torch.ones(8, 8), torch.ones(8, 8))
    assert len(plan.kernels) == 2
    assert "the library call matmul must run between them" in [cut.reason for cut in plan.cuts]


def test_intermediates_are_freed_after_their_last_use(accepting, plan_of):
    accepting(lambda math: None)

    def layers(x, y):
        for _ in range(6):
            x = ops.tanh(ops.matmul(x, y))
        return x

    live, most = 0, 0
    for statement in plan_of(layers, torch.ones(8, 8), torch.ones(8, 8)).host_program.body:
        live += isinstance(statement, host.Allocate | host.Call) - isinstance(statement, host.Free)
        most = max(most, live)
    assert (most, live) == (2, 1)


def test_a_segment_has_one_digest_wherever_it_comes_from(accepting, plan_of):
    accepting(lambda math: None)

    def tail(h):
        return ops.sum(ops.tanh(h), [1])

    def buried(x, y, z):
        ops.exp(y)
        return tail(ops.matmul(ops.reshape(x, [-1, x.size(2)]), z))

    alone = plan_of(tail, torch.ones(6, 5))
    inside = plan_of(buried, torch.ones(2, 3, 4), torch.ones(7), torch.ones(4, 5))
    digests = [plan.host_program.launches[0].problem.math.digest for plan in (alone, inside)]
    assert digests[0] == digests[1]


def test_a_segment_renumbers_each_size_and_read_once(accepting, define):
    """Its expressions collapse, onto reads and sizes, once the sizes it cannot bind are known."""
    accepting(lambda math: None)

    def joined(x, y, z):
        ops.exp(x)
        return ops.cat([ops.exp(z), ops.full([y.size(0), z.size(1)], 1.0, DataType.Float)], 0)

    args = [torch.ones(2, 3), torch.ones(0), torch.zeros(4, 5)]
    assert torch.equal(define(joined, *args).execute(args)[0], torch.ones(4, 5))


def test_what_a_scheduler_accepts_and_then_cannot_schedule_is_cut(accepting, plan_of):
    def apply(problem, params):
        if reason := one_reduction(problem.math):
            raise ScheduleError(f"It turns out that {reason}.\nThe loops are these.")
        return Schedule.initial(problem.math)

    accepting(lambda math: None).apply = apply
    plan = plan_of(lambda x: ops.sum(x * across(x * x, 0), [1]), torch.ones(8, 16))
    assert len(plan.kernels) == 2
    assert plan.cuts[0].reason.endswith("(stand_in: It turns out that it has two reductions)")


def test_a_failure_is_not_met_again_for_each_stage_that_could_be_left_out(accepting, plan_of):
    failures = []

    def apply(problem, params):
        if len(problem.math.outputs) > 6:
            failures.append(problem)
            raise ScheduleError("It has too many outputs.")
        return Schedule.initial(problem.math)

    accepting(lambda math: None).apply = apply
    plan = plan_of(lambda x: [x := ops.sin(x) for _ in range(24)], torch.ones(8))
    assert len(failures) <= 12 and len(plan.kernels) <= 8


def test_views_share_the_one_tensor_behind_them(accepting, plan_of):
    accepting(lambda math: None)
    plan = plan_of(lambda x: (ops.permute(y := x + 1, [1, 0]), y[1:]), torch.ones(8, 16))
    assert [len(launch.outputs) for launch in plan.host_program.launches] == [1]


def test_segment_set_forces_a_cut(accepting, plan_of):
    accepting(lambda math: None)
    plan = plan_of(lambda x: x + ops.segment_set(ops.exp(x)).named("here"), torch.ones(8))
    assert len(plan.kernels) == 2
    assert [(cut.tensor, "segment_set" in cut.reason) for cut in plan.cuts] == [("here", True)]


def test_a_stage_that_nobody_accepts_is_named(accepting, plan_of):
    accepting(lambda math: "no reductions" if reductions(math) else None)
    with pytest.raises(ScheduleError, match=r"total \(sum\).*stand_in: no reductions"):
        plan_of(lambda x: ops.sum(x + 1, [1]).named("total") * 2, torch.ones(4, 4))


def alternating(x, length):
    for step in range(length // 5):
        x = ops.tanh(x - across(x, step % 2))
    return x


def one_way_then_the_other(x, length):
    for _ in range(length // 5):
        x = ops.tanh(x - across(x, 1))
    return ops.sum(x, [0])


def one_axis(math):
    kept = {stage.shape for stage in reductions(math)}
    return "the axes differ" if len(kept) > 1 else None


@pytest.mark.parametrize("chain", [alternating, one_way_then_the_other])
def test_schedulers_are_shown_few_stages_of_a_long_chain(accepting, define, chain):
    shown = []
    for length in (200, 2000):
        scheduler, x = accepting(one_axis), torch.ones(4, 8)
        fd = define(lambda x, length=length: chain(x, length), x)
        Segmenter(problem_for(fd._math(), [x])).parts()
        shown.append(scheduler.stages_shown)
    assert shown[1] <= 15 * shown[0]


def test_a_sum_of_very_many_tensors_is_cut_to_fit_the_parameters(accepting):
    accepting(lambda math: None)
    with FusionDefinition() as fd:
        fd.add_output(sum(fd.define_tensor([-1]) for _ in range(500)))
    parts = Segmenter(problem_for(fd._math(), [torch.ones(4)] * 500)).parts()
    assert len(parts) == 2


def random_graph(rng, x, y):
    """Ops on square tensors, so that any two fit."""
    values = [x, y]
    makers = [
        lambda a, b: a + b,
        lambda a, b: ops.tanh(a * b),
        lambda a, b: a - across(b, rng.randrange(2)) / 4,
        lambda a, b: a + ops.var_mean(b, [rng.randrange(2)], 0)[rng.randrange(2)],
        lambda a, b: ops.permute(a, [1, 0]),
        lambda a, b: ops.reshape(ops.reshape(a, [2, 8]), [4, 4]),
        lambda a, b: ops.expand(a[1:2], [4, 4]),
        lambda a, b: ops.cat([a[:, :1], b[:, 1:]], 1),
        lambda a, b: ops.cast(ops.cast(a > b, DataType.Half), DataType.Double),
        lambda a, b: ops.stride_order(a, [0, 1]),
        lambda a, b: ops.full([4, 4], 0.5, DataType.Double),
        lambda a, b: ops.matmul(a, b) / 4,
    ]
    for _ in range(rng.randrange(1, 16)):
        values.append(rng.choice(makers)(rng.choice(values[-3:]), rng.choice(values)))
    return [values[-1], *rng.choices(values, k=rng.randrange(3))]


@pytest.fixture
def interpreted(monkeypatch):
    """Runs each kernel op by op in PyTorch, checking that its inputs lie as was planned."""
    launches = {}
    original = host.Launch.__init__

    def remember(launch, *args):
        original(launch, *args)
        launches[launch.variant.program] = launch.problem

    def load(program):
        problem = launches[program]

        def kernel(*tensors):
            inputs = list(tensors[: len(program.inputs)])
            assert problem_for(problem.math, inputs, "cpu").layouts == problem.layouts
            results = reference.evaluate(problem.math, inputs, float64=False)
            by_tensor = dict(zip(problem.math.outputs, results, strict=True))
            for output, tensor in zip(program.outputs, tensors[len(inputs) :], strict=False):
                tensor.copy_(by_tensor[output.tensor])

        return kernel

    monkeypatch.setattr(host.Launch, "__init__", remember)
    monkeypatch.setattr(binaries, "load", load)


@pytest.mark.parametrize("seed", range(60))
def test_any_graph_runs_whatever_the_schedulers_refuse(accepting, interpreted, seed):
    def capricious(math):
        computed = [stage for stage in math.stages.values() if not stage.is_input]
        lucky = zlib.crc32(f"{seed}{math.digest}".encode()) % 4 <= seed % 3
        return None if len(computed) == 1 or lucky else "not today"

    accepting(capricious)
    x, y = torch.randn(2, 4, 4, dtype=torch.float64)
    args = [x, y.t() if seed % 2 else y]
    with FusionDefinition() as fd:
        inputs = [fd.define_tensor([4, 4], dtype=DataType.Double) for _ in args]
        for output in random_graph(random.Random(seed), *inputs):
            fd.add_output(output)
    torch.testing.assert_close(fd.execute(args), reference.evaluate(fd._math(), args))
