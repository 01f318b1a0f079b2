"""What keeps times true, shares the budget, and starts the workers."""

import mmap
from itertools import count

import numpy as np
import pytest
import torch
from tuner_support import launch_of, plus_one

from fuser_dsl import FuserError
from fuser_dsl.runtime.timing import Stopwatch
from fuser_dsl.tuning.budget import Prospect, shares
from fuser_dsl.tuning.pool import pooled
from fuser_dsl.tuning.runner import Job
from fuser_dsl.tuning.workers import Gone, Processes, Workers


def calls_to_warm_up(faulting_calls):
    calls = count()

    def rival():
        if next(calls) < faulting_calls:
            with mmap.mmap(-1, 64 * mmap.PAGESIZE) as fresh:
                fresh.write(bytes(len(fresh)))

    Stopwatch(rival, [[]], round_seconds=0)
    return next(calls)


def test_rounds_that_touch_fresh_memory_are_taken_again_but_not_forever():
    assert calls_to_warm_up(6) > 6
    assert calls_to_warm_up(1000) < 100


@pytest.mark.parametrize("seconds", [3, 30, 300])
def test_no_other_sharing_of_a_budget_wins_more(seconds):
    prospects = [
        Prospect(100, 0.5, 1),
        Prospect(20, 0.1, 1),
        Prospect(1, 0.5, 1),
        Prospect(0, 1, 1),
    ]

    def won(times):
        return sum(p.won(max(0, t - p.closing)) for p, t in zip(prospects, times, strict=True))

    planned = [t and t + 1 for t in shares(prospects, seconds)]
    assert sum(planned) == pytest.approx(seconds)
    draws = np.random.default_rng(0).dirichlet([0.3] * 4, 2000) * seconds
    assert won(planned) >= max(map(won, draws)) * (1 - 1e-9)


def test_many_small_kernels_take_no_time_from_a_large_one():
    assert shares([Prospect(100, 0.5, 1), *[Prospect(0.1, 0.5, 1)] * 50], 10) == [
        pytest.approx(9),
        *[0] * 50,
    ]
    assert shares([Prospect(100, 0.5, 1)], 0.5) == [0]


def test_a_worker_that_cannot_start_says_why():
    processes = Processes("no_such_module:Runner", builders=1)
    with pytest.raises(FuserError, match=r"did not start.*No module named 'no_such_module'"):
        processes.builders[0].ready()
    processes.stop()


class Echo:
    """A worker that answers with itself, unless its machine has left."""

    holding = None

    def __init__(self, is_gone=False):
        self._is_gone = is_gone

    def ready(self):
        if self._is_gone:
            raise Gone

    def call(self, method, arguments, timeout):
        return self


def test_the_work_of_a_lost_worker_goes_to_another():
    problem, _, args = launch_of(plus_one(), [torch.randn(64)])
    builder, timer = Echo(), Echo()
    with pooled(Workers([Echo(is_gone=True), builder], [Echo(is_gone=True), timer])) as pool:
        builds = [pool.build(problem, (), timeout=1) for _ in range(3)]
        assert [build.result() for build in builds] == [builder] * 3
        assert sorted(pool.time(Job.of(problem, args, None), "ab", 1)) == [(0, timer), (1, timer)]
        assert pool.width == 1
