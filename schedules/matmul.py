"""Matrix products, with what comes after them.

There are three kinds of kernel. On tensor cores a block takes one tile of the result after another.
With few rows the product is bound by memory, and is a reduction. The CPU packs panels, and keeps a
small tile in registers.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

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


def _kind(product: ProductProblem) -> ModuleType:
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
        if not product.k:
            return "its sum is over nothing"
        reason: str | None = _kind(product).why_not(product)
        return reason

    def why_slower(self, problem: Problem) -> str | None:
        product = ProductProblem(problem)
        reason: str | None = _kind(product).why_slower(product)
        return reason

    def suggest(self, problem: Problem) -> Any:
        return _kind(product := ProductProblem(problem)).suggest(product)

    def space(self, problem: Problem) -> Space:
        space: Space = _kind(product := ProductProblem(problem)).space(product)
        return space

    def schedule(self, problem: Problem, params: Any) -> FusionDefinition:
        fd: FusionDefinition = _kind(product := ProductProblem(problem)).schedule(product, params)
        return fd
