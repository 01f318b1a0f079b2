"""Links shared libraries, and maps them into the process."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fuser_dsl.errors import FuserError


def cc(*arguments: object) -> None:
    """Runs the system's C compiler."""
    command = ["cc", "-fPIC", "-O2", *map(str, arguments)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise FuserError(
            "fuser-dsl links its kernels with `cc`, which is not on the PATH. Install gcc or "
            "clang, or fill the cache on another machine with `fuser-dsl compile`."
        ) from error
    except subprocess.CalledProcessError as error:
        raise FuserError(f"`cc` could not link a kernel:\n{error.stderr}") from error


def ffi_includes() -> list[str]:
    """The options with which a compiler finds tvm-ffi's headers."""
    from tvm_ffi import libinfo

    return [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]


@contextmanager
def in_memory(contents: bytes) -> Iterator[Path]:
    """A path at which to load a library, whatever is done to its file afterwards.

    It is only a link to anonymous memory, so the temporary directory need not allow execution.
    """
    with (
        tempfile.TemporaryDirectory(prefix="fuser-dsl-") as folder,
        open(os.memfd_create("fuser-dsl"), "wb") as memory,
    ):
        memory.write(contents)
        memory.flush()
        path = Path(folder, "library.so")
        path.symlink_to(f"/proc/self/fd/{memory.fileno()}")
        yield path


def module(path: Path) -> Any:
    """The library as a `tvm_ffi.Module`."""
    import tvm_ffi

    return tvm_ffi.load_module(path)
