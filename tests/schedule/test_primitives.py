"""What each primitive does to the loops, and what it says when it refuses."""

import json
from textwrap import dedent

import pytest
import torch
from support.fuzzing.trials import execute

from fuser_dsl import FusionDefinition, MemoryType, ScheduleError, ops, primitives, schedule
from fuser_dsl.display.loops import loop_nest
from fuser_dsl.ir.schedule import Step


def centred():
    """y = e - sum(e) along rows, where e = exp(x), on 6 x 20."""
    with FusionDefinition() as fd:
        x = fd.define_tensor([6, 20]).named("x")
        e = ops.exp(x).named("e")
        total = ops.sum(e, [1], keepdim=True).named("total")
        fd.add_output((e - total).named("y"))
    return fd


def chain():
    with FusionDefinition() as fd:
        x = fd.define_tensor([6, 20]).named("x")
        fd.add_output(ops.neg(ops.exp(x).named("e")).named("y"))
    return fd


def assert_loops(fd, expected):
    assert fd.loop_nest() == dedent(expected).strip()


def test_split_merge_and_reorder():
    fd = chain()
    fd["e"].compute_inline()
    fd["y"].split(1, 8).split("i0", 4, inner_split=False).merge(1, 2).reorder({-1: 0})
    assert_loops(
        fd,
        """
        for i1.inner in 8:
          for i0.outer in 4:
            for i0.inner*i1.outer in 6:
              y = f(x)
        """,
    )


def test_compute_at_replays_the_consumers_loops():
    fd = chain()
    fd["y"].tile({0: 2, 1: 8})
    fd["e"].compute_at(fd["y"], "i1.outer")
    assert_loops(
        fd,
        """
        for i0.outer in 3:
          for i1.outer in 3:
            allocate e
            for i0.inner in 2:
              for i1.inner in 8:
                e = exp(x)
            for i0.inner in 2:
              for i1.inner in 8:
                y = neg(e)
        """,
    )


def test_compute_at_keeps_the_producers_own_vectors(back_end):
    fd = chain()
    fd["e"].split(1, 4).parallelize(-1, "vectorize")
    fd["e"].compute_at(fd["y"].tile({0: 2, 1: 8}), 2)
    assert "in 4:  # vectorize" in fd.loop_nest()
    x = torch.randn(6, 20)
    torch.testing.assert_close(execute(fd, [x], back_end)[0], -x.exp())


def test_nvfusers_keywords_and_single_arguments_work():
    fd = centred()
    fd["total"].set_allocation_domain(new_allocation_domain=[0, 1], new_contiguity=True)
    fd["y"].reorder(old2new={0: 1}).merge(axis_o=0, axis_i=1).parallelize(0, "grid_x")
    schedule.parallelize_like(fd["y"], selected_parallel_types="grid_x")
    schedule.compute_inline(fd["e"])
    assert fd["y"].loop_names == ("i1*i0",)
    assert "allocate e" not in fd.loop_nest()


@pytest.mark.parametrize(("columns", "streamed"), [(40, True), (41, False)])
def test_only_aligned_vectors_bypass_the_cache(columns, streamed):
    with FusionDefinition() as fd:
        fd.add_output(y := ops.neg(fd.define_tensor([-1, -1])))
    y.split(1, 16).parallelize(0, "grid_x").parallelize(2, "vectorize").bypass_cache()
    x = torch.randn(5, columns)
    assert torch.equal(fd.execute([x])[0], -x)
    assert ("stream16" in str(fd.explain([x]).kernels[0].tir)) == streamed


def test_inline_most_keeps_a_row_that_two_passes_need():
    fd = centred()
    schedule.inline_most(fd.tensors())
    report = fd.explain([torch.empty(6, 20)]).kernels[0].tensors
    assert report["e"].storage_shape == (20,)
    assert report["total"].storage_shape == ()


def test_compute_with_fills_a_buffer_in_its_first_consumers_loop():
    fd = centred()
    fd["e"].compute_at(fd["y"], 1).compute_with(2)
    assert fd.loop_nest().count("for ") == 3
    x = torch.randn(6, 20)
    torch.testing.assert_close(fd.execute([x])[0], x.exp() - x.exp().sum(1, keepdim=True))


def test_the_deepest_position_does_not_repeat_a_reduction():
    fd = centred()
    fd["total"].compute_at(fd["y"], -1)
    assert fd.explain([torch.empty(6, 20)]).kernels[0].tensors["total"].elements_computed == 6


