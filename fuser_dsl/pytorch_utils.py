"""nvFuser's helpers for going between its types and PyTorch's."""

from typing import Any

from fuser_dsl.compat.pytorch_utils import (
    device_properties,
    python_scalar_to_nvfuser_dtype,
    retry_on_oom_or_skip_test,
    torch_dtype_to_nvfuser_dtype,
)

__all__ = [
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]


def __getattr__(name: str) -> Any:
    """`DEVICE_PROPERTIES` describes the current GPU, or is None. Asking for it starts CUDA."""
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return device_properties()
