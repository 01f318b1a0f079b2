"""Links shared libraries, and maps them into the process."""

from __future__ import annotations

import errno
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fuser_dsl.errors import FuserError

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_OBJECT_BYTES = 4 << 20  # far more than a kernel's object files take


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
def temporary_folder() -> Iterator[str]:
    """For the files that a library is made or loaded from. Running out of room is explained."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError as error:  # it has tried to write in each usual place
        raise FuserError(f"{error.strerror}. Set TMPDIR to a directory that has room.") from error
    try:
        with tempfile.TemporaryDirectory(prefix="fuser-dsl-", dir=parent) as folder:
            yield folder
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise FuserError(
            f"There is no room for a kernel's files in {parent} ({error.strerror}). Free some "
            f"space, or set TMPDIR to a directory that has some."
        ) from error


def require_room(folder: Path | str) -> None:
    """LLVM ends the process if it cannot write a file, so this tries first."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        os.posix_fallocate(probe.fileno(), 0, _OBJECT_BYTES)


@contextmanager
def in_memory(contents: bytes) -> Iterator[Path]:
    """A path at which to load a library, whatever is done to its file afterwards.

    It is only a link to anonymous memory, so the temporary directory need not allow execution.
    """
    with (
        temporary_folder() as folder,
        open(os.memfd_create("fuser-dsl"), "wb") as memory,
    ):
        memory.write(contents)
        memory.flush()
        path = Path(folder, "library.so")
        path.symlink_to(f"/proc/self/fd/{memory.fileno()}")
        yield path


def module(path: Path, for_good: bool = True) -> Any:
    """The library as a `tvm_ffi.Module`. Unless it is loaded for good, it goes with its users."""
    import tvm_ffi

    return tvm_ffi.load_module(path, keep_module_alive=for_good)
