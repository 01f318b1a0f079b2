"""Earlier names for parts of `fuser_dsl.scheduling`."""

from fuser_dsl.scheduling import Dimensions, tensor
from fuser_dsl.scheduling import Structure as Anatomy
from fuser_dsl.scheduling import structure_of as anatomy

__all__ = ["Anatomy", "Dimensions", "anatomy", "tensor"]
