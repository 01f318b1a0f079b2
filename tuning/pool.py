"""Puts workers to use: all of them build at once, and each device times one thing at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any, TypeVar

from fuser_dsl import FuserError
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Step

from .binaries import Binary
from .runner import Job
from .workers import Failure, Gone, Worker, Workers

T = TypeVar("T")

UNSCALED_SECONDS = 600.0  # the timeout until the heuristic has shown what to expect
RESTART_SECONDS = 6.0  # about what a killed worker takes to import PyTorch and TVM again


class Pool:
    def __init__(self, workers: Workers) -> None:
        self._builders, self._timers = list(workers.builders), list(workers.timers)
        self._turns = count()
        self._threads = {w: ThreadPoolExecutor(1) for w in (*workers.builders, *workers.timers)}
        self._calls: list[Future[Any]] = []
        self._hung: set[Worker] = set()  # stopped in their last call, and slow to start again

    def width(self, seconds_left: float = inf) -> int:
        """How many candidates it can build at once. With little time left, perhaps none."""
        return len(self._fit_to_build(seconds_left)) if self._builders else 1

    def start(self) -> None:
        """Waits for every worker, so that none is still importing while another times."""
        for future in [thread.submit(w.ready) for w, thread in self._threads.items()]:
            with suppress(Gone):
                future.result()

    def build(
        self, problem: Problem, steps: Sequence[Step], timeout: float, seconds_left: float = inf
    ) -> Future[Binary]:
        arguments = (replace(problem), steps)  # a copy leaves its cached properties behind
        team, fit = list(self._builders), self._fit_to_build(seconds_left)
        turn = next(n for n in self._turns if not fit or team[n % len(team)] in fit)
        return self._submit(self._builders, turn, None, "build", arguments, timeout)

    def time(
        self, job: Job, binaries: Sequence[Binary], timeout: float
    ) -> Iterator[tuple[int, float | Failure]]:
        """The number and the outcome of each, as it ends. Devices wait while the caller works."""
        devices = max(1, len(self._timers))
        for first in range(0, len(binaries), devices):
            self._settle()
            futures = {
                self._submit(self._timers, number, job, "time", [binary], timeout): number
                for number, binary in enumerate(binaries[first : first + devices], first)
            }
            for future in as_completed(futures):
                yield futures[future], outcome(future)

    def ask(self, job: Job, method: str, *arguments: Any, timeout: float) -> Any:
        """One call to the first timer, with all else at rest."""
        self._settle()
        return self._submit(self._timers, 0, job, method, arguments, timeout).result()

    def dismiss(self) -> None:
        """Frees the memory that the timers hold, and stops any worker that is in mid-call."""
        busy = not all(call.done() for call in self._calls)
        for worker, thread in self._threads.items():
            thread.shutdown(wait=False, cancel_futures=True)
            if busy:
                worker.abandon()
            elif worker.holding is not None:
                worker.holding = None
                with suppress(Failure):
                    worker.call("unload", (), UNSCALED_SECONDS)

    def _fit_to_build(self, seconds_left: float) -> list[Worker]:
        """Near the end there is no time to restart a worker, nor to risk a timer's life."""
        unfit = set(self._hung) if seconds_left < 3 * RESTART_SECONDS else set()
        if seconds_left < RESTART_SECONDS and len(self._builders) > 1:
            unfit.update(self._timers)
        return [worker for worker in self._builders if worker not in unfit]

    def _submit(self, team: list[Worker], turn: int, *call: Any) -> Future[Any]:
        """Queues `_call` with one of `team`. If that one is gone for good, another takes over."""
        if not (members := list(team)):
            raise FuserError("Every worker is lost. The trials so far are saved: tune again.")
        worker = members[turn % len(members)]

        def work() -> Any:
            self._hung.discard(worker)
            try:
                return _call(worker, *call)
            except Failure as failure:
                if failure.cause == "hang":
                    self._hung.add(worker)
                raise
            except Gone:
                if worker in team:
                    team.remove(worker)
                return self._submit(team, turn, *call).result()

        self._calls.append(future := self._threads[worker].submit(work))
        return future

    def _settle(self) -> None:
        """Waits for every call. A timer that hung gives way to a builder, if it is one itself."""
        wait(self._calls)
        self._calls.clear()
        spares = (w for w in self._builders if w not in self._hung and w not in self._timers)
        for number, timer in enumerate(self._timers):
            if timer in self._hung and timer in self._builders:
                self._timers[number] = next(spares, timer)


@contextmanager
def pooled(workers: Workers) -> Iterator[Pool]:
    pool = Pool(workers)
    try:
        yield pool
    finally:
        pool.dismiss()


def outcome(future: Future[T]) -> T | Failure:
    try:
        return future.result()
    except Failure as failure:
        return failure


def _call(
    worker: Worker, job: Job | None, method: str, arguments: Sequence[Any], timeout: float
) -> Any:
    """A call whose worker is lost, perhaps through no fault of the candidate, gets another."""

    def attempt() -> Any:
        worker.ready()
        if job is not None and worker.holding is not job:
            worker.holding = None
            worker.call("load", [job], UNSCALED_SECONDS)
            worker.holding = job
        return worker.call(method, arguments, timeout)

    try:
        return attempt()
    except Failure as failure:
        if not failure.blameless:
            raise
    return attempt()
