"""The simulator accepts programs written by hand, and reports each way of breaking them."""

from dataclasses import replace

import pytest
import torch
from support.simulator import SimulationError, run

from fuser_dsl.ir import index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE
from fuser_dsl.ir.index import ZERO, add, less, lift, mul, sub, var
from fuser_dsl.ir.problem import H100
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering import nest
from fuser_dsl.lowering.nest import (
    Allocate,
    Barrier,
    Commit,
    For,
    If,
    LastBlock,
    Wait,
    lane,
    load,
    shuffle,
)

N = 64
THREAD = var("thread", 32)
BLOCK = var("block", 2)
ELEMENT = add(mul(BLOCK, 32), THREAD)
FIRST = less(THREAD, 1)


def buffer(name, memory, size, dtype=DataType.Float):
    return nest.Buffer(hash(name), dtype, memory, lift(size), name=name)


X = buffer("x", MemoryType.global_, N)
Y = buffer("y", MemoryType.global_, N)
TOTAL = buffer("total", MemoryType.global_, 1)
PARTS = buffer("parts", MemoryType.global_, 2)
COUNTERS = buffer("counters", MemoryType.global_, 1, DataType.Int32)
TILE = buffer("tile", MemoryType.shared, N)
SUM = buffer("sum", MemoryType.local, 1)
DATA = torch.arange(N, dtype=torch.float32)


def store(target, offset, value, guard=TRUE, **options):
    return nest.Store((target,), lift(offset), (value,), guard, **options)


def plus(a, b):
    return scalar.apply("add", a, b)


def simulated(*bodies, output=Y, blocks=(BLOCK,), threads=(THREAD,)):
    launches = tuple(nest.Launch(blocks, threads, tuple(body)) for body in bodies)
    outputs = (nest.Output(scalar.Ref(1), output, (index.ONE,)),)
    program = nest.Program(
        H100, (X,), outputs, (PARTS,), COUNTERS, (), launches, DataType.Int32, {}
    )
    return run(program, [DATA])[0]


def refused(message):
    return pytest.raises(SimulationError, match=message)


def without(body, number):
    return body[:number] + body[number + 1 :]


STEP = var("step", 2)
STEP_ELEMENT = add(mul(STEP, 32), THREAD)
REVERSE = (
    Allocate(TILE),
    store(TILE, THREAD, load(X, STEP_ELEMENT)),
    Barrier(),
    store(Y, STEP_ELEMENT, load(TILE, sub(31, THREAD))),
    Barrier(),
)


def reversed_in_steps(body):
    return simulated([For(STEP, ZERO, lift(2), body)], blocks=())


def test_shared_memory_between_barriers():
    assert torch.equal(reversed_in_steps(REVERSE), DATA.view(2, 32).flip(1).flatten())


def test_a_missing_barrier_before_a_read():
    with refused("reads element 31 of shared buffer tile, which is unwritten"):
        reversed_in_steps(without(REVERSE, 2))


def test_a_race_is_found_though_the_writer_ran_first():
    body = (*REVERSE[:2], store(Y, STEP_ELEMENT, load(TILE, ZERO)), Barrier())
    with refused("thread 1 .* reads element 0 .* which thread 0 .* wrote: a race"):
        reversed_in_steps(body)


def test_a_missing_barrier_before_a_tile_is_written_again():
    with refused("a race"):
        reversed_in_steps(without(REVERSE, 4))


def test_a_write_races_with_any_earlier_reader():
    last = less(30, THREAD)
    body = (*REVERSE[:3], store(Y, STEP_ELEMENT, load(TILE, ZERO)))
    with refused("thread 31 .* writes element 0 .* which thread 30 .* read: a race"):
        reversed_in_steps((*body, store(TILE, 0, load(X, ZERO), last), Barrier()))


