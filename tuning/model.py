"""The cost model: gradient-boosted trees that guess which candidates are worth timing.

Searches of different sizes share one scale, a trial's speed over the best of its own search. One
forest learns that from past searches. A second, refitted after every measurement, learns how the
current search departs from the first, which counts only as far as it has been right.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from fuser_dsl.store.records import Trial

Features = Mapping[str, float]
Vector = NDArray[np.float32]

_TREES = {"nthread": 1, "verbosity": 0, "max_bin": 64, "min_child_weight": 0}
PRIOR = {**_TREES, "max_depth": 6, "eta": 0.15, "colsample_bynode": 0.5}, 80
CORRECTION = {**_TREES, "max_depth": 3, "eta": 0.25, "colsample_bynode": 0.3}, 24
DOUBT = 0.05  # a ridge term: about what two or three trials weigh
WITHOUT_XGBOOST = (
    "XGBoost is not installed, so the tuner searches without its cost model and needs more trials. "
    "Run pip install xgboost-cpu."
)


def cost_model(history: Iterable[Sequence[Trial]], seed: int) -> CostModel | None:
    """None without XGBoost, which is optional since each of its packages may damage another."""
    if find_spec("xgboost"):
        return CostModel(history, seed)
    warnings.warn(WITHOUT_XGBOOST, stacklevel=1)
    return None


class CostModel:
    def __init__(self, history: Iterable[Sequence[Trial]], seed: int) -> None:
        self._random = np.random.default_rng(seed)
        searches = [search for search in history if len(search) > 1]
        self._prior = None
        if searches:
            rows = [trial.features for search in searches for trial in search]
            speeds = np.concatenate([_speeds(search) for search in searches])
            self._prior = _Forest(rows, speeds, speeds, *PRIOR, seed)

    def scores(self, candidates: Sequence[Features], trials: Sequence[Trial]) -> Vector:
        """How fast each candidate may be, given the `trials` of this search. More is better."""
        if len(trials) < 2:
            return self._expected(candidates)
        rows, speeds = [trial.features for trial in trials], _speeds(trials)
        expected = self._expected(rows)
        trust = _trust(expected, speeds)
        # Each forest splits on a different draw of features, which is how the search explores.
        seed = int(self._random.integers(2**31))
        correction = _Forest(rows, speeds - trust * expected, 0.1 + speeds, *CORRECTION, seed)
        return trust * self._expected(candidates) + correction(candidates)

    def _expected(self, rows: Sequence[Features]) -> Vector:
        return self._prior(rows) if self._prior else np.zeros(len(rows), np.float32)


class _Forest:
    """Features go by name, so trials stored by any version can train it."""

    def __init__(
        self,
        rows: Sequence[Features],
        labels: Vector,
        weights: Vector,
        settings: Mapping[str, object],
        trees: int,
        seed: int,
    ) -> None:
        import xgboost

        self._names = sorted({name for row in rows for name in row})
        data = xgboost.DMatrix(self._matrix(rows), labels, weight=weights, nthread=1)
        self._booster = xgboost.train({**settings, "seed": seed}, data, trees)

    def __call__(self, rows: Sequence[Features]) -> Vector:
        return np.asarray(self._booster.inplace_predict(self._matrix(rows)), np.float32)

    def _matrix(self, rows: Sequence[Features]) -> Vector:
        return np.array([[row.get(name, np.nan) for name in self._names] for row in rows], "f")


def _trust(expected: Vector, speeds: Vector) -> float:
    """How far the past has foretold this search: a slope in [0, 1], a half until it shows."""
    x, y = expected - expected.mean(), speeds - speeds.mean()
    return float(np.clip((x @ y + DOUBT / 2) / (x @ x + DOUBT), 0, 1))


def _speeds(trials: Sequence[Trial]) -> Vector:
    """Squared, since telling good from best matters more than bad from worse. Failures get 0."""
    speeds = np.array([1 / trial.seconds if trial.seconds else 0 for trial in trials])
    return np.asarray(np.square(speeds / (speeds.max() or 1)), np.float32)
