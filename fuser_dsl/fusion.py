"""The names of nvFuser's first direct bindings, for `from fuser_dsl import fusion`."""

from fuser_dsl.compat.builders import FusionGuard, TensorViewBuilder
from fuser_dsl.compat.fusion import Fusion
from fuser_dsl.compat.options import CacheOp, LoadStoreOpType
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.language import ops, schedule
from fuser_dsl.language.executors import FusionExecutorCache, KernelExecutor
from fuser_dsl.language.inspection.domains import IterDomain, TensorDomain
from fuser_dsl.language.tensor import TensorView

__all__ = [
    "CacheOp",
    "DataType",
    "Fusion",
    "FusionExecutorCache",
    "FusionGuard",
    "IterDomain",
    "KernelExecutor",
    "LoadStoreOpType",
    "MemoryType",
    "ParallelType",
    "TensorDomain",
    "TensorView",
    "TensorViewBuilder",
    "ops",
    "schedule",
]
