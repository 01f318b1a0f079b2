"""Compiles our CUDA source with our own options. TVM's would turn on fast math."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import tvm_ffi

from fuser_dsl.codegen.cuda.runtime import INSTALL
from fuser_dsl.errors import FuserError

_CALLBACK = "tvm_callback_cuda_compile"
_KERNEL = re.compile(r'(?=extern "C" __global__)')
_OURS = re.compile(r"\bfuser_dsl_(?:\w*_)?(sm_\d+[a-z]?)_kernel")

# In place of TVM's, whose headers take ten times as long to compile as a kernel does.
_PREAMBLE = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
#define int64_t long long
#define uint64_t unsigned long long
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define CUDART_INF __longlong_as_double(0x7ff0000000000000LL)
#define CUDART_NAN __longlong_as_double(0x7ff8000000000000LL)
struct alignas(64) CUtensorMap { char bytes[128]; };

"""


class Binary(NamedTuple):
    cubin: bytes
    log: str  # with each kernel's registers and spills


def trimmed(source: str) -> str:
    """TVM's source from its first function on, under a preamble that needs no headers."""
    first = re.search(r'^(__device__ __forceinline__ \w+ fd_|extern "C")', source, re.MULTILINE)
    assert first is not None
    return _PREAMBLE + "".join(map(_with_cluster, re.split(_KERNEL, source[first.start() :])))


def _with_cluster(function: str) -> str:
    """TVM would set a cluster's size at each launch, which not every host of ours can."""
    blocks = re.search(r"^ +fd_meet_cluster(\d+)\(\);", function, re.MULTILINE)
    attribute = f"__cluster_dims__({blocks[1]}, 1, 1) " if blocks else ""
    return function.replace("__global__ void ", f"__global__ void {attribute}", 1)


def version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise FuserError(
            f"Compiling for a GPU needs NVRTC, from the cuda extra: {INSTALL}."
        ) from error
    return major, minor


def compile_source(source: str, arch: str, cached: bool = True) -> Binary:
    """A binary that NVRTC finds in its own cache comes without the assembler's log."""
    release = version()
    from cuda.bindings import nvrtc

    def output(size_of: Callable[..., Any], fetch: Callable[..., Any]) -> bytes:
        data = bytearray(size_of(program)[1])
        fetch(program, data)
        return bytes(data)

    options = [f"--gpu-architecture={arch}", "--fmad=false", "--ptxas-options=-v", "-w"]
    if not cached and release >= (12, 9):
        options.append("--no-cache")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, None, None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC refused a kernel that fuser-dsl generated:\n{log}")
        return Binary(output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def intercept() -> None:
    """Has TVM hand our kernels to `compile_source`. Any other source still goes its own way.

    TVM must have been imported, since it registers the callback.
    """
    theirs = tvm_ffi.get_global_func(_CALLBACK)

    def dispatch(source: str, *rest: object) -> object:
        ours = _OURS.search(source)
        return (
            bytearray(compile_source(trimmed(source), ours[1]).cubin)
            if ours
            else theirs(source, *rest)
        )

    tvm_ffi.register_global_func(_CALLBACK, dispatch, override=True)
