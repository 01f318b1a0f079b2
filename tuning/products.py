"""Measures whether a kernel with products in it beats the library's, with kernels around them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fuser_dsl import settings
from fuser_dsl.analysis.products import is_product
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning import choice
from fuser_dsl.runtime import kernels, timing
from fuser_dsl.runtime.executor import Executor
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import LIBRARY, Winner

from .budget import LEAST_GAIN


def has_products(math: Math) -> bool:
    return any(map(is_product, math.stages.values()))


@contextmanager
def overriding(setting: str) -> Iterator[None]:
    token = settings.matmul_override.set(setting)
    try:
        yield
    finally:
        settings.matmul_override.reset(token)


def race_library(problem: Problem, args: Sequence[Any], winner: Winner, store: Store) -> None:
    """Stores who is to have these products. The library keeps them unless it is clearly beaten."""
    fused = kernels.compiled(choice.replayed(winner, problem), problem)
    with overriding("library"):
        apart = Executor(problem.math).plan(args)
    times = timing.race({"fused": lambda *given: fused(given), "apart": apart}, args, rounds=5)
    ours, theirs = times["fused"].seconds, times["apart"].seconds
    keeps = ours > theirs * (1 - LEAST_GAIN)
    race = replace(winner, space=LIBRARY, params={}, steps=(), concrete="")
    store.save_winner(replace(race, seconds=theirs, heuristic_seconds=ours, beat_heuristic=keeps))
    settings.invalidate(traces=True)
