"""Wide accesses to rows that begin at any address."""

import pytest
import torch
from support import engines

from fuser_dsl import FusionDefinition, fuse, lowering, ops, schedule, testing
from fuser_dsl.ir.problem import H100
from fuser_dsl.lowering import nest
from fuser_dsl.planning.registry import first_to_accept
from fuser_dsl.runtime import generalisation
from fuser_dsl.tuning.workloads import WORKLOADS

MACHINES = ["cpu", "simulator", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def scaled_softmax(memory="local", caches_weights=False):
    with FusionDefinition() as fd:
        x, weights = fd.define_tensor([-1, -1], name="x"), fd.define_tensor([-1], name="weights")
        raised = ops.exp(x - ops.max(x, [1], keepdim=True)) * weights
        fd.add_output(y := (raised / ops.sum(raised, [1], keepdim=True)).named("y"))
    schedule.compute_inline(fd.intermediates())
    x.cache_after().set_memory_type(memory)
    if caches_weights:
        weights.cache_after().set_memory_type("local")
    y.split(1, 4).split(1, 8)
    for axis, kind in enumerate(["grid_x", "unroll", "block_x", "vectorize"]):
        y.parallelize(axis, kind)
    schedule.transform_like(y)
    schedule.parallelize_like(y)
    schedule.inline_at(y, 1, best_effort=True)
    schedule.align_vectors()
    return fd


def expected(x, weights):
    return (x + weights.log()).softmax(1)


def widest(program):
    """The most elements that one access moves, for each input and then each output."""
    stores = engines.statements(program, nest.Store)
    accesses = [x.value for x in nest.loads(stores)] + [(x.buffers[0], x.width) for x in stores]
    in_order = sorted(accesses, key=lambda access: access[1])
    return [dict(in_order)[x] for x in (*program.inputs, *(out.buffer for out in program.outputs))]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("rows", "width", "memory"),
    [(4, 61, "local"), (5, 63, "shared"), (3, 30, "local"), (7, 1, "local"), (2, 3, "shared")],
)
def test_no_row_sees_its_neighbours(machine, rows, width, memory):
    x, weights = torch.randn(rows, width), torch.rand(width) + 0.5
    x[1] = torch.nan
    (y,) = engines.execute(scaled_softmax(memory), [x, weights], machine)
    torch.testing.assert_close(y, expected(x, weights), equal_nan=True)


def test_rows_are_wide_and_what_they_all_share_is_not():
    program, _ = engines.lowered(scaled_softmax(), [torch.randn(5, 61), torch.rand(61)])
    assert widest(program) == [4, 1, 4]


@pytest.mark.parametrize("machine", MACHINES[1:])
def test_rows_with_gaps_between_them(machine):
    x, weights = torch.full((6, 71), torch.nan)[:, :63].normal_(), torch.rand(63) + 0.5
    (y,) = engines.execute(scaled_softmax(), [x, weights], machine)
    torch.testing.assert_close(y, expected(x, weights))


@pytest.mark.parametrize(
    ("x", "caches_weights"),
    [(torch.ones(5, 64), False), (torch.ones(5, 61), True)],
    ids=["aligned already", "a stage lacks the rows"],
)
def test_it_changes_nothing_where_it_cannot_help(x, caches_weights):
    fd, args = scaled_softmax(caches_weights=caches_weights), [x, torch.rand(x.shape[1])]
    asked, _ = engines.lowered(fd, args)
    fd.undo()
    assert asked.digest == engines.lowered(fd, args)[0].digest


def test_the_step_is_written_out():
    plan = scaled_softmax().explain([torch.ones(5, 61), torch.ones(61)], target="cuda")
    assert "fd.sched.align_vectors()" in plan.kernels[0].schedule_source


@pytest.mark.parametrize("machine", MACHINES[1:])
@pytest.mark.parametrize("workload", ["softmax", "layer_norm", "add_rms_norm", "softmax_backward"])
def test_the_heuristic_takes_odd_rows_in_vectors(machine, workload):
    workload = WORKLOADS[workload]
    args = workload.make_inputs((5, 2051), torch.bfloat16, "cpu")
    problem = fuse(workload.function).definition(*args)._problem(args, H100)
    chosen = first_to_accept(problem)
    made = chosen.apply(problem, chosen.suggest(problem))
    program = lowering.lower(made, problem)
    assert widest(program)[0] == widest(program)[-1] == 4
    wanted = workload.function(*args)
    wanted = list(wanted) if isinstance(wanted, tuple) else [wanted]
    torch.testing.assert_close(
        engines.run(made, problem, args, machine), wanted, rtol=0.02, atol=0.01
    )


def planned(function, *args):
    (kernel,) = fuse(function).explain(*args, target="cuda").kernels
    return kernel._launch


@pytest.mark.parametrize("rows", [(2, 4), (3, 6), (1, 6), (6, 1), (2, 8, 5), (2, 3, 1), (8, 512)])
@pytest.mark.parametrize("width", [2001, 50257])
def test_rows_may_have_any_axes(rows, width):
    launch = planned(lambda x: x.softmax(-1), torch.empty(*rows, width, device="meta"))
    assert widest(lowering.lower(launch.choice.schedule, launch.problem)) == [4, 4]


@pytest.mark.parametrize("machine", MACHINES[1:])
def test_a_batch_of_sequences(machine):
    x = torch.randn(2, 4, 1501)
    launch = planned(lambda x: x.softmax(-1), x)
    (y,) = engines.run(launch.choice.schedule, launch.problem, [x], machine)
    torch.testing.assert_close(y, x.softmax(-1))


def test_rows_that_lie_unlike_the_outputs_are_not_taken_in_vectors():
    table, places = torch.empty(9, 2001), torch.zeros(5, dtype=torch.int64)
    assert planned(lambda x: x.softmax(-1), table[0].expand(5, -1)).choice.params.vector == 1
    assert planned(lambda x, i: x[i].softmax(-1), table, places).choice.params.vector == 1


@testing.isolated_cache()
def test_shapes_that_differ_in_both_sizes_share_a_kernel():
    fd, found = fuse(lambda x: x.softmax(-1)).definition(torch.empty(5, 2001)), []
    for n in range(10):
        launch = fd.explain([torch.empty(5 + n, 2001 + 2 * n)], target="cuda").kernels[0]._launch
        found.append(generalisation.shared(launch.problem, launch.choice, launch.scheduler))
    assert found[-1] is found[-2] and widest(found[-1].program) == [4, 4]
