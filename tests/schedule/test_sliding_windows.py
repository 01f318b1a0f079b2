"""`store_at`: a window that slides is computed once, in storage no wider than itself."""

import pytest
import torch
from support.fuzzing.trials import check, problem_of

from fuser_dsl import FusionDefinition, ScheduleError, ops
from fuser_dsl.ir import index
from fuser_dsl.ir.rewrite import evaluate
from fuser_dsl.lowering import lower, nest

BACK_ENDS = ["cpu", "simulator", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
READS = {
    "shifted": lambda a, y, x: a[y, x] + a[y + 1, x] + a[y + 2, x],
    "strided": lambda a, y, x: a[2 * y, x] - a[2 * y + 2, x + 1],
    "clamped": lambda a, y, x: a[ops.maximum(y - 1, 0), x] + a[y + 1, x],
    "stretched": lambda a, y, x: a[y // 2, x] + a[y // 2 + 1, x],
    "backward": lambda a, y, x: a[30 - y, x] + a[32 - y, x],
}


def blur(reads="shifted"):
    with FusionDefinition() as fd:
        a = ops.exp(fd.define_tensor([50, 41], name="image")).named("a")
        fd.add_output(ops.compute([21, 40], lambda y, x: READS[reads](a, y, x)).named("out"))
    return fd, fd["a"], fd["out"], [torch.randn(50, 41)]


@pytest.mark.parametrize("reads", READS)
def test_a_window_slides_if_it_moves_forward(reads):
    fd, a, out, args = blur(reads)
    a.compute_at(out, "y").store_at(out, 0)
    assert ("sliding" in str(fd.loop_nest())) == (reads != "backward")
    check(fd, args, "simulator")


def test_each_turn_computes_one_row_into_three():
    fd, a, out, args = blur()
    a.compute_at(out, "y").store_at(out, 0)
    program = lower(fd._history.schedule, problem_of(fd, args, "cpu", ()))
    allocation, loop = program.launches[0].body
    rows = next(s for s in nest.walk(loop.body) if isinstance(s, nest.For))
    assert allocation.buffer.size is index.lift(3 * 40)
    assert [evaluate(rows.start, {loop.var: y}) for y in range(4)] == [0, 2, 2, 2]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_block_slides_down_its_strip_in_shared_memory(back_end):
    fd, a, out, args = blur("strided")
    out.tile({"y": 8, "x": 16}).parallelize(0, "grid_y").parallelize(1, "grid_x")
    a.compute_at(out, 3).store_at(out, 2).parallelize(-1, "block_x")
    out.parallelize(-1, "block_x")
    assert "sliding" in str(fd.loop_nest())
    check(fd, args, back_end)


def test_a_window_divided_among_blocks_is_refused():
    fd, a, out, args = blur()
    a.compute_at(out, "y").store_at(out, 0).parallelize(1, "grid_x")
    with pytest.raises(ScheduleError):
        lower(fd._history.schedule, problem_of(fd, args, "simulator", ()))


def test_storage_must_lie_outside_the_computation():
    _, a, out, _ = blur()
    with pytest.raises(ScheduleError, match="Use compute_at first"):
        a.store_at(out, 0)
