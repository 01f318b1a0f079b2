"""The options that `execute` accepts for nvFuser's sake. They change nothing."""

from __future__ import annotations

from collections.abc import Sequence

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