def test_moving_a_producer_out_leaves_those_between_where_they_were():
    fd = chain()
    cache = fd["x"].cache_after()
    fd["e"].compute_at(fd["y"], 2)
    cache.compute_at(fd["y"], 1)
    report = fd.explain([torch.empty(6, 20)]).kernels[0].tensors
    assert (report["x.cache"].storage_shape, report["e"].storage_shape) == ((20,), ())


@pytest.mark.parametrize(
    ("kind", "memory"),
    [("unroll", MemoryType.local), ("block_x", MemoryType.shared), ("grid_y", MemoryType.global_)],
)
def test_memory_is_promoted_as_far_as_readers_need(kind, memory, back_end):
    fd = chain()
    fd["e"].compute_at(fd["y"], 1).parallelize(1, kind)
    x = torch.randn(6, 20)
    assert fd.explain([x], target="cuda").kernels[0].tensors["e"].memory_type is memory
    torch.testing.assert_close(execute(fd, [x], back_end)[0], -x.exp())


@pytest.mark.parametrize("op", ["reshape", "permute", "slice", "pad", "broadcast"])
@pytest.mark.parametrize("reference", ["before", "after"])
def test_transforms_propagate_both_ways_across_shape_ops(op, reference, back_end):
    x = torch.randn(6, 20)
    ours, theirs = {
        "reshape": (lambda t: ops.reshape(t, [6, 4, 5]), lambda t: t.view(6, 4, 5)),
        "permute": (lambda t: ops.permute(t, [1, 0]), lambda t: t.t()),
        "slice": (lambda t: t[1:5, 3:], lambda t: t[1:5, 3:]),
        "pad": (
            lambda t: ops.pad(t, [1, 2, 2, 1]),
            lambda t: torch.constant_pad_nd(t, [1, 2, 2, 1]),
        ),
        "broadcast": (lambda t: ops.broadcast(t, [False, False, True]), lambda t: t[..., None]),
    }[op]
    with FusionDefinition() as fd:
        before = ops.exp(fd.define_tensor([6, 20])).named("before")
        fd.add_output(ops.neg(ours(before)).named("after"))
    fd[reference].split(0, 4).parallelize(1, "block_x")
    schedule.transform_like(fd[reference])
    schedule.parallelize_like(fd[reference])
    schedule.inline_most()
    for name in ("before", "after"):
        kinds = [fd[name].axis(n).get_parallel_type().name for n in fd[name].loop_names]
        assert kinds.count("block_x") == 1
    torch.testing.assert_close(execute(fd, [x], back_end)[0], -theirs(x.exp()))


def test_bounded_propagation_stops_at_its_boundary():
    with FusionDefinition() as fd:
        t = fd.define_tensor([8])
        for name in "abcde":
            t = ops.exp(t).named(name)
        fd.add_output(t)
    fd["c"].split(0, 2)
    schedule.bounded_transform_both(fd["c"], -1, [fd["a"]], [fd["e"]])
    assert [len(fd[name].loop_names) for name in "abcde"] == [1, 2, 2, 2, 1]


def test_online_takes_one_pass_and_keeps_masked_rows_right(back_end):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        top = ops.max(x, [1], keepdim=True)
        e = ops.exp(x - top)
        total = ops.sum(e, [1], keepdim=True)
        fd.add_output(e / total)
    schedule.online(top, total)
    total.split(1, 2).rfactor([2])
    assert "max=" not in fd.loop_nest()
    inf = float("inf")
    x = torch.tensor([[-inf, -inf, 0, 0], [-inf] * 4, [1, 90, -90, 3], [0, inf, 1, 2]])
    torch.testing.assert_close(execute(fd, [x], back_end)[0], x.softmax(1), equal_nan=True)


def bound_twice(fd):
    fd["y"].parallelize(0, "block_x")
    return lambda: fd["y"].parallelize(1, "block_x")


def split_shared(fd):
    fd["e"].compute_at(fd["y"], 1)
    return lambda: fd["y"].split(0, 2)


def pipelined_work(fd):
    fd["e"].compute_at(fd["y"], 1)
    return lambda: fd["e"].circular_buffer(2)


def undone(fd):
    cache = fd["x"].cache_after()
    fd.undo()
    return lambda: cache.split(0, 2)


