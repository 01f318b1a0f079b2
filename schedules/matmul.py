"""Matrix products, with what comes after them.

There are three kinds of kernel. On tensor cores a block takes one tile of the result after another.
With few rows the product is bound by memory, and is a reduction. The CPU packs panels, and keeps a
small tile in registers.
"""

from __future__ import annotations

from typing import Any, Protocol

from fuser_dsl import FusionDefinition
from fuser_dsl.scheduling import (
    Math,
    Problem,
    ProductProblem,
    Scheduler,
    Space,
    count_products,
    products_of,
)

from . import matmul_panels, matmul_rows, matmul_tiles


class _Kind(Protocol):
    """A module that schedules one kind of kernel."""

    def why_not(self, product: ProductProblem) -> str | None: ...
    def why_slower(self, product: ProductProblem) -> str | None: ...
    def suggest(self, product: ProductProblem) -> Any: ...
    def space(self, product: ProductProblem) -> Space: ...
    def schedule(self, product: ProductProblem, params: Any) -> FusionDefinition: ...


def _kind(product: ProductProblem) -> _Kind:
    if not product.problem.target.is_cuda:
        return matmul_panels
    return matmul_tiles if matmul_rows.why_not(product) else matmul_rows


class Matmul(Scheduler[Any]):
    name, priority = "matmul", 5

    def why_not(self, math: Math) -> str | None:
        return (
            products_of(math).irregularity if count_products(math) else "it has no matrix product"
        )

    def why_not_for(self, problem: Problem) -> str | None:
        product = ProductProblem(problem)
        return _kind(product).why_not(product) if product.k else "its sum is over nothing"

    def why_slower(self, problem: Problem) -> str | None:
        return _kind(product := ProductProblem(problem)).why_slower(product)

    def suggest(self, problem: Problem) -> Any:
        return _kind(product := ProductProblem(problem)).suggest(product)

    def space(self, problem: Problem) -> Space:
        return _kind(product := ProductProblem(problem)).space(product)

    def schedule(self, problem: Problem, params: Any) -> FusionDefinition:
        return _kind(product := ProductProblem(problem)).schedule(product, params)
