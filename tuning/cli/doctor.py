"""`fuser-dsl doctor`: tries each thing that the compiler needs, and says what to fix."""

from __future__ import annotations

import os
import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from fuser_dsl import FuserError, FusionDefinition, ops, settings, testing
from fuser_dsl.codegen import targets
from fuser_dsl.planning import choice
from fuser_dsl.planning.registry import schedulers
from fuser_dsl.store import export
from fuser_dsl.store.database import Store
from fuser_dsl.store.records import hardware

from . import installation
from .output import counted, print_json, print_table


def examine(as_json: bool) -> int:
    checks: dict[str, Callable[[], str]] = {
        "python": platform.python_version,
        "torch": partial(installation.version, "torch"),
        "tvm": installation.tvm,
        "tvm-ffi": installation.tvm_ffi,
        "optuna": partial(installation.version, "optuna"),
        "xgboost": installation.xgboost,
        "shared files": installation.shared_files,
        "C compiler": installation.c_compiler,
        "temporary directory": installation.temporary_directory,
        "processor": installation.processor,
        "OpenMP": installation.openmp,
        "CUDA": installation.cuda,
        "GPUs": installation.gpus,
        "schedulers": lambda: ", ".join(schedulers()),
        "cache": _cache,
        "tuned results": _tuned,
        "CPU kernel": partial(_kernel, "cpu"),
        "GPU kernel": partial(_kernel, "cuda"),
    }
    findings = []
    for name, check in checks.items():
        try:
            findings.append((name, True, check()))
        except Exception as error:
            findings.append((name, False, str(error) or type(error).__name__))
    if as_json:
        print_json([{"check": name, "ok": ok, "detail": text} for name, ok, text in findings])
    else:
        rows = ([name, "ok" if ok else "FAILED", text] for name, ok, text in findings)
        print_table(["check", "status", "detail"], rows, words=3)
    return 0 if all(ok for _, ok, _ in findings) else 1


def _cache() -> str:
    directory = settings.cache_dir()
    try:
        tempfile.TemporaryFile(
            dir=next(filter(Path.exists, [directory, *directory.parents]))
        ).close()
    except OSError as error:
        raise FuserError(f"Cannot write to {directory}. Set FUSER_DSL_CACHE.") from error
    return str(directory)


def _tuned() -> str:
    store = Store.current()
    store.check()
    found = f"{counted(len(store.winners()), 'result')} in the store"
    if file := os.environ.get("FUSER_DSL_TUNED"):
        found += f", {len(export.read(Path(file).expanduser()))} in {file}"
    return f"{found}; tuning is {choice.mode()}"


def _kernel(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        return "skipped: PyTorch finds no GPU"
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=torch.float32)
        fd.add_output(ops.sum(x * x, [1]))
    data = torch.randn(64, 257, device=device)
    with testing.isolated_cache(), choice.tuning_mode("off"):
        torch.testing.assert_close(fd.execute([data])[0], data.square().sum(1))
    target = targets.cpu_target() if device == "cpu" else targets.cuda_target(data.device.index)
    return f"compiled and right on {hardware(target)}"
