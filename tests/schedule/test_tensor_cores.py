"""Products that are tensorized by hand: what they compute, what is refused, and what is caught."""

from dataclasses import replace

import pytest
import torch
from support import emulator, engines, simulator
from support.engines import SMALL, changed, lowered, statements

from fuser_dsl import FusionDefinition, ScheduleError, lowering, ops
from fuser_dsl.codegen import compiler
from fuser_dsl.codegen.cuda import nvrtc
from fuser_dsl.ir.expr import FALSE
from fuser_dsl.lowering import nest
from fuser_dsl.scheduling import recipes

MACHINES = ["cpu", "simulator", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands(m=72, n=40, k=200, dtype=torch.bfloat16):
    return [torch.randn(m, k).to(dtype), (torch.randn(n, k) * k**-0.5).to(dtype)]


def linear(dtype=torch.bfloat16, spelled_out=False, depth=-1):
    with FusionDefinition() as fd:
        x, w = (fd.define_tensor([-1, depth], dtype=dtype, name=name) for name in "xw")
        if spelled_out:
            k = ops.reduce_axis(x.size(1), "k")
            wide = [ops.cast(y, torch.float32) for y in (x, w)]
            total = ops.compute(
                (x.size(0), w.size(0)), lambda m, n: ops.sum(wide[0][m, k] * wide[1][n, k], k)
            )
            fd.add_output(ops.cast(total.named("y.sum"), dtype).named("y"))
        else:
            fd.add_output(ops.linear(x, w).named("y"))
    if not spelled_out:
        fd["y"].decompose()
    tiles = x.cache_after(), w.cache_after()
    for tv in wide if spelled_out else ():
        tv.compute_inline()
    return fd, fd["y.sum"], tiles


def tiled(fd, total, tiles, rows=64, columns=32, depth=64, stages=3, staged=True, bulk=True):
    """One block takes every tile."""
    result = fd["y"].cache_before() if staged else fd["y"]
    total.tile({"m": rows, "n": columns, "k": depth})
    recipes.propagate(total, -1, tiles)
    total.split("n.inner", 16).split("k.inner", 16)
    recipes.propagate(total, -1, [result, fd["y"]])
    if staged:
        result.set_allocation_domain(["m.inner", "n.inner.inner"], swizzle=32)
    recipes.fragments(total, "m.inner", "n.inner.inner")
    recipes.propagate(total, -1, [result])
    total.reorder({"k.inner.outer": 3, "n.inner.outer": -4, "k.inner.inner": -1})
    total.reorder(["n.inner.outer", "octet", "half", "pair"])
    total.parallelize("k.inner.outer", "unroll").tensorize(7)
    if staged:
        fd["y"].reorder({"n.inner.outer": 2}).parallelize(2, "unroll")
        fd["y"].parallelize("m.inner", "bulk")
        result.compute_at(fd["y"], 3).circular_buffer(2)
    total.compute_at(result, 2)
    for tile in tiles:
        tile.compute_at(total, "k.outer")
        if bulk:
            recipes.load_tile(tile, *tile.loop_names[-2:], stages)
        else:
            tile.set_allocation_domain(tile.loop_names[-2:], swizzle=2 * depth)
            tile.parallelize(-2, "serial").split(-1, 8).split(-2, 4).parallelize(-1, "vectorize")
            tile.parallelize(-2, "block_x")
    return fd


def check(fd, args, machine):
    (result,) = engines.execute(fd, args, machine)
    exact = args[0].double() @ args[1].double().T
    torch.testing.assert_close(result.double(), exact, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_ragged_product_goes_through_rings_and_staging(machine):
    check(tiled(*linear()), operands(), machine)


@pytest.mark.parametrize("machine", MACHINES[2:])
@pytest.mark.parametrize(
    "options",
    [
        {"depth": 32, "stages": 2},
        {"depth": 16, "stages": 1, "staged": False},
        {"rows": 128, "columns": 48},
        {"bulk": False},
    ],
    ids=str,
)
def test_other_tiles_swizzles_and_loads(options, machine):
    args = operands(k=192, dtype=torch.float16)
    check(tiled(*linear(torch.float16), **options), args, machine)


def test_a_product_that_is_spelled_out_is_the_same_kernel():
    args = operands()
    ours, theirs = (
        lowered(tiled(*linear(spelled_out=x, depth=200)), args)[0] for x in (True, False)
    )
    assert ours.digest == theirs.digest


def test_the_rows_may_change_from_call_to_call():
    fd, args = tiled(*linear()), operands(m=100)
    _, problem = lowered(fd, args)
    rows = problem.math.stages[0].shape[0]
    general = replace(problem, dynamic=((rows, 4096),))
    program = lowering.lower(fd._history.schedule, general)
    for m in (100, 7):
        x = args[0][:m]
        now = replace(general, sizes={**general.sizes, rows: m})
        (result,) = emulator.compiled(program, now)([x, args[1]])
        torch.testing.assert_close(
            result.float(), x.float() @ args[1].float().T, rtol=0.01, atol=0.01
        )


def test_the_assembler_neither_spills_nor_serialises():
    program, _ = lowered(tiled(*linear(), rows=128, columns=256, stages=4), operands(512, 512, 512))
    log = nvrtc.compile_source(compiler.source(program), program.arch, cached=False).log
    assert program.arch == "sm_90a"
    assert " 0 bytes spill stores" in log and "Performance Loss" not in log
    assert [s.pending for s in statements(program, nest.Settle)] == [1, 0]


def without(kind):
    return lambda s: () if isinstance(s, kind) else (s,)


def never_filling(s):
    return (nest.If(FALSE, (s,)),) if isinstance(s, nest.Fill) else (s,)


def unfenced(s):
    return (nest.Barrier(),) if isinstance(s, nest.Barrier) else (s,)


def settling_less(s):
    return (nest.Settle(2),) if s == nest.Settle(1) else (s,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(nest.Release), "deadlock"),
        (never_filling, "deadlock"),
        (without(nest.Settle), "does not hold|not been waited for|an engine works"),
        (settling_less, "a slot that it does not hold"),
        (without(nest.Barrier), "no fence"),
        (unfenced, "no fence"),
    ],
    ids=["release", "fill", "settle", "early release", "barrier", "fence"],
)
def test_the_simulator_reports_what_is_left_out(change, message):
    args = operands(64, 32, 320)
    program, problem = lowered(tiled(*linear()), args)
    with pytest.raises(simulator.SimulationError, match=message):
        simulator.simulate(changed(program, change), problem, args)


