"""nvFuser's helpers for going between its types and PyTorch's."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from unittest import SkipTest

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_TYPES: dict[object, DataType] = {
    **{getattr(torch, t.value): t for t in DataType if hasattr(torch, t.value)},
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    if dtype not in _TYPES:
        raise DefinitionError(f"No DataType matches {dtype!r}.")
    return _TYPES[dtype]


def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))


def retry_on_oom_or_skip_test(
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Runs a test again after freeing the GPU's memory, and skips it if that is not enough."""

    @wraps(function)
    def patient(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for _ in range(2):
            try:
                return function(*args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # the traceback holds the test's tensors until this block ends
            gc.collect()
            torch.cuda.empty_cache()
        raise SkipTest("out of GPU memory")

    return patient


def device_properties() -> dict[str, Any] | None:
    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "gpu_name": gpu.name,
        "gpu_compute_capability_major": gpu.major,
        "gpu_compute_capability_minor": gpu.minor,
        "gpu_gmem_bytes": gpu.total_memory,
        "gpu_l2_bytes": gpu.L2_cache_size,
        "gpu_sm_count": gpu.multi_processor_count,
        "gpu_max_threads_per_sm": gpu.max_threads_per_multi_processor,
    }
