"""Kernels are compiled once, survive what happens to their files, and serve many shapes."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from fuser_dsl import DataType, ParallelType, ops, settings, stats, testing
from fuser_dsl.planning import variants
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.choice import Choice, choose
from fuser_dsl.planning.registry import first_to_accept
from fuser_dsl.runtime import binaries

X = torch.arange(8.0)


def restart():
    """Forgets every loaded kernel, as a new process would have."""
    binaries._loaded.clear()
    variants._history.cache_clear()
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
    return variants.shared(problem, choice, scheduler)


def test_only_outer_sizes_are_generalised_and_indices_stay_narrow(define, cache):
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
