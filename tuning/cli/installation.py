"""The checks of `fuser-dsl doctor` that look at what is installed, and at the machine."""

from __future__ import annotations

import os
import platform
import re
import shutil
import tempfile
from importlib import import_module, metadata
from importlib.util import find_spec

import torch

from fuser_dsl import FuserError
from fuser_dsl.codegen import compiler, libraries, targets
from fuser_dsl.codegen.cpu import threads

from ..model import WITHOUT_XGBOOST

# Each pair installs the same files, so whichever came last has overwritten the other's.
_CLASHES = [("xgboost", "xgboost-cpu"), ("nvidia-nccl-cu12", "nvidia-nccl-cu13")]


def version(module: str) -> str:
    return str(import_module(module).__version__)


def tvm() -> str:
    return str(compiler.import_tvm().__version__)


def tvm_ffi() -> str:
    """Its version, with that of any other package that pins it."""
    installed = metadata.version("apache-tvm-ffi")
    for package in metadata.distributions():
        for requirement in package.requires or ():
            pin = re.fullmatch(r"apache[-_]tvm[-_]ffi *\(?== *([\w.]+)\)?", requirement)
            if pin and pin[1] != installed:
                return (
                    f"{installed}, but {package.name} pins {pin[1]}. If that troubles it, tune in "
                    f"another environment, and give it a library from `fuser-dsl export`."
                )
    return installed


def xgboost() -> str:
    return version("xgboost") if find_spec("xgboost") else WITHOUT_XGBOOST


def shared_files() -> str:
    installed = {(x.name or "").lower().replace("_", "-") for x in metadata.distributions()}
    for first, second in filter(installed.issuperset, _CLASHES):
        raise FuserError(
            f"{first} and {second} overwrite each other's files. Uninstall both, and install the "
            f"one that you need again."
        )
    return "no package has overwritten XGBoost's or PyTorch's"


def c_compiler() -> str:
    if (path := shutil.which("cc")) is None:
        raise FuserError(
            "`cc` is not on the PATH, so only kernels that are in the cache can run. Install gcc "
            "or clang, which links new ones."
        )
    return path


def temporary_directory() -> str:
    with libraries.in_memory(b""):
        folder = tempfile.gettempdir()
    is_barred = os.statvfs(folder).f_flag & os.ST_NOEXEC
    return folder + " forbids execution, but kernels are loaded from memory" * bool(is_barred)


def processor() -> str:
    target = targets.cpu_target()
    caveat = "" if targets.has_fma(target) else "; without AVX2, kernels are slower"
    return f"{platform.machine()} ({target.arch}), both in the kernel cache's key{caveat}"


def openmp() -> str:
    threads.openmp()
    return f"PyTorch's, with {torch.get_num_threads()} threads"


def cuda() -> str:
    if not torch.cuda.is_available():
        return "skipped: PyTorch finds no GPU"
    compiler.require_cuda()
    from fuser_dsl.codegen.cuda import nvrtc

    major, minor = nvrtc.version()
    return f"PyTorch is built for {torch.version.cuda}, and NVRTC is {major}.{minor}"


def gpus() -> str:
    """One that is too old does no harm to the others."""
    found = []
    for number in range(torch.cuda.device_count()):
        try:
            found.append(targets.cuda_target(number).name)
        except FuserError as error:
            found.append(f"cuda:{number} is not supported: {error}")
    return "; ".join(found) or "none"