def test_blocks_do_not_share_shared_memory():
    body = [
        Allocate(TILE),
        store(TILE, THREAD, load(X, THREAD), less(BLOCK, 1)),
        Barrier(),
        store(Y, ELEMENT, load(TILE, THREAD)),
    ]
    with refused("which is unwritten"):
        simulated(body)


def test_a_barrier_that_some_threads_skip():
    with refused("a divergent barrier"):
        simulated([If(less(THREAD, 16), (Barrier(),))])


def test_threads_at_different_barriers():
    with refused("a divergent barrier"):
        simulated([If(FIRST, (Barrier(),), (Barrier(),))])


def test_a_buffer_used_outside_its_scope():
    with refused("outside the scope"):
        simulated([If(TRUE, (Allocate(SUM),)), store(SUM, 0, load(X, ZERO))])


def test_a_loop_that_leaves_its_extent():
    with refused(r"step runs over \[0, 3\), outside its extent of 2"):
        simulated([For(STEP, ZERO, lift(3), ())])


NEXT = add(ELEMENT, 1)
INSIDE = less(NEXT, N)
NOTHING = scalar.const(-1, DataType.Float)


def test_a_masked_load_that_is_not_chosen():
    shifted = scalar.where(INSIDE, plus(load(X, NEXT, INSIDE), 1), NOTHING)
    assert simulated([store(Y, ELEMENT, shifted)]).tolist() == [*range(2, N + 1), -1]


@pytest.mark.parametrize("op", ["exp", "neg", "floor"])
def test_a_masked_load_that_reaches_an_output(op):
    with refused("element 63 of global buffer y holds junk from a masked load"):
        simulated([store(Y, ELEMENT, scalar.apply(op, load(X, NEXT, INSIDE)))])


def test_junk_as_a_condition():
    with refused("junk from a masked load decides"):
        simulated([If(scalar.apply("lt", load(X, NEXT, INSIDE), 0), ())])


@pytest.mark.parametrize("shift", [1, -1])
def test_a_missing_guard_on_a_load(shift):
    with refused("out of range in global buffer x"):
        simulated([store(Y, ELEMENT, scalar.where(INSIDE, load(X, add(ELEMENT, shift)), NOTHING))])


@pytest.mark.parametrize("target", [Y, SUM])
def test_a_missing_guard_on_a_store(target):
    with refused(f"out of range in .* buffer {target.name}"):
        simulated([Allocate(SUM), store(target, NEXT, load(X, ELEMENT))])


def test_an_output_that_is_not_wholly_written():
    with refused("element 63 of global buffer y is unwritten"):
        simulated([store(Y, ELEMENT, load(X, ELEMENT), INSIDE)])


def test_a_register_that_was_never_written():
    with refused("global buffer y is unwritten|junk from an unwritten"):
        simulated([Allocate(SUM), store(Y, ELEMENT, plus(load(SUM, ZERO), 1))])


MINE = load(SUM, ZERO)
BLOCK_SUM = [
    Allocate(SUM),
    store(SUM, 0, load(X, ELEMENT)),
    *(store(SUM, 0, plus(MINE, shuffle(MINE, distance))) for distance in (16, 8, 4, 2, 1)),
    store(PARTS, BLOCK, MINE, FIRST),
]
FINISH = store(TOTAL, 0, plus(load(PARTS, ZERO), load(PARTS, lift(1))), FIRST)


def test_the_last_block_sees_what_the_others_wrote():
    assert simulated([*BLOCK_SUM, LastBlock(ZERO, lift(2), (FINISH,))], output=TOTAL) == DATA.sum()


def test_a_launch_sees_what_the_one_before_wrote():
    assert simulated(BLOCK_SUM, [If(less(BLOCK, 1), (FINISH,))], output=TOTAL) == DATA.sum()


@pytest.mark.parametrize("finisher", [less(BLOCK, 1), less(0, BLOCK)])
def test_blocks_that_race(finisher):
    with refused("of global buffer parts, which (is unwritten|.* a race)"):
        simulated([*BLOCK_SUM, Barrier(), If(finisher, (FINISH,))], output=TOTAL)


