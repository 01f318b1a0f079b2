"""nvFuser's ops on types that we lack. They have names so that they can be refused by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from fuser_dsl.errors import DefinitionError

_BLOCK_SCALED = "block-scaled fp8 and fp4 numbers"


def _refused(name: str, kind: str) -> Callable[..., NoReturn]:
    def function(*args: object, **kwargs: object) -> NoReturn:
        raise DefinitionError(f"ops.{name} is for {kind}, which are not supported.")

    function.__name__ = function.__qualname__ = name
    return function


cutlass_nvfp4_grouped_mm = _refused("cutlass_nvfp4_grouped_mm", _BLOCK_SCALED)
nv_block_quantize = _refused("nv_block_quantize", _BLOCK_SCALED)
nv_grouped_block_quantize = _refused("nv_grouped_block_quantize", _BLOCK_SCALED)
preprocess_grouped_matmul_input_sf = _refused("preprocess_grouped_matmul_input_sf", _BLOCK_SCALED)
scaled_mm = _refused("scaled_mm", _BLOCK_SCALED)
