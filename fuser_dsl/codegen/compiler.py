"""Builds and loads kernels. TVM takes seconds to import, so it waits until it is needed."""

from __future__ import annotations

import hashlib
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from fuser_dsl.codegen.cpu import threads
from fuser_dsl.ir.problem import Target
from fuser_dsl.lowering.nest import Program

_PIPELINE = "fuser_dsl"
_ABSENT = "tvm.runtime.disco"
# Schedules say what is vectorized. LLVM's own attempts can be wrong: it has taken `i % 8` for a
# consecutive index.
_NO_LOOP_VECTORIZER = ["-vectorize-loops=false", "-interleave-loops=false"]
_llvm = threading.Lock()  # TVM sets those options for the whole process while it compiles


def to_tir(program: Program) -> Any:
    """The program as one `tvm.tirx.PrimFunc`."""
    import_tvm()
    from fuser_dsl.codegen.cpu.function import CpuFunction
    from fuser_dsl.codegen.cuda.function import CudaFunction

    return (CudaFunction if program.target.is_cuda else CpuFunction)(program).build()


def source(program: Program) -> str:
    """CUDA, or the CPU's assembly."""
    from fuser_dsl.codegen.cuda import nvrtc

    with _llvm:
        module = _module(program)
        if program.target.is_cuda:
            return nvrtc.trimmed(module.imports[0].inspect_source()) if module.imports else ""
        return str(module.inspect_source("asm"))


def build(program: Program, path: Path | str) -> None:
    """Writes the kernel to `path`, as one shared library."""
    from fuser_dsl.codegen.cuda import nvrtc

    tvm = import_tvm()
    with _llvm:
        module = _module(program)
        module.export_library(
            str(path), fcompile=lambda out, files: threads.link(out, files, "-lm")
        )
    if module.imports and not tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True):
        # With no driver TVM keeps only the source. Compile it anyway, to see that it does.
        nvrtc.compile_source(nvrtc.trimmed(module.imports[0].inspect_source()), program.target.arch)


def load(path: Path | str, target: Target) -> Callable[..., None]:
    """The kernel at `path`. It takes a tensor for each buffer and then the scalars, unchecked."""
    import tvm_ffi

    if target.is_cuda:
        from fuser_dsl.codegen.cuda import nvrtc

        import_tvm()
        nvrtc.intercept()
    module = tvm_ffi.load_module(str(path))
    if not target.is_cuda:
        threads.use_torch_threads(Path(path))
    kernel: Callable[..., None] = module[target.entry_name]
    return kernel


@cache
def version() -> str:
    """Identifies whatever turns a program into machine code."""
    digest = hashlib.sha256(metadata.version("apache-tvm").encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@cache
def import_tvm() -> Any:
    """TVM's wheel lacks its distributed runtime, and would spend a second on a backtrace for it."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(_ABSENT, None)
    try:
        import tvm
    finally:
        if modules.get(_ABSENT) is None:
            modules.pop(_ABSENT, None)
    return tvm


def _module(program: Program) -> Any:
    from fuser_dsl.codegen.cuda import nvrtc

    tirx, target = import_tvm().tirx, program.target
    tirx.register_tir_pipeline(_PIPELINE, _passes)
    if target.is_cuda:
        nvrtc.intercept()
        description: dict[str, object] = {"kind": "cuda", "arch": target.arch}
    else:
        description = {"kind": "llvm", "mcpu": target.arch, "cl-opt": _NO_LOOP_VECTORIZER}
        if target.arch == "x86-64-v4":
            # With these instructions LLVM 22 may read a mask's bits from the wrong register.
            description["mattr"] = ["-avx512dq"]
    return tirx.build(to_tir(program), description, pipeline=_PIPELINE)


def _passes() -> tuple[Any, ...]:
    """TVM's lowering without its simplifier, which rewrites floats as if they were reals."""
    from tvm.ir.transform import Sequential
    from tvm.tirx import transform

    common = [transform.AnnotateEntryFunc(), transform.SplitHostDevice(), transform.MakePackedAPI()]
    host = [transform.UnrollLoop(), transform.LowerTVMBuiltin()]
    return Sequential(common), lambda: Sequential(host), lambda: Sequential([])