def test_a_write_after_arriving_is_not_ordered():
    arrive = LastBlock(ZERO, lift(2), (FINISH,))
    with refused("a race"):
        simulated([*BLOCK_SUM, arrive, BLOCK_SUM[-1]], output=TOTAL)


def test_a_counter_that_is_not_left_zero():
    with refused("counter 0 is left at 2"):
        simulated([*BLOCK_SUM, LastBlock(ZERO, lift(3), (FINISH,))], output=TOTAL)


def test_threads_that_write_one_element():
    with refused("writes element . of global buffer parts, .* a race"):
        simulated([*BLOCK_SUM[:-1], store(PARTS, BLOCK, MINE)], output=TOTAL)


def test_a_shuffle_that_some_threads_skip():
    with refused("a divergent shuffle"):
        simulated([*BLOCK_SUM[:2], replace(BLOCK_SUM[2], guard=less(THREAD, 11))])


def test_a_shuffle_in_a_partial_warp():
    few = var("few", 11)
    body = [store(TOTAL, 0, MINE, less(few, 1))]
    body[:0] = Allocate(SUM), store(SUM, 0, shuffle(load(X, few), 16))
    with refused("a thread that does not exist"):
        simulated(body, output=TOTAL, blocks=(), threads=(few,))


COPY = (
    Allocate(TILE),
    store(TILE, THREAD, load(X, THREAD), asynchronous=True),
    Commit(),
    store(TILE, add(THREAD, 32), load(X, add(THREAD, 32)), asynchronous=True),
    Commit(),
    Wait(1),
    Barrier(),
    store(Y, THREAD, load(TILE, sub(31, THREAD))),
    Wait(0),
    store(Y, add(THREAD, 32), load(TILE, add(THREAD, 32))),
)


def test_asynchronous_copies():
    assert torch.equal(simulated(COPY, blocks=()), torch.cat([DATA[:32].flip(0), DATA[32:]]))


@pytest.mark.parametrize("missing", [2, 4, 5, 8])
def test_a_missing_commit_or_wait(missing):
    with refused("has not been waited for"):
        simulated(without(COPY, missing), blocks=())


def test_a_barrier_before_the_wait_is_not_enough():
    body = (*COPY[:5], Barrier(), Wait(1), store(Y, THREAD, load(TILE, ZERO)))
    with refused("a race"):
        simulated(body, blocks=())


QUAD = var("quad", 16)
LANES = add(mul(QUAD, 4), lane(4))


def copied_wide(offset, condition=TRUE):
    value = scalar.where(condition, load(X, offset, condition, width=4), NOTHING)
    return simulated([store(Y, LANES, value, lanes=4, width=4)], blocks=(), threads=(QUAD,))


def test_wide_accesses():
    assert copied_wide(LANES, less(LANES, 60)).tolist() == [*range(60), -1, -1, -1, -1]


@pytest.mark.parametrize(
    ("offset", "condition", "message"),
    [
        (add(LANES, 1), less(QUAD, 15), "is not aligned"),
        (add(QUAD, mul(lane(4), 16)), TRUE, "is not contiguous"),
        (LANES, less(LANES, 62), "differs between lanes"),
    ],
)
def test_bad_wide_accesses(offset, condition, message):
    with refused(message):
        copied_wide(offset, condition)


def test_lanes_read_before_any_writes():
    mirrored = add(mul(QUAD, 4), sub(3, lane(4)))
    body = [store(Y, LANES, load(X, LANES), lanes=4), store(Y, LANES, load(Y, mirrored), lanes=4)]
    result = simulated(body, blocks=(), threads=(QUAD,))
    assert torch.equal(result, DATA.view(16, 4).flip(1).flatten())


def test_a_launch_that_cuda_would_refuse():
    with refused("cannot launch"):
        simulated([], threads=(var("x", 64), var("y", 32)))
