"""nvFuser's settings that only steer its own code generation. They are accepted, and do nothing."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum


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
