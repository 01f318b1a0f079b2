"""Shares one budget among kernels, so that the most time is won back.

After t seconds, a search is taken to have won `gain * (1 - exp(-t / (TRIALS * pace)))`. The sum
is greatest when the last second of every search wins as much as that of any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import exp, inf, log
from typing import NamedTuple

TRIALS = 8  # about how many it takes to win two thirds of what there is
LEAST_GAIN, MOST_GAIN = 0.01, 0.5  # of a kernel's time; any less counts as noise


class Prospect(NamedTuple):
    gain: float  # the seconds that it could save in one call of the model
    pace: float  # the seconds that one candidate takes
    closing: float  # the seconds that judging its finalists takes

    @property
    def rate(self) -> float:
        """What the first second of its search wins."""
        return self.gain / (TRIALS * self.pace)

    def won(self, seconds: float) -> float:
        return self.gain * (1 - exp(-seconds / (TRIALS * self.pace)))


def gain(seconds: float, limit_seconds: float) -> float:
    """What lies above the copy limit. A kernel that is far above it is bound by something else."""
    return min(max(seconds - limit_seconds, LEAST_GAIN * seconds), MOST_GAIN * seconds)


def shares(prospects: Sequence[Prospect], seconds: float) -> list[float]:
    """How long each may search, before it closes. Those with none need no time to close."""
    if seconds == inf:
        return [inf] * len(prospects)
    ranked = sorted((p for p in enumerate(prospects) if p[1].gain), key=lambda p: -p[1].rate)
    plans = (_levelled(dict(ranked[:count]), seconds) for count in range(1, len(ranked) + 1))
    best = max(
        (plan for plan in plans if min(plan.values()) > 0),
        key=lambda plan: sum(prospects[number].won(t) for number, t in plan.items()),
        default={},
    )
    return [best.get(number, 0) for number in range(len(prospects))]


def _levelled(chosen: dict[int, Prospect], seconds: float) -> dict[int, float]:
    """The times after which all win at one rate. One that is negative cannot be had."""
    spare = seconds - sum(p.closing for p in chosen.values())
    weighted = sum(p.pace * log(p.rate) for p in chosen.values())
    level = (weighted - spare / TRIALS) / sum(p.pace for p in chosen.values())
    return {number: TRIALS * p.pace * (log(p.rate) - level) for number, p in chosen.items()}
