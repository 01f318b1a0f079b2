"""What is known of other people's code: which is followed, and which has hidden state."""

from __future__ import annotations

import builtins
import datetime
import io
import os
import sys
import threading
import time
from enum import Enum, auto
from functools import cache
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from fuser_dsl.pytorch.ambient.places import CONTAINERS, is_constant, is_native


class Role(Enum):
    USER = auto()  # followed wherever it is called from
    STANDARD = auto()  # followed when it works for the function: PyTorch uses it too
    MACHINERY = auto()  # not followed, though what it calls may be
    QUIET = auto()  # gives a trace nothing, and nor does what it calls


_STATEFUL: tuple[str, ...] = ("torch.amp.grad_scaler", "torch.distributions", "torch.ao")
_STATEFUL += ("torch.nn.modules", "torch.nn.utils", "torch.nn.parallel", "torch.optim")
_STATEFUL += ("fuser_dsl.tuning.workloads",)
_MACHINERY = {"torch", "fuser_dsl", "sympy", "mpmath", "networkx", "optree", "typing_extensions"}
_MACHINERY |= {"abc", "enum", "typing"}
_QUIET = {"logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib", "inspect", "re"}
_QUIET |= {"threading", "traceback", "pdb", "bdb", "_pytest", "tqdm"}


@cache
def role(module: str | None) -> Role:
    package = str(module).partition(".")[0]
    if str(module).startswith(_STATEFUL):
        return Role.STANDARD
    if package in _MACHINERY:
        return Role.MACHINERY
    if package in _QUIET:
        return Role.QUIET
    return Role.STANDARD if package in sys.stdlib_module_names else Role.USER


def is_followed(function: object) -> bool:
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType:
        return False
    return role(function.__globals__.get("__name__")) in (Role.USER, Role.STANDARD)


def _named(module: object, names: str) -> dict[Any, str]:
    found = {name: getattr(module, name) for name in names.split()}
    return {function: f"{module.__name__}.{name}" for name, function in found.items()}  # type: ignore[attr-defined]


_CLOCKS = "time monotonic perf_counter process_time thread_time"
_VOLATILE = {
    **_named(time, f"{_CLOCKS} {_CLOCKS.replace(' ', '_ns ')}_ns localtime gmtime"),
    **_named(datetime.datetime, "now utcnow today"),
    **_named(datetime.date, "today"),
    **_named(os, "urandom open read stat access listdir scandir"),
    **_named(builtins, "open input"),
    **_named(numpy, "fromfile"),
}
_GENERATORS = {"manual_seed", "manual_seed_all", "seed", "seed_all", "fork_rng", "initial_seed"}
_GENERATORS |= {"set_rng_state", "set_rng_state_all", "get_rng_state", "get_rng_state_all"}
_STATELESS = {"builtins", "torch", "pybind11_builtins", "numpy", "functools", "_thread", "_struct"}

# Asked again at each warm call. The modes that a call's key holds are not among them.
SETTINGS = {
    id(function)
    for function in (
        os.getpid,
        threading.get_ident,
        threading.current_thread,
        torch.are_deterministic_algorithms_enabled,
        torch.backends.cuda.cudnn_sdp_enabled,
        torch.backends.cuda.flash_sdp_enabled,
        torch.backends.cuda.math_sdp_enabled,
        torch.backends.cuda.mem_efficient_sdp_enabled,
        torch.cuda.current_device,
        torch.distributed.is_initialized,
        torch.get_float32_matmul_precision,
        torch.get_num_threads,
        torch.is_anomaly_enabled,
    )
}


def hidden_state(x: Any) -> str | None:
    """What using `x` would consult or advance, if that cannot be watched."""
    kind = type(x)
    if kind is FunctionType:
        seeds = x.__name__ in _GENERATORS and role(x.__module__) is Role.MACHINERY
        return f"the random generator's state, through {x.__name__}" if seeds else None
    if x is torch.autograd.graph.saved_tensors_hooks:
        return "saved_tensors_hooks"
    if kind is BuiltinMethodType and x in _VOLATILE:
        return f"{_VOLATILE[x]}()"
    if kind is BuiltinMethodType or (kind is MethodType and _is_compiled(x.__func__)):
        return _of_method(x.__self__, x.__name__)
    if hasattr(kind, "__next__") and is_native(kind) and not issubclass(kind, io.IOBase):
        return f"an iterator, of type {kind.__name__}"
    return None


def _is_compiled(function: object) -> bool:
    return type(function) is BuiltinMethodType or "cython" in type(function).__name__


def _of_method(owner: object, name: str) -> str | None:
    kind = type(owner)
    if issubclass(kind, (ModuleType, type, *CONTAINERS)) or is_constant(owner):
        return None
    if name in ("write", "flush") or hasattr(object, name):
        return None
    home = next((base for base in kind.__mro__ if name in vars(base)), kind).__module__
    is_stateless = home.partition(".")[0] in _STATELESS and not home.startswith("numpy.random")
    if is_stateless and kind is not torch.Generator and not hasattr(kind, "__next__"):
        return None
    return f"the state of a {kind.__name__}, through its method {name}"
