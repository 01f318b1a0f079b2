"""The names of nvFuser's first direct bindings, for `from fuser_dsl import fusion`."""

from fuser_dsl.frontend import ops, schedule
from fuser_dsl.frontend.nvfuser import fusion as _direct
from fuser_dsl.frontend.nvfuser.domains import IterDomain, TensorDomain
from fuser_dsl.frontend.nvfuser.executors import FusionExecutorCache, KernelExecutor
from fuser_dsl.frontend.nvfuser.fusion import FusionGuard, TensorViewBuilder
from fuser_dsl.frontend.nvfuser.options import CacheOp, LoadStoreOpType
from fuser_dsl.frontend.tensor import TensorView
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.schedule import MemoryType, ParallelType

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


class Fusion(_direct.Fusion):
    """`fuser_dsl.Fusion`, except that `print_math` also prints."""

    def print_math(self, from_outputs_only: bool = True) -> str:
        text = super().print_math(from_outputs_only)
        print(text.removesuffix("\n\n"))
        return text
