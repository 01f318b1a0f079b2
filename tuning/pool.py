"""Puts workers to use: all builders work at once, and each device times one thing at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from fuser_dsl import FuserError
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import Step

from .binaries import Binary
from .runner import Job
from .workers import DOUBT, Failure, Gone, Worker, Workers

T = TypeVar("T")

UNSCALED_SECONDS = 600.0  # the timeout until the heuristic has shown what to expect


class Pool:
    def __init__(self, workers: Workers) -> None:
        self.is_local = workers.are_local
        self._builders, self._timers = list(workers.builders), list(workers.timers)
        self._threads = {w: ThreadPoolExecutor(1) for w in (*workers.builders, *workers.timers)}
        self._calls: dict[Future[Any], Worker] = {}
        self._starts = [thread.submit(worker.ready) for worker, thread in self._threads.items()]

    @property
    def width(self) -> int:
        """How many candidates it can build at once."""
        return max(1, len(self._builders))

    @property
    def is_starting(self) -> bool:
        return not all(start.done() for start in self._starts)

    def wait_until_started(self) -> None:
        """For every worker, so that none is still importing while another times."""
        for future in self._starts:
            with suppress(Gone):
                future.result()

    def build(self, problem: Problem, steps: Sequence[Step], timeout: float) -> Future[Binary]:
        arguments = (replace(problem), steps)  # a copy leaves its cached properties behind
        return self._submit(self._builders, None, "build", arguments, timeout)

    def time(
        self, job: Job, binaries: Sequence[Binary], timeout: float
    ) -> Iterator[tuple[int, float | Failure]]:
        """The number and the outcome of each, as it ends. Devices wait while the caller works."""
        devices = max(1, len(self._timers))
        for first in range(0, len(binaries), devices):
            self._settle(job)
            futures = {
                self._submit(self._timers, job, "time", [binary], timeout, turn=number): number
                for number, binary in enumerate(binaries[first : first + devices], first)
            }
            for future in as_completed(futures):
                yield futures[future], outcome(future)

    def ask(self, job: Job, method: str, *arguments: Any, timeout: float) -> Any:
        """One call to the first timer, with all that could disturb it at rest."""
        self._settle(job)
        return self._submit(self._timers, job, method, arguments, timeout, turn=0).result()

    def dismiss(self) -> None:
        """Frees the memory that the timers hold, and stops the workers if one is in mid-call."""
        busy = bool(self._busy())
        for worker, thread in self._threads.items():
            thread.shutdown(wait=False, cancel_futures=True)
            if busy:
                worker.abandon()
            elif worker.holding is not None:
                worker.holding = None
                with suppress(Failure):
                    worker.call("unload", (), UNSCALED_SECONDS)

    def _submit(self, team: list[Worker], *call: Any, turn: int | None = None) -> Future[Any]:
        """Queues `_call` with one of `team`. If that one is gone for good, another takes over.

        With no `turn`, it goes to the one that has the least to do.
        """
        if not (members := list(team)):
            raise FuserError("Every worker is lost. The trials so far are saved: tune again.")
        if turn is None:
            worker = min(members, key=list(self._busy().values()).count)
        else:
            worker = members[turn % len(members)]

        def work() -> Any:
            try:
                return _call(worker, *call)
            except Gone:
                if worker in team:
                    team.remove(worker)
                return self._submit(team, *call, turn=turn).result()

        self._calls[future := self._threads[worker].submit(work)] = worker
        return future

    def _busy(self) -> dict[Future[Any], Worker]:
        for call in [call for call in list(self._calls) if call.done()]:
            self._calls.pop(call, None)
        return dict(self._calls)

    def _settle(self, job: Job) -> None:
        busy = self._busy()
        wait([call for call in busy if job.minds_builders or busy[call] in self._timers])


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
        while True:
            try:
                return worker.call(method, arguments, timeout)
            except Failure as failure:
                if failure.cause != DOUBT:
                    raise
            worker.call("evaluate_reference", (), UNSCALED_SECONDS)  # not the candidate's time

    try:
        return attempt()
    except Failure as failure:
        if not failure.blameless:
            raise
    return attempt()
