"""Which candidate to time next. Optuna proposes, and the cost model picks among the proposals.

A search measures nothing itself, so the same code drives real workers and replays saved timings.
"""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import inf, log

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from fuser_dsl import ScheduleError
from fuser_dsl.runtime.store_records import Point, Trial
from tuning.model import CostModel
from tuning.spaces import Candidate, Space

BREADTH = 8  # new proposals lowered for each candidate that is timed, if time allows
LEADERS = 2  # how many of the best trials have their neighbours proposed
FAILED = 10.0  # Optuna minimises log seconds, and is told this of a failure

Position = tuple[int, ...]  # for each knob, the number of its value


class Search:
    def __init__(
        self,
        space: Space,
        model: CostModel | None,
        starts: Iterable[Point] = (),
        seed: int = 0,
        refused: Callable[[Point, ScheduleError], None] = lambda point, error: None,
    ) -> None:
        """It times `starts` first. With no model, it times all that Optuna proposes."""
        self._space, self._model, self._refused = space, model, refused
        self._starts = list(starts)
        self._random = random.Random(seed)
        self._study = _study(seed)
        self._visited: set[Position] = set()
        self._digests: set[str] = set()
        self._proposed: dict[Candidate, optuna.Trial] = {}
        self._waiting: list[Candidate] = []
        self._trials: list[Trial] = []
        self.illegal = self.duplicates = 0

    def remember(self, trial: Trial) -> None:
        """Takes in a trial that this search did not ask for, such as an earlier run's."""
        position = self._position(trial.params)
        if position not in self._visited:
            self._visited.add(position)
            self._study.tell(self._ask(position)[1], _objective(trial))
        if trial.features:
            self._trials.append(trial)
            with suppress(ScheduleError):
                self._digests.add(self._space.candidate(trial.params).digest)

    def ask(self, patience: float = inf, deadline: float = inf) -> Candidate | None:
        """The most promising candidate, or None if none is left or turns up by `deadline`.

        Once it has a choice, it looks for more for at most `patience` seconds.
        """
        while self._starts:
            if start := self._lowered(*self._ask(self._position(self._starts.pop(0)))):
                return start
        hurry = time.monotonic() + patience
        wanted = len(self._waiting) + (BREADTH if self._model else 1)
        for position, trial in self._proposals():
            if candidate := self._lowered(position, trial):
                self._waiting.append(candidate)
            now, found = time.monotonic(), len(self._waiting)
            if found >= wanted or now > deadline or (found > 1 and now > hurry):
                break
        if not self._waiting:
            return None
        if self._model is None:
            return self._waiting.pop()
        scores = self._model.scores([c.features for c in self._waiting], self._trials)
        return self._waiting.pop(int(scores.argmax()))

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        self._study.tell(self._proposed.pop(candidate), _objective(trial))
        self._trials.append(trial)

    def _proposals(self) -> Iterator[tuple[Position, optuna.Trial]]:
        """Optuna's, in turn with the neighbours of the leaders, until every point is visited."""
        neighbours = self._neighbours() if self._model else iter(())
        while True:
            if (position := next(neighbours, None)) is not None:
                yield self._ask(position)
            position, trial = self._ask()
            if position in self._visited:  # a small space makes any sampler repeat itself
                self._study.tell(trial, state=TrialState.FAIL)
                if (other := self._unvisited_near(position)) is None:
                    return
                position, trial = self._ask(other)
            yield position, trial

    def _neighbours(self) -> Iterator[Position]:
        """The unvisited points that differ from a leader in one knob, small turns first."""
        timed = sorted((t for t in self._trials if t.seconds), key=lambda t: t.seconds or inf)
        for leader in timed[:LEADERS]:
            centre = self._position(leader.params)
            turns = [(k, n) for k, count in enumerate(self._counts()) for n in range(count)]
            turns.sort(key=lambda turn: (abs(turn[1] - centre[turn[0]]), self._random.random()))
            for knob, number in turns:
                position = (*centre[:knob], number, *centre[knob + 1 :])
                if position not in self._visited:
                    yield position

    def _unvisited_near(self, start: Position) -> Position | None:
        counts, walk = self._counts(), list(start)
        for _ in range(8 * len(counts)):
            knob = self._random.randrange(len(counts))
            walk[knob] = self._random.randrange(counts[knob])
            if tuple(walk) not in self._visited:
                return tuple(walk)
        return next(
            (p for p in itertools.product(*map(range, counts)) if p not in self._visited), None
        )

    def _lowered(self, position: Position, trial: optuna.Trial) -> Candidate | None:
        """The candidate at `position`, unless it is illegal or makes a kernel seen before."""
        candidate = None
        if position not in self._visited:
            self._visited.add(position)
            knobs = self._space.knobs.items()
            point = {name: values[n] for (name, values), n in zip(knobs, position, strict=False)}
            try:
                candidate = self._space.candidate(point)
            except ScheduleError as error:
                self.illegal += 1
                self._refused(point, error)
        if candidate is None or candidate.digest in self._digests:
            self.duplicates += candidate is not None
            self._study.tell(trial, state=TrialState.FAIL)
            return None
        self._digests.add(candidate.digest)
        self._proposed[candidate] = trial
        return candidate

    def _ask(self, position: Position | None = None) -> tuple[Position, optuna.Trial]:
        """Opens a trial of the study, at `position` or where the sampler likes."""
        counts = dict(zip(self._space.knobs, self._counts(), strict=True))
        if position is not None:
            self._study.enqueue_trial(dict(zip(counts, position, strict=False)))
        ranges: dict[str, BaseDistribution] = {
            name: IntDistribution(0, count - 1) for name, count in counts.items()
        }
        trial = self._study.ask(ranges)
        params = trial.params
        return tuple(params[name] for name in counts), trial

    def _counts(self) -> list[int]:
        return [len(values) for values in self._space.knobs.values()]

    def _position(self, point: Point) -> Position:
        """The position nearest to `point`, which may come from another shape's space."""
        knobs, first = self._space.knobs, self._space.first
        return tuple(_closest(knobs[name], point.get(name), first.get(name)) for name in knobs)


def _closest(values: Sequence[object], wanted: object, default: object) -> int:
    if wanted in values:
        return values.index(wanted)
    gaps = [abs(x - wanted) if type(x) is int and type(wanted) is int else inf for x in values]
    if min(gaps) < inf:
        return gaps.index(min(gaps))
    return values.index(default) if default in values else 0


def _objective(trial: Trial) -> float:
    return log(trial.seconds) if trial.seconds else FAILED


def _study(seed: int) -> optuna.Study:
    sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=seed, constant_liar=False)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
