"""A fusion compiler: declare math, schedule it or let heuristics do so, and run it."""

import importlib
import sys
from types import ModuleType

from fuser_dsl import fusion, host, idm, multidevice, pytorch_utils, scheduling, testing
from fuser_dsl.compat.builders import FusionGuard, TensorViewBuilder
from fuser_dsl.compat.caches import LRUCache, LruFusionCache
from fuser_dsl.compat.functions import (
    get_fusion_profile,
    get_val_tolerances,
    reset_profiler,
    translate_fusion,
    validate_with_auto_inferred_outputs,
)
from fuser_dsl.compat.options import CacheOp, CompileParams, LaunchParams, LoadStoreOpType
from fuser_dsl.compat.version import version
from fuser_dsl.errors import (
    CommunicationError,
    DefinitionError,
    FuserError,
    InputError,
    ScheduleError,
)
from fuser_dsl.idm import IdMappingMode
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.language import ops, schedule
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.executors import FusionExecutorCache, KernelExecutor
from fuser_dsl.language.fusion import Fusion
from fuser_dsl.language.heuristics import SchedulerType
from fuser_dsl.language.inputs import compute_tensor_descriptor
from fuser_dsl.language.inspection.domains import IterDomain, Merge, Split
from fuser_dsl.language.inspection.operations import BroadcastOp, ReshapeOp, SqueezeOp
from fuser_dsl.language.profiler import PythonProfiler
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.multidevice import CommunicatorBackend, execute_with_dtensors
from fuser_dsl.planning.registry import register_scheduler
from fuser_dsl.pytorch.fused import fuse
from fuser_dsl.pytorch.naming import named
from fuser_dsl.runtime.stats import stats
from fuser_dsl.standalone.building import export
from fuser_dsl.standalone.library import load
from fuser_dsl.testing.benchmark import bench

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
    "export",
    "fuse",
    "fusion",
    "get_fusion_profile",
    "get_val_tolerances",
    "host",
    "idm",
    "load",
    "multidevice",
    "named",
    "ops",
    "pytorch_utils",
    "register_scheduler",
    "reset_profiler",
    "schedule",
    "scheduling",
    "stats",
    "testing",
    "translate_fusion",
    "validate_with_auto_inferred_outputs",
    "version",
]

# As `os` does for `os.path`, so that `from fuser_dsl.ops import add` works.
sys.modules.update({f"{__name__}.ops": ops, f"{__name__}.schedule": schedule})


def __getattr__(name: str) -> ModuleType:
    """The schedulers and the tuner are imported when they are first asked for."""
    if name not in ("schedules", "tuning"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
