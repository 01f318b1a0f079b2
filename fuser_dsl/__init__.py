"""A fusion compiler: declare math, schedule it or let heuristics do so, and run it."""

import sys

from fuser_dsl import fusion, host, idm, multidevice, pytorch_utils
from fuser_dsl._bench import bench
from fuser_dsl.errors import (
    CommunicationError,
    DefinitionError,
    FuserError,
    InputError,
    ScheduleError,
)
from fuser_dsl.frontend import ops, schedule
from fuser_dsl.frontend.definition import FusionDefinition
from fuser_dsl.frontend.inputs import compute_tensor_descriptor
from fuser_dsl.frontend.nvfuser.domains import IterDomain, Merge, Split
from fuser_dsl.frontend.nvfuser.executors import (
    FusionExecutorCache,
    KernelExecutor,
    LRUCache,
    LruFusionCache,
)
from fuser_dsl.frontend.nvfuser.functions import (
    get_fusion_profile,
    get_val_tolerances,
    reset_profiler,
    translate_fusion,
    validate_with_auto_inferred_outputs,
)
from fuser_dsl.frontend.nvfuser.fusion import Fusion, FusionGuard, TensorViewBuilder
from fuser_dsl.frontend.nvfuser.heuristics import SchedulerType
from fuser_dsl.frontend.nvfuser.operations import BroadcastOp, ReshapeOp, SqueezeOp
from fuser_dsl.frontend.nvfuser.options import CacheOp, CompileParams, LaunchParams, LoadStoreOpType
from fuser_dsl.frontend.nvfuser.profiler import PythonProfiler
from fuser_dsl.frontend.nvfuser.version import version
from fuser_dsl.frontend.scalars import Scalar
from fuser_dsl.frontend.tensor import TensorView
from fuser_dsl.idm import IdMappingMode
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.multidevice import CommunicatorBackend, execute_with_dtensors
from fuser_dsl.pytorch.fused import fuse
from fuser_dsl.pytorch.naming import named
from fuser_dsl.runtime.stats import stats

__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CommunicationError",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "DefinitionError",
    "FuserError",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "IdMappingMode",
    "InputError",
    "IterDomain",
    "KernelExecutor",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MemoryType",
    "Merge",
    "ParallelType",
    "PythonProfiler",
    "ReshapeOp",
    "Scalar",
    "ScheduleError",
    "SchedulerType",
    "Split",
    "SqueezeOp",
    "TensorView",
    "TensorViewBuilder",
    "bench",
    "compute_tensor_descriptor",
    "execute_with_dtensors",
    "fuse",
    "fusion",
    "get_fusion_profile",
    "get_val_tolerances",
    "host",
    "idm",
    "multidevice",
    "named",
    "ops",
    "pytorch_utils",
    "reset_profiler",
    "schedule",
    "stats",
    "translate_fusion",
    "validate_with_auto_inferred_outputs",
    "version",
]

# As `os` does for `os.path`, so that `from fuser_dsl.ops import add` works.
sys.modules.update({f"{__name__}.ops": ops, f"{__name__}.schedule": schedule})
