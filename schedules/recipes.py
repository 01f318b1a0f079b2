"""Earlier names for parts of `fuser_dsl.scheduling`."""

from fuser_dsl.scheduling.recipes import *  # noqa: F403
from fuser_dsl.scheduling.recipes import propagate, split_inner, split_outer

carve, deal, spread = split_inner, split_outer, propagate
