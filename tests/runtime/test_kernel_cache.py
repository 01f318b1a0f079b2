"""Kernels are compiled once, survive what happens to their files, and serve many shapes."""

import gc
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.emulator import kernels as emulator
from torch.nn import functional

from fuser_dsl import DataType, ParallelType, ops, settings, stats, testing
from fuser_dsl.lowering import nest
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.choice import Choice, choose
from fuser_dsl.planning.registry import first_to_accept
from fuser_dsl.runtime import binaries, generalisation

X = torch.arange(8.0)


def restart():
    """Forgets every loaded kernel, as a new process would have."""
    binaries._loaded.clear()
    generalisation._history.cache_clear()
    settings.invalidate()


def changes(action):
    before = stats()
    action()
    return stats().compiles - before.compiles, stats().disk_hits - before.disk_hits


def test_a_kernel_is_compiled_once_whatever_its_names(define, cache):
    first, second = define(lambda x: x + 1, X), define(lambda x: (x + 1).named("other"), X)
    assert changes(lambda: first.execute([X])) == (1, 0)
    assert changes(lambda: second.execute([X])) == (0, 0)
    restart()
    assert changes(lambda: second.execute([X])) == (0, 1)
    assert len(list((cache / "kernels").iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:4096] + b"junk" + b[4100:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_file_is_rebuilt(define, cache, damage):
    fd = define(lambda x: x + 1, X)
    fd.execute([X])
    (file,) = (cache / "kernels").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert torch.equal(fd.execute([X])[0], X + 1)
    restart()
    assert changes(lambda: testing.assert_matches(fd, [X])) == (1, 0)
    restart()
    assert changes(lambda: fd.execute([X])) == (0, 1)


def test_a_cache_that_cannot_be_written_only_warns(define, cache):
    (cache / "kernels").write_text("A file stops even root from making the directory.")
    with pytest.warns(UserWarning, match="Cannot save kernels in .*FUSER_DSL_CACHE"):
        assert torch.equal(define(lambda x: x + 1, X).execute([X])[0], X + 1)


def test_precompiled_shapes_compile_nothing_later(define, cache):
    fd = define(lambda x: x + 1, X)
    for n in range(2, 8):
        fd.explain([torch.empty(n, device="meta")], target="cpu").precompile()
    with testing.no_compiles():
        for n in range(2, 8):
            assert torch.equal(fd.execute([X[:n]])[0], X[:n] + 1)


FOUR_PROCESSES = """
import multiprocessing, torch, tvm
from fuser_dsl import FusionDefinition, ops

def work():
    with FusionDefinition() as fd:
        fd.add_output(ops.sum(fd.define_tensor([-1, -1]), [1]))
    together.wait()
    for width in (7, 64):
        assert fd.execute([torch.ones(3, width)])[0].tolist() == [width] * 3

context = multiprocessing.get_context("fork")
together = context.Barrier(4)
processes = [context.Process(target=work) for _ in range(4)]
for process in processes:
    process.start()
for process in processes:
    process.join()
assert [process.exitcode for process in processes] == [0] * 4
"""


@pytest.mark.slow
def test_four_processes_share_one_directory(cache):
    command = [sys.executable, "-W", "error:Cannot save", "-c", FOUR_PROCESSES]
    subprocess.run(command, check=True, timeout=300)
    assert [file.suffix for file in (cache / "kernels").iterdir()] == [".so"] * 2


def test_200_row_counts_through_a_layer_norm_take_few_kernels(define, cache, device):
    w, b = torch.randn(2, 96, device=device)
    fd = define(lambda x, w, b: ops.layer_norm(x, [96], w, b), torch.ones(1, 96), w, b)
    before = stats().compiles
    for rows in [*range(1, 101), *range(137, 10137, 100)]:
        x = torch.randn(rows, 96, device=device)
        torch.testing.assert_close(fd.execute([x, w, b])[0], functional.layer_norm(x, [96], w, b))
    assert stats().compiles - before <= (7 if device == "cpu" else 10)


def variant_for(fd, x, origin="heuristic"):
    problem = problem_for(fd._math(), [x], "cuda")
    scheduler = first_to_accept(problem)
    choice = choose(problem, scheduler)
    choice = Choice(choice.schedule, choice.scheduler, choice.params, origin, "")
    return generalisation.shared(problem, choice, scheduler)


def test_outer_sizes_are_generalised_first_and_indices_stay_narrow(define, cache):
    fd = define(lambda x: x + 1, torch.ones(1, 1))

    def dynamic(rows, width, **options):
        variant = variant_for(fd, torch.empty(rows, width, device="meta"), **options)
        return [limit for _, limit in variant.dynamic], variant.program.index_dtype

    assert [dynamic(8, width)[0] for width in range(16, 96, 16)] == [[]] * 5
    assert [dynamic(rows, 1024)[0] for rows in range(2, 7)] == [[], [], [], [2**20], [2**20]]
    assert dynamic(7, 1024, origin="tuned")[0] == []
    assert dynamic(2**20 + 1, 1024)[1] is DataType.Int32
    assert dynamic(2**21 + 1, 1024)[1] is DataType.Int


def test_a_size_that_a_schedule_must_know_stays_constant(define, cache):
    fd = define(lambda x: (x + 1).named("y"), X)
    fd["y"].parallelize(0, ParallelType.unroll)
    for n in range(2, 7):
        assert torch.equal(fd.execute([X[:n]])[0], X[:n] + 1)


def test_200_row_lengths_through_a_softmax_take_few_kernels(define, cache, device):
    fd = define(lambda x: ops.softmax(x, 1), torch.ones(1, 1))
    before = stats().compiles
    for length in [*random.Random(0).sample(range(2, 8192), 194), 2, 128, 129, 2048, 2049, 8192]:
        x = torch.randn(3, length, device=device)
        torch.testing.assert_close(fd.execute([x])[0], x.softmax(1))
    assert stats().compiles - before <= 20


def test_a_gpu_keeps_a_changing_row_in_registers_and_loads_it_wide(define, cache, monkeypatch):
    monkeypatch.setattr(generalisation, "SPECIALISED_ROWS", 1)
    fd = define(lambda x: ops.softmax(x, 1), torch.ones(1, 1))
    lengths = 7, 2052, 4096, 2050, 4095
    _, *found = (variant_for(fd, torch.empty(3, n, device="meta")) for n in lengths)
    assert found[0] is found[1]
    for variant, width in zip(found, (4, 4, 2, 4), strict=True):  # the odd length is skewed
        assert (variant.params.keep, variant.params.vector) == ("registers", width)
        reads = nest.loads(variant.program.launches[0].body)
        assert (variant.program.inputs[0], width) in {x.value for x in reads}
    for variant, length in zip(found, lengths[1:], strict=True):
        x = torch.randn(3, length)
        problem = replace(problem_for(fd._math(), [x], "cuda"), dynamic=variant.dynamic)
        (y,) = emulator.compiled(variant.program, problem)([x])
        torch.testing.assert_close(y, x.softmax(1))


def test_rows_and_their_lengths_change_together(define, cache, monkeypatch):
    monkeypatch.setattr(generalisation, "SPECIALISED_ROWS", 1)
    fd = define(lambda x, w: ops.sum(x * w, [1]), torch.ones(1, 1), torch.ones(1))
    before = stats().compiles
    for rows, length in zip(range(2, 12), range(35, 125, 9), strict=True):
        x, w = torch.randn(rows, length), torch.randn(length)
        torch.testing.assert_close(fd.execute([x, w])[0], x @ w)
    assert stats().compiles - before <= 3


def test_old_kernels_are_unloaded_once_no_plan_has_them(define, cache, monkeypatch):
    def mapped():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:fuser-dsl")

    restart()
    monkeypatch.setattr(binaries, "MAX_LOADED", 1)
    kept = define(lambda x: x - 1, X)
    kept.execute([X])
    define(lambda x: x + 1, X).execute([X])
    before = mapped()
    for n in (2, 3):
        assert torch.equal(define(lambda x, n=n: x + n, X).execute([X])[0], X + n)
    assert mapped() <= before
    assert torch.equal(kept.execute([X])[0], X - 1)
