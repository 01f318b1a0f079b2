"""What keeps a slow start or a stuck compiler from spoiling times, or the budget."""

import mmap
from itertools import count

import pytest
import torch
from tuner_support import launch_of, plus_one

from fuser_dsl.runtime.timing import Stopwatch
from fuser_dsl.tuning.pool import outcome, pooled
from fuser_dsl.tuning.workers import Failure, Workers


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


class Stuck:
    """A worker whose compiler never ends, and which answers any other call with itself."""

    holding = None

    def ready(self):
        pass

    def call(self, method, arguments, timeout):
        if method == "build":
            raise Failure("hang", "no answer")
        return self


@pytest.mark.parametrize("timer_builds", [True, False])
def test_timing_does_not_wait_for_a_worker_that_hung_to_start_again(timer_builds):
    problem, _, _ = launch_of(plus_one(), [torch.randn(64)])
    hung, other = Stuck(), Stuck()
    timer = hung if timer_builds else Stuck()
    with pooled(Workers([hung, other], [timer])) as pool:
        assert outcome(pool.build(problem, (), timeout=1)).cause == "hang"
        assert pool.ask(None, "baseline", timeout=1) is (other if timer_builds else timer)


def test_near_the_deadline_neither_the_timer_nor_a_worker_that_hung_compiles():
    problem, _, _ = launch_of(plus_one(), [torch.randn(64)])
    timer, other = Stuck(), Stuck()
    with pooled(Workers([timer, other], [timer])) as pool:
        assert (pool.width(seconds_left=100), pool.width(seconds_left=1)) == (2, 1)
        outcome(pool.build(problem, (), timeout=1, seconds_left=1))
        assert (pool.width(seconds_left=100), pool.width(seconds_left=1)) == (2, 0)
        assert pool.ask(None, "baseline", timeout=1) is timer
