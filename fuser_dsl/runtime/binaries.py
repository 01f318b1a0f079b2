"""Compiled kernels on disk, and those that this process has loaded.

A file is a shared library followed by its SHA-256, and is put in place by a rename. So processes
share a directory without locks, and a damaged file is found out before any of it runs.
"""

from __future__ import annotations

import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fuser_dsl import locks, settings
from fuser_dsl.codegen import compiler, libraries
from fuser_dsl.lowering.nest import Program
from fuser_dsl.runtime.stats import counts

Entry = Callable[..., object]

MAX_LOADED = 512  # of the latest kernels; an older one stays only while a plan has it
_FORMAT = 1
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_loaded: dict[Path, Entry] = {}
_compiling = locks.fork_safe()
built_ahead: set[Path] = set()  # for this process, which counts each when it first wants it


def path_of(program: Program) -> Path:
    key = hashlib.sha256(f"{_FORMAT} {compiler.version()} {program.digest}".encode()).hexdigest()
    return settings.cache_dir() / "kernels" / f"{key[:40]}.so"


def is_cached(program: Program) -> bool:
    return os.path.isfile(path_of(program))


def load(program: Program) -> Entry:
    """The kernel's entry point: from memory, else from disk, else newly compiled."""
    path = path_of(program)
    with _compiling:
        if (entry := _loaded.pop(path, None)) is None:
            # A private copy is mapped, so that nothing done to the cache reaches running code.
            with libraries.temporary_folder() as folder:
                private = Path(folder, path.name)
                private.write_bytes(library(program))
                entry = compiler.load(private, program.target)
        _loaded[path] = entry
        if len(_loaded) > MAX_LOADED:
            del _loaded[next(iter(_loaded))]
        return entry


def library(program: Program) -> bytes:
    """The kernel's shared library, which is compiled and saved unless the cache has it whole."""
    path = path_of(program)
    with _compiling:
        saved = read_whole(path)
        if saved is None or path in built_ahead:
            counts.compiles += 1
        else:
            counts.disk_hits += 1
        built_ahead.discard(path)
        return build(program) if saved is None else saved


def build(program: Program) -> bytes:
    path = path_of(program)
    with libraries.temporary_folder() as folder:
        compiler.build(program, Path(folder, path.name))
        built = Path(folder, path.name).read_bytes()
    write_whole(path, built)
    return built


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def read_whole(path: Path) -> bytes | None:
    try:
        whole = path.read_bytes()
    except OSError:
        return None
    contents, checksum = whole[:-_CHECKSUM_BYTES], whole[-_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(path, contents) else None


def write_whole(path: Path, contents: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(contents + _checksum(path, contents))
        draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"Cannot save kernels in {path.parent} ({error.strerror}), so each process will "
            f"compile them anew. Set FUSER_DSL_CACHE to a writable directory.",
            stacklevel=1,
        )
        with suppress(OSError):
            draft.unlink()
