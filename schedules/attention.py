"""Attention of any kind, and its gradients: products that feed products, as one kernel.

A block takes some rows, and goes through the keys a tile at a time. It makes that tile of scores,
does to it whatever the math says, and adds its product with the values to the rows' sums. Tiles
that a mask of indices rules out are skipped. With few rows, blocks also share out the keys.
"""

from __future__ import annotations

from typing import Any, Protocol

from fuser_dsl import FusionDefinition
from fuser_dsl.scheduling import Chain, Math, Problem, Scheduler, Space, chain_of, count_products

from . import attention_panels, attention_rows, attention_tiles


class _Kind(Protocol):
    """A module that schedules one kind of kernel."""

    def why_not(self, problem: Problem, chain: Chain) -> str | None: ...
    def why_slower(self, problem: Problem, chain: Chain) -> str | None: ...
    def suggest(self, problem: Problem, chain: Chain) -> Any: ...
    def space(self, problem: Problem, chain: Chain) -> Space: ...
    def schedule(self, problem: Problem, params: Any) -> FusionDefinition: ...


def _kind(problem: Problem) -> _Kind:
    if not problem.target.is_cuda:
        return attention_panels
    chain = chain_of(problem.math)
    kinds: list[_Kind] = [attention_tiles, attention_rows]
    return next((kind for kind in kinds if not kind.why_not(problem, chain)), kinds[0])


class Attention(Scheduler[Any]):
    name, priority = "attention", 6

    def why_not(self, math: Math) -> str | None:
        if count_products(math) < 2:
            return "no matrix product feeds another"
        return chain_of(math).irregularity

    def why_not_for(self, problem: Problem) -> str | None:
        chain = chain_of(problem.math)
        sums = (*chain.inner, *chain.outer)
        if not all(chain.size(problem, part, n) for part in ("n", "d") for n in sums):
            return "a sum is over nothing"
        return _kind(problem).why_not(problem, chain)

    def why_slower(self, problem: Problem) -> str | None:
        return _kind(problem).why_slower(problem, chain_of(problem.math))

    def suggest(self, problem: Problem) -> Any:
        return _kind(problem).suggest(problem, chain_of(problem.math))

    def space(self, problem: Problem) -> Space:
        return _kind(problem).space(problem, chain_of(problem.math))

    def schedule(self, problem: Problem, params: Any) -> FusionDefinition:
        return _kind(problem).schedule(problem, params)
