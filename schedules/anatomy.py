"""Earlier names for parts of `fuser_dsl.scheduling`."""

from fuser_dsl.scheduling import Dimensions, tensor
from fuser_dsl.scheduling import Structure as Anatomy
from fuser_dsl.scheduling import structure_of as anatomy
from fuser_dsl.scheduling.structure import READS_PER_OP

__all__ = ["READS_PER_OP", "Anatomy", "Dimensions", "anatomy", "tensor"]