REFUSALS = [
    (
        lambda fd: lambda: fd["y"].split(2, 4),
        r"y.split\(2, 4\): y has no axis 2. Its loops are 0 \('i0'\)",
    ),
    (lambda fd: lambda: fd["y"].split(0, 0), "the factor must be an integer from 1"),
    (lambda fd: lambda: fd["y"].split(0, 2.5), "not 2.5"),
    (lambda fd: lambda: fd["total"].merge(0), "one is a reduction and the other is not"),
    (lambda fd: lambda: fd["y"].reorder([0, 0]), "only once"),
    (lambda fd: lambda: fd["y"].rfactor([1]), "y is not a reduction. The reductions are total"),
    (
        lambda fd: lambda: fd["total"].rfactor([0]),
        r"'i0' is not a reduction. Choose from 1 \('r1'\)",
    ),
    (lambda fd: lambda: fd["total"].rfactor([1]), "leaves at least one"),
    (lambda fd: lambda: fd["y"].parallelize(0, "threads"), "Choose from serial, grid_x"),
    (lambda fd: lambda: fd["x"].compute_at(fd["y"], 1), r"is an input.*cache_after\(\)"),
    (lambda fd: lambda: fd["y"].compute_at(fd["e"], 1), "e does not depend on y"),
    (lambda fd: lambda: fd["total"].compute_inline(), "cannot be inlined"),
    (lambda fd: lambda: fd["y"].set_memory_type("shared"), r"is an output.*cache_before\(\)"),
    (lambda fd: lambda: fd["e"].circular_buffer(2), "compute_at first"),
    (lambda fd: lambda: schedule.online(fd["e"], fd["total"]), r"must be max\(x\) and sum"),
    (bound_twice, "two loops bound to block_x, 'i0' and 'i1'"),
    (split_shared, r"loop 'i0' \(axis 0\) of y is shared with"),
    (pipelined_work, "only a plain copy"),
    (undone, "the step that made it was undone"),
]


@pytest.mark.parametrize(("prepare", "message"), REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(prepare, message):
    fd = centred()
    call, before = prepare(fd), fd.loop_nest()
    with pytest.raises(ScheduleError, match=message):
        call()
    assert fd.loop_nest() == before


def test_a_bad_compute_at_lists_calls_that_work():
    fd = centred()
    with pytest.raises(ScheduleError, match=r"e.compute_at\(total, 2\): y would read") as refusal:
        fd["e"].compute_at(fd["total"], 2)
    calls = [line.strip() for line in str(refusal.value).splitlines()[1:]]
    assert "fd['e'].compute_at(fd['y'], 1)" in calls
    for call in calls:
        exec(call, {"fd": fd.copy()})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda fd: fd["y"].parallelize(1, "block_x"), "extent is 4096, where the limit is 1024"),
        (
            lambda fd: fd["y"].split(1, 64).parallelize(0, "block_y").parallelize(2, "block_x"),
            "4096 threads",
        ),
        (
            lambda fd: fd["y"].parallelize(0, "unroll").parallelize(1, "unroll"),
            "4096 unrolled copies",
        ),
        (lambda fd: fd["e"].set_memory_type("shared"), r"1048576 bytes of shared memory \(e: "),
        (
            lambda fd: fd["e"].set_memory_type("local").parallelize(0, "block_x"),
            "y reads it across its loop 'i0'",
        ),
    ],
)
def test_what_the_gpu_cannot_hold_is_refused_before_compiling(steps, message):
    with FusionDefinition() as fd:
        fd.add_output(ops.neg(ops.exp(fd.define_tensor([-1, -1])).named("e")).named("y"))
    steps(fd)
    with pytest.raises(ScheduleError, match=message):
        fd.explain([torch.empty(64, 4096, device="meta")], target="cuda")


def test_steps_survive_json_and_a_malformed_one_is_refused():
    fd = centred()
    fd["total"].split(1, 8).rfactor([1]).named("parts").parallelize(2, "vectorize")
    fd["e"].compute_at(fd["y"], 1)
    made = fd._history.schedule
    stored = json.loads(json.dumps([[step.primitive, step.arguments] for step in made.steps]))
    assert loop_nest(primitives.replay(made.original, [Step(*s) for s in stored])) == fd.loop_nest()
    with pytest.raises(ScheduleError, match="Step 1 of the schedule, split, does not apply"):
        primitives.replay(made.original, [Step("split", {"stage": 99})])


def test_names_stay_text_in_the_schedules_source():
    fd = chain()
    fd["e"].named("'); import os #").split(0, 2)
    kernel = fd.explain([torch.empty(6, 20)]).kernels[0]
    again, scope = kernel.definition(), {}
    exec(kernel.schedule_source, scope)
    scope["by_hand"](again, None)
    assert again.loop_nest() == fd.loop_nest()
    torch.testing.assert_close(fd.execute([torch.zeros(6, 20)])[0], -torch.ones(6, 20))
