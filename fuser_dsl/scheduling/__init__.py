"""All that the author of a scheduler needs: the base class, the problem, analyses and recipes.

The built-in schedulers use nothing else, apart from the names in `fuser_dsl` itself.
"""

from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.problem import CPU_CACHE_LINE, GPU_CACHE_LINE, WARP, Problem, Target
from fuser_dsl.scheduling import recipes, siblings, sizing
from fuser_dsl.scheduling.base import MAY_BE_ZERO, Scheduler, Space
from fuser_dsl.scheduling.chains import Chain, chain_of
from fuser_dsl.scheduling.factors import count_products
from fuser_dsl.scheduling.products import ProductProblem, Products, products_of
from fuser_dsl.scheduling.reuse import Reused, reused_stages
from fuser_dsl.scheduling.streams import Stream, Traffic, traffic
from fuser_dsl.scheduling.structure import (
    Dimensions,
    Structure,
    definition_of,
    structure_of,
    tensor,
)
from fuser_dsl.scheduling.tilings import Tiling

__all__ = [
    "CPU_CACHE_LINE",
    "GPU_CACHE_LINE",
    "MAY_BE_ZERO",
    "WARP",
    "Chain",
    "Dimensions",
    "Expr",
    "Math",
    "Problem",
    "ProductProblem",
    "Products",
    "Reused",
    "Scheduler",
    "Space",
    "Stream",
    "Structure",
    "Target",
    "Tiling",
    "Traffic",
    "chain_of",
    "count_products",
    "definition_of",
    "products_of",
    "recipes",
    "reused_stages",
    "siblings",
    "sizing",
    "structure_of",
    "tensor",
    "traffic",
]
