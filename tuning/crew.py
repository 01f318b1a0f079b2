"""Puts workers to use: all of them build at once, and each device times one thing at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle
from typing import Any, TypeVar

from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Step
from tuning.binaries import Binary
from tuning.runner import Job
from tuning.workers import Failure, Worker, Workers

T = TypeVar("T")

UNSCALED_SECONDS = 600.0  # the timeout until the heuristic has shown what to expect


class Crew:
    def __init__(self, workers: Workers) -> None:
        self.width = len(workers.builders)
        self._timers = workers.timers
        self._builders = cycle(workers.builders)
        self._threads = {w: ThreadPoolExecutor(1) for w in (*workers.builders, *workers.timers)}
        self._calls: list[Future[Any]] = []

    def start(self) -> None:
        """Waits for every worker, so that none is still importing while another times."""
        for future in [self._submit(worker, worker.ready) for worker in self._threads]:
            future.result()

    def build(self, problem: Problem, steps: Sequence[Step], timeout: float) -> Future[Binary]:
        worker = next(self._builders)
        arguments = (replace(problem), steps)  # a copy leaves its cached properties behind
        return self._submit(worker, lambda: _call(worker, None, "build", arguments, timeout))

    def time(
        self, job: Job, binaries: Sequence[Binary], timeout: float
    ) -> Iterator[tuple[int, float | Failure]]:
        """The number and the outcome of each, as it ends. Devices wait while the caller works."""
        for first in range(0, len(binaries), len(self._timers)):
            self._settle()
            numbers = range(first, len(binaries))
            futures = {
                self._on_timer(timer, job, "time", [binaries[number]], timeout): number
                for timer, number in zip(self._timers, numbers, strict=False)
            }
            for future in as_completed(futures):
                yield futures[future], outcome(future)

    def ask(self, job: Job, method: str, *arguments: Any, timeout: float) -> Any:
        """One call to the first timer, with all else at rest."""
        self._settle()
        return self._on_timer(self._timers[0], job, method, arguments, timeout).result()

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

    def _on_timer(
        self, timer: Worker, job: Job, method: str, arguments: Sequence[Any], timeout: float
    ) -> Future[Any]:
        return self._submit(timer, lambda: _call(timer, job, method, arguments, timeout))

    def _submit(self, worker: Worker, work: Callable[[], T]) -> Future[T]:
        future = self._threads[worker].submit(work)
        self._calls.append(future)
        return future

    def _settle(self) -> None:
        wait(self._calls)
        self._calls.clear()


@contextmanager
def employing(workers: Workers) -> Iterator[Crew]:
    crew = Crew(workers)
    try:
        yield crew
    finally:
        crew.dismiss()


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
