"""A fusion compiler: declare math, schedule it or let heuristics do so, and run it."""

import sys

from fuser_dsl._bench import bench
from fuser_dsl.errors import DefinitionError, FuserError, InputError, ScheduleError
from fuser_dsl.frontend import ops, schedule
from fuser_dsl.frontend.definition import FusionDefinition
from fuser_dsl.frontend.tensor import TensorView
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.pytorch.fused import fuse
from fuser_dsl.pytorch.naming import named
from fuser_dsl.runtime.stats import stats

__all__ = [
    "DataType",
    "DefinitionError",
    "FuserError",
    "FusionDefinition",
    "InputError",
    "MemoryType",
    "ParallelType",
    "ScheduleError",
    "TensorView",
    "bench",
    "fuse",
    "named",
    "ops",
    "schedule",
    "stats",
]

# As `os` does for `os.path`, so that `from fuser_dsl.ops import add` works.
sys.modules.update({f"{__name__}.ops": ops, f"{__name__}.schedule": schedule})
