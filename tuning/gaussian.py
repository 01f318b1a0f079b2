"""A Gaussian process over the candidates of one search, which learns from very few trials.

Two candidates are alike if their params are, or the counts taken from their loop nests. It is
fitted to how the trials depart from what past searches foretold, and it learns how far to believe
those: their forecast enters with an uncertain slope.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .features import PARAM, Features, is_of_params

Array = NDArray[np.float64]

SPREAD, NOISE = 0.25, 0.03  # of speeds, where the leader's is 1: among candidates, and of a timing
SLOPE, SLOPE_VARIANCE = 0.7, 0.1
PARAM_REACH = 1.5  # the doublings of a param over which a trial still says much
COUNT_REACH, FARTHEST = 12.0, 4.0  # likewise, summed over all counts; and the most that one adds
ADDITIVE = 0.6  # the share of the params' effect that each has by itself
COUNTS = 0.7  # the share of the likeness that counts decide, where they are known
OPTIMISM = 1.0  # standard deviations


def upper_bounds(
    rows: Sequence[Features], forecasts: Array, speeds: Array, known: int, lowered: bool
) -> Array:
    """How fast each of `rows[known:]` may be. The first rows have been timed at `speeds`.

    The rest of `rows[:known]` are about to be, so there is less to learn near them.
    """
    likeness = _by_params(rows, known)
    if lowered:
        likeness += COUNTS * (_by_counts(rows, known) - likeness)
    covariance = SPREAD**2 * likeness + 1 + SLOPE_VARIANCE * np.outer(forecasts, forecasts[:known])
    inner, outer = covariance[:known] + NOISE**2 * np.eye(known), covariance[known:]
    timed, means = len(speeds), SLOPE * forecasts
    weights = np.linalg.solve(inner[:timed, :timed], speeds - means[:timed])
    explained = (outer * np.linalg.solve(inner, outer.T).T).sum(1)
    variances = SPREAD**2 + 1 + SLOPE_VARIANCE * forecasts[known:] ** 2 - explained
    expected = means[known:] + outer[:, :timed] @ weights
    return np.asarray(expected + OPTIMISM * np.sqrt(variances.clip(0)))


def _by_params(rows: Sequence[Features], known: int) -> Array:
    names = {name for row in rows for name in row if name.startswith(PARAM)}
    doublings = np.arcsinh(_varying(rows, names)) / np.log(2)
    if not doublings.size:
        return np.ones((len(rows), known))
    each = np.exp(-_gaps(doublings, known) / PARAM_REACH)
    return np.asarray(ADDITIVE * each.mean(-1) + (1 - ADDITIVE) * each.prod(-1))


def _by_counts(rows: Sequence[Features], known: int) -> Array:
    counts = abs(_varying(rows, {name for row in rows for name in row if not is_of_params(name)}))
    gaps = _gaps(np.log2(counts + 1e-3 * counts.mean(0)), known)
    return np.asarray(np.exp(-gaps.clip(max=FARTHEST).sum(-1) / COUNT_REACH))


def _varying(rows: Sequence[Features], names: set[str]) -> Array:
    ordered = sorted(names)
    matrix = np.array([[row.get(name, 0) for name in ordered] for row in rows], np.float64)
    return matrix[:, (matrix != matrix[0]).any(0)]


def _gaps(matrix: Array, known: int) -> Array:
    return abs(matrix[:, None] - matrix[None, :known])
