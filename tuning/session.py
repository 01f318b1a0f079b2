"""One run of the tuner: survey the kernels, share the budget, search, and judge the finalists."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from itertools import islice
from math import inf

from fuser_dsl import FuserError, ScheduleError, lowering
from fuser_dsl.planning import choice
from fuser_dsl.runtime import binaries as kernel_cache
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import MANUAL, Point, Trial, Winner, show_shapes

from . import budget, prior
from .binaries import Binary
from .model import cost_model
from .pool import UNSCALED_SECONDS, Pool, outcome
from .progress import Standing
from .results import KernelResult
from .runner import FINAL_ROUNDS, ROUND_SECONDS, Baseline, Final, Job
from .search import Search
from .spaces import Candidate
from .tasks import Task
from .workers import Failure

AT_THE_LIMIT = 1.02  # a heuristic this close to a plain copy is left alone
FEWEST_TRIALS = 4  # for the kernel with most to gain, however short the budget
NEAR_STARTS = 2
FINALISTS = 3
BATCH = 4  # candidates chosen before any is timed; later, half as many as there are trials
SHORTEST_CUT = 1.0  # seconds that a compile gets, however near the deadline
SLACK, SHORTEST_TIMEOUT = 10, 10.0  # a call may take 10 times as long as the heuristic's, or 10 s


@dataclass(frozen=True)
class Settings:
    deadline: float  # on the monotonic clock; infinite if only trials count
    trials: int | None  # for each kernel
    seed: int
    force: bool
    on_trial: Callable[[Trial], object] | None
    report: Callable[[Standing], None]


def run(tasks: Sequence[Task], pool: Pool, store: Store, settings: Settings) -> list[KernelResult]:
    """After Ctrl-C, the results end with the best so far of the search that it interrupted."""
    searches = [_KernelSearch(task, pool, store, settings) for task in tasks]
    if len(searches) == 1 and settings.trials is None:  # of several, any may deserve no search
        searches[0].look_ahead()
    pool.wait_until_started()
    for search in searches:
        search.survey()
    searches.sort(key=lambda search: -search.prospect.rate)
    results = []
    for number, search in enumerate(searches):
        now = time.monotonic()
        share = budget.shares([s.prospect for s in searches[number:]], settings.deadline - now)[0]
        results.append(search.run(now + share, FEWEST_TRIALS if number == 0 else 0))
        if results[-1].status == "interrupted":
            break
    return results


class _KernelSearch:
    def __init__(self, task: Task, pool: Pool, store: Store, settings: Settings) -> None:
        self._task, self._pool, self._store, self._settings = task, pool, store, settings
        self._trials = [] if settings.force else store.trials(task.key, task.space.name)
        self._building: dict[Future[Binary], Candidate] = {}
        self._hurried: set[Future[Binary]] = set()  # a later search may give these more time
        self._built: dict[frozenset[object], tuple[Candidate, Binary]] = {}
        self._measured = 0
        self._is_manual = task.space.name.startswith(MANUAL)
        heuristic = task.heuristic()
        self._heuristic = heuristic and pool.build(task.problem, heuristic.steps, UNSCALED_SECONDS)
        # The heuristic is a point of a scheduler's space, but not of a hand schedule's.
        self._incumbent = None if self._is_manual else heuristic
        self._search: Search | None = None

    def look_ahead(self) -> None:
        """While the workers start, gives each a candidate that past searches speak for."""
        if self._trials or not self._incumbent or not self._pool.is_starting:
            return
        search = self._search = self._new_search()
        search.expect(self._incumbent)
        for _ in range(self._pool.width - 1):  # one has the heuristic
            if self._pool.is_starting and time.monotonic() < (deadline := self._settings.deadline):
                self._build_next(search, inf, deadline, SHORTEST_TIMEOUT)
        self._hurried.update(self._building)

    def survey(self) -> None:
        """Times the heuristic, which says what there is to gain and how long to wait."""
        task, pool, settings, build = self._task, self._pool, self._settings, self._heuristic
        try:
            self._job = Job.of(task.problem, task.args, build.result() if build else None)
            self._baseline: Baseline = pool.ask(self._job, "baseline", timeout=UNSCALED_SECONDS)
        except Failure as failure:
            raise FuserError(f"Cannot tune {self}: the heuristic failed ({failure}).") from None
        baseline, building_seconds = self._baseline, self._baseline.build_seconds
        self._build_timeout = max(SHORTEST_TIMEOUT, 3 * SLACK * building_seconds)
        self._time_timeout = max(SHORTEST_TIMEOUT, SLACK * baseline.wall_seconds)
        self._is_settled = (
            baseline.seconds <= AT_THE_LIMIT * baseline.limit_seconds
            and settings.trials is None
            and not self._is_manual
        )
        gain = task.calls * budget.gain(baseline.seconds, baseline.limit_seconds)
        pace = baseline.wall_seconds + building_seconds / min(pool.width, BATCH)
        closing = (FINALISTS + 2) * (FINAL_ROUNDS + 2) * max(ROUND_SECONDS, baseline.seconds)
        self.prospect = budget.Prospect(0 if self._is_settled else gain, pace, closing)
        if self._incumbent and all(t.params != self._incumbent.params for t in self._trials):
            trial = self._record(self._incumbent, baseline.seconds)
            if self._search:
                self._search.tell(self._incumbent, trial)

    def __str__(self) -> str:
        return f"{self._task.summary} for {show_shapes(self._task.key.shapes)}"

    def run(self, deadline: float, fewest: int) -> KernelResult:
        task, status, search = self._task, "at the limit", None
        self._report()
        try:
            if not self._is_settled:
                status = "budget spent"
                if fewest or time.monotonic() < deadline:
                    search = self._search or self._new_search()
                    status = self._explore(search, deadline, fewest)
            wait(self._building)  # or their builders would have to be stopped, and start anew
        except KeyboardInterrupt:
            if not any(trial.seconds for trial in self._trials):
                raise
            status = "interrupted"
        winner = replace(self._judge(), finished=status != "interrupted")
        if winner.finished:
            self._store.save_winner(winner)
        else:
            self._store.merge([winner])  # which keeps the winner of an earlier, finished search
        self._keep_binary(winner)
        skipped = (search.illegal, search.duplicates) if search else ()
        return KernelResult(winner, self._trials, task.calls, status, self._measured, *skipped)

    def _new_search(self) -> Search:
        task, seed = self._task, self._settings.seed
        history = self._store.history(task.key.hardware)
        history.pop((task.key, task.space.name), None)
        near = choice.nearest_first(task.key, choice.known_winners(task.key.math)[0])
        starts = [w.params for w in near if w.space == task.space.name][:NEAR_STARTS]
        shipped = [past.trials for past in prior.relevant(task.key.hardware, task.space.name)]
        model = cost_model([*shipped, *history.values()], seed)
        search = Search(task.space, model, [task.space.first, *starts], seed, self._refused)
        for trial in self._trials:
            search.remember(trial)
        return search

    def _explore(self, search: Search, deadline: float, fewest: int) -> str:
        """Times candidates until one more would end past `deadline`. Says why it stopped.

        A GPU times those that are built while others compile. The CPU waits for them all.
        """
        pace = 2 * self.prospect.pace  # the seconds that one more takes, proposing included
        building = self._building
        while True:
            started, done = time.monotonic(), sum(bool(t.features) for t in self._trials)
            # A hand schedule has no heuristic to fall back on: go on until some setting works.
            owed = max(fewest - done, 0 if any(t.seconds for t in self._trials) else 1)
            affordable = max(owed, (deadline - started) / pace)
            allowed = (self._settings.trials or inf) - done
            size = int(min(self._pool.width, max(BATCH, done // 2), allowed, affordable))
            # Choosing may take as long as measuring. With no deadline, it is never hurried.
            patience = self.prospect.pace if deadline < inf else inf
            timeout = self._compile_limit(deadline - started, bool(owed))
            for _ in range(size - len(building)):
                self._build_next(search, patience, inf if owed else deadline, timeout)
            if not building:
                has_time = size > 0 and (owed or time.monotonic() < deadline)
                return "space exhausted" if has_time else "budget spent"
            wait(
                building, return_when=ALL_COMPLETED if self._job.minds_builders else FIRST_COMPLETED
            )
            ended = {build: building.pop(build) for build in list(building) if build.done()}
            fair = (b for b in ended if b not in self._hurried or not _hung(outcome(b)))
            self._measure(search, [(ended[build], outcome(build)) for build in fair])
            pace = min(2 * pace, (time.monotonic() - started) / len(ended))

    def _build_next(self, search: Search, patience: float, deadline: float, timeout: float) -> None:
        if candidate := search.ask(patience, deadline):
            build = self._pool.build(self._task.problem, candidate.steps, timeout)
            self._building[build] = candidate
            self._hurried.update([build] * (timeout < SHORTEST_TIMEOUT))

    def _compile_limit(self, seconds_left: float, is_owed: bool) -> float:
        least = SHORTEST_TIMEOUT if is_owed else SHORTEST_CUT + self._baseline.build_seconds
        return min(self._build_timeout, max(seconds_left, least))

    def _keep_binary(self, winner: Winner) -> None:
        """Spares the runtime from compiling it again, unless another machine built it."""
        if self._pool.is_local and (built := self._built.get(_label(winner.params))):
            problem = self._task.problem
            program = lowering.lower(choice.replayed(winner, problem), problem)
            kernel_cache.write_whole(kernel_cache.path_of(program), built[1].library)

    def _measure(self, search: Search, batch: list[tuple[Candidate, Binary | Failure]]) -> None:
        built = []
        for candidate, binary in batch:
            if isinstance(binary, Failure):
                search.tell(candidate, self._record(candidate, binary))
            else:
                built.append((candidate, binary))
        binaries = [binary for _, binary in built]
        for number, ratio in self._pool.time(self._job, binaries, self._time_timeout):
            candidate = built[number][0]
            self._built[_label(candidate.params)] = built[number]
            result = ratio if isinstance(ratio, Failure) else ratio * self._baseline.seconds
            search.tell(candidate, self._record(candidate, result))

    def _record(self, candidate: Candidate, result: float | Failure) -> Trial:
        seconds, failure = (None, str(result)) if isinstance(result, Failure) else (result, None)
        self._measured += 1
        return self._save(Trial(candidate.params, seconds, failure, candidate.features))

    def _refused(self, point: Point, error: ScheduleError) -> None:
        """Schedulers offer illegal points on purpose. A user may want to see why theirs are."""
        if self._is_manual:
            self._save(Trial(point, None, f"illegal: {error}", {}))

    def _save(self, trial: Trial) -> Trial:
        self._store.save_trial(self._task.key, self._task.space.name, trial)
        self._trials = [t for t in self._trials if t.params != trial.params] + [trial]
        self._report()
        if self._settings.on_trial:
            self._settings.on_trial(trial)
        return trial

    def _report(self) -> None:
        self._settings.report(Standing(str(self), self._trials, self._baseline.seconds))

    def _judge(self) -> Winner:
        """Re-times the fastest few beside the heuristic, which stays unless clearly beaten."""
        heuristic, baseline, finalists = self._incumbent, self._baseline, self._finalists()
        if heuristic and not finalists:
            return self._winner(
                heuristic, baseline.seconds, baseline.seconds, baseline.limit_seconds
            )
        if not finalists:
            failure = next((t.failure for t in self._trials if t.failure), None)
            raise ScheduleError(f"No setting that was tried works for {self}. The first: {failure}")
        try:
            binaries, timeout = [binary for _, binary in finalists], FINALISTS * self._time_timeout
            final: Final = self._pool.ask(self._job, "final", binaries, timeout=timeout)
        except Failure as failure:
            # The finalist at fault is unknown, so each must show again that it works.
            outcomes = list(self._pool.time(self._job, binaries, self._time_timeout))
            faulty = [(n, result) for n, result in outcomes if isinstance(result, Failure)]
            if not faulty:
                raise FuserError(f"Re-timing the finalists of {self} failed ({failure}).") from None
            for number, fault in faulty:
                self._record(finalists[number][0], fault)
            return self._judge()
        best = min(range(len(finalists)), key=final.seconds.__getitem__)
        candidate, seconds = finalists[best][0], final.seconds[best]
        beaten = 1 - seconds / final.heuristic_seconds > max(budget.LEAST_GAIN, final.noises[best])
        if heuristic and not beaten:
            candidate, seconds = heuristic, final.heuristic_seconds
        return self._winner(
            candidate, seconds, final.heuristic_seconds, final.limit_seconds, beaten
        )

    def _finalists(self) -> list[tuple[Candidate, Binary]]:
        incumbent = self._incumbent and self._incumbent.params
        timed = [t for t in self._trials if t.seconds and t.params != incumbent]
        timed.sort(key=lambda trial: trial.seconds or inf)
        built = (self._built.get(_label(t.params)) or self._rebuilt(t) for t in timed)
        return list(islice(filter(None, built), FINALISTS))

    def _rebuilt(self, trial: Trial) -> tuple[Candidate, Binary] | None:
        """An earlier run's trial, if it is still legal and right."""
        try:
            candidate = self._task.space.candidate(trial.params)
            building = self._pool.build(self._task.problem, candidate.steps, self._build_timeout)
            self._pool.ask(self._job, "time", building.result(), timeout=self._time_timeout)
        except (ScheduleError, Failure):
            return None
        return candidate, building.result()

    def _winner(
        self, best: Candidate, seconds: float, heuristic: float, limit: float, beaten: bool = False
    ) -> Winner:
        task = self._task
        described = task.key, task.space.name, task.summary, best.params, best.steps
        return Winner(*described, seconds, heuristic, limit, beaten, True, task.concrete)


def _hung(build: Binary | Failure) -> bool:
    return isinstance(build, Failure) and build.cause == "hang"


def _label(params: Point) -> frozenset[object]:
    return frozenset(params.items())
