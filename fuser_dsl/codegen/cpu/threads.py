"""Runs the parallel loops of our CPU kernels on PyTorch's OpenMP pool, rather than on TVM's own.

A kernel starts them through a function pointer, which the launcher linked into it defines.
"""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

from fuser_dsl.codegen import libraries
from fuser_dsl.errors import FuserError

HEADER = Path(__file__).with_name("threads.h")
TABLE = "fuser_dsl_openmp"

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads")
# Hidden, or else TVM would point it at its own pool when it loads the library.
_POINTER = """
__attribute__((visibility("hidden")))
int (*__TVMBackendParallelLaunch)(task_function, void *, int) = launch_on_openmp;
"""


@cache
def launcher() -> bytes:
    """The object file that every kernel is linked with."""
    with libraries.temporary_folder() as folder:
        source, compiled = Path(folder, "launcher.c"), Path(folder, "launcher.o")
        source.write_text(HEADER.read_text() + _POINTER)
        libraries.cc("-c", source, "-o", compiled)
        return compiled.read_bytes()


@cache
def openmp() -> tuple[int | None, ...]:
    """The functions that PyTorch itself calls, whatever its build names their library."""
    linked = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(linked, name) for name in _FUNCTIONS):
        raise FuserError(
            "CPU kernels run on PyTorch's OpenMP threads, and this build of PyTorch has none. "
            "Install one from pytorch.org."
        )
    return tuple(ctypes.cast(linked[name], ctypes.c_void_p).value for name in _FUNCTIONS)


def use_torch_threads(path: Path) -> None:
    """Fills the launcher's table in the library at `path`, which something else keeps loaded."""
    library = ctypes.CDLL(str(path))
    (ctypes.c_void_p * len(_FUNCTIONS)).in_dll(library, TABLE)[:] = [*openmp()]
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
