"""Runs the parallel loops of our CPU kernels on PyTorch's OpenMP pool, rather than on TVM's own.

A TVM module starts them through a function pointer. We set it in our own modules only.
"""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from fuser_dsl.errors import FuserError

_LAUNCHER = """
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
int omp_get_thread_num(void), omp_get_num_threads(void), omp_get_max_threads(void);

struct team { void *unused; int size; };
struct job { int (*task)(int, struct team *, void *); void *data; };

static void work(void *shared) {
    struct job *job = shared;
    struct team team = {0, omp_get_num_threads()};
    job->task(omp_get_thread_num(), &team, job->data);
    __sync_synchronize();  /* publishes non-temporal stores */
}

int launch(int (*task)(int, struct team *, void *), void *data, int tasks) {
    struct job job = {task, data};
    struct team alone = {0, 1};
    if (omp_get_max_threads() == 1) return task(0, &alone, data);  /* safe in a forked worker */
    GOMP_parallel(work, &job, 0, 0);
    return 0;
}
"""


def link(output: str, files: list[str], *options: str) -> None:
    """Makes a shared library with the system's C compiler."""
    command = ["cc", "-shared", "-fPIC", "-O2", "-o", output, *files, *options]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise FuserError(
            "fuser-dsl links its kernels with `cc`, which is not on the PATH."
        ) from error
    except subprocess.CalledProcessError as error:
        raise FuserError(f"`cc` could not link a kernel:\n{error.stderr}") from error


@cache
def _launcher() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        source, library = Path(directory, "launcher.c"), f"{directory}/launcher.so"
        source.write_text(_LAUNCHER)
        link(library, [str(source)])  # PyTorch has already loaded the OpenMP runtime
        return ctypes.CDLL(library)


def use_torch_threads(path: Path) -> None:
    """Call it after TVM has loaded the library at `path`, which sets the pointer its own way."""
    library = ctypes.CDLL(str(path))
    if hasattr(library, "__TVMBackendParallelLaunch"):  # a kernel with no parallel loop has none
        pointer = ctypes.c_void_p.in_dll(library, "__TVMBackendParallelLaunch")
        pointer.value = ctypes.cast(_launcher().launch, ctypes.c_void_p).value
