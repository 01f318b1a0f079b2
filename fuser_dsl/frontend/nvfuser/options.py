"""nvFuser's settings that only steer its own code generation. They are accepted, and do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from fuser_dsl.errors import InputError

_ENABLED = """
fast_math fuse_matmul fuse_multiple_matmuls host_ir_lowering id_model id_model_extra_validation
io_to_lower_precision kernel_db kernel_debug kernel_lineinfo kernel_profile memory_promotion
reuse_zeroed_memory static_fusion_count warn_register_spill
"""
_DISABLED = """
compile_to_sass expr_simplify fallback fma index_hoist kernel_reuse magic_zero matmul_expr_eval
nvtx parallel_compile predicate_elimination resize_scheduler welford_vectorization
"""


def check_options(
    _enable_options: Sequence[str] = (), _disable_options: Sequence[str] = ()
) -> None:
    for given, known in (
        (_enable_options, _ENABLED.split()),
        (_disable_options, _DISABLED.split()),
    ):
        for option in given:
            if option not in known:
                raise InputError(f"There is no option {option!r}. Choose from {', '.join(known)}.")


class LoadStoreOpType(Enum):
    """A hint to `cache_after` and `cache_before`."""

    set = "set"
    load_matrix = "load_matrix"
    cp_async = "cp_async"
    tma = "tma"


class CacheOp(Enum):
    """A hint to `cache_after`."""

    unspecified = "unspecified"
    all_levels = "all_levels"
    streaming = "streaming"
    global_ = "global"


setattr(CacheOp, "global", CacheOp.global_)


@dataclass
class LaunchParams:
    """A schedule implies its launch sizes."""

    gdimx: int = -1
    gdimy: int = -1
    gdimz: int = -1
    bdimx: int = -1
    bdimy: int = -1
    bdimz: int = -1


@dataclass(kw_only=True)
class CompileParams:
    index_type: object = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False
    device: object = None
    include_paths: list[str] = field(default_factory=list)