@pytest.mark.parametrize("change", [without(nest.Release), settling_less, unfenced])
def test_the_emulator_notices_too(change):
    args = operands(128, 64, 448)
    program, problem = lowered(tiled(*linear()), args)
    with pytest.raises(AssertionError):
        (result,) = emulator.compiled(changed(program, change), problem)(args)
        torch.testing.assert_close(
            result.float(), args[0].float() @ args[1].float().T, rtol=0.01, atol=0.01
        )


@pytest.mark.parametrize(
    ("options", "args", "target", "message"),
    [
        ({}, operands(k=100), SMALL, "rows of x must begin at rising multiples of 16 bytes"),
        ({"bulk": False}, operands(k=200), SMALL, "Load both factors by bulk copies"),
        ({"rows": 32}, operands(), SMALL, "takes 128 threads at a time, and a block has 64"),
        ({}, operands(), replace(SMALL, arch="sm_100"), "is for compute capability 9.0"),
    ],
)
def test_lowering_refuses_with_a_way_out(options, args, target, message):
    with pytest.raises(ScheduleError, match=message):
        lowered(tiled(*linear(), **options), args, target)


def test_loops_in_another_order_are_refused():
    fd, total, tiles = linear()
    tiled(fd, total, tiles)
    total.reorder(["half", "octet"])
    with pytest.raises(ScheduleError, match=r"do not read x\.cache as the instruction would"):
        lowered(fd, operands())


def test_other_types_and_plain_tiles_are_refused():
    with pytest.raises(ScheduleError, match="bfloat16, or of float16"):
        lowered(
            tiled(*linear(torch.float32), depth=32, staged=False), operands(dtype=torch.float32)
        )
    fd, total, tiles = linear()
    tiled(fd, total, tiles)
    tiles[1].set_allocation_domain(tiles[1].loop_names[-2:])
    with pytest.raises(ScheduleError, match=r"w\.cache must be a tile in swizzled shared memory"):
        lowered(fd, operands())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda fd: fd["y"].tensorize(0), "not a sum"),
        (lambda fd: fd["y.sum"].split("k", 8).tensorize(-1), "take 8 steps for 1 results"),
        (lambda fd: fd["y.sum"].parallelize("n", "block_x").tensorize("n"), "bound to hardware"),
        (lambda fd: fd["y"].parallelize(0, "bulk"), "only a plain copy"),
        (lambda fd: fd["x.cache"].parallelize(0, "block_x").parallelize(1, "bulk"), "one thread"),
        (lambda fd: fd["x.cache"].set_allocation_domain([0, 1], swizzle=16), "one of"),
        (lambda fd: fd["y"].set_allocation_domain([0, 1], swizzle=64), "only shared memory"),
        (lambda fd: fd["y.sum"].decompose(), "neither a matmul"),
    ],
)
def test_a_step_that_can_never_fit_is_refused_at_once(step, message):
    with pytest.raises(ScheduleError, match=message):
        step(linear()[0])


def test_what_is_left_of_a_decomposed_product_may_be_inlined():
    with FusionDefinition() as fd:
        x, w = (fd.define_tensor([-1, -1]) for _ in "xw")
        fd.add_output(ops.relu(ops.linear(x, w).named("product")))
    assert not fd.intermediates()
    fd["product"].decompose()
    assert [tensor.name for tensor in fd.intermediates()] == ["product"]
