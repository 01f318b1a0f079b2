"""Compiles a CUDA program for the host, and serves the launches that its host code asks for."""

import ctypes
import itertools
import os
import re
import struct
import subprocess
import tempfile
from functools import cache, partial
from math import prod
from pathlib import Path
from unittest import mock

import torch
import tvm_ffi

from fuser_dsl.codegen import compiler
from fuser_dsl.codegen.cuda import nvrtc
from fuser_dsl.codegen.targets import cpu_target
from fuser_dsl.ir.schedule import Schedule
from fuser_dsl.planning.layouts import span
from fuser_dsl.planning.planner import Planner
from fuser_dsl.planning.variants import Variant
from fuser_dsl.runtime import binaries, evaluator, kernels
from support.emulator.translation import HEADER, EmulationError, translated

_SIZES = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "xyz"]
_MOST = 2**31 - 1, 65535, 65535, 1024, 1024, 64
# Each access and each division first calls the machine.
_CHECKED = (
    "-fsanitize=kernel-address,integer-divide-by-zero,bounds --param=asan-stack=0 "
    "--param=asan-globals=0 --param=asan-instrumentation-with-call-threshold=0"
)
_KERNEL_OPTIONS = f"-O0 -fno-builtin -ffp-contract=off -fno-exceptions -nostdlib {_CHECKED}"

_numbers = itertools.count()


def compiled(program, problem):
    """A function from the CPU arguments of `problem.math` to the outputs that `program` gives."""
    variant = Variant(program, problem.dynamic)
    planner = Planner(problem, Schedule.initial(problem.math), lambda *_: variant)
    function = function_of(planner.program())
    return lambda args: function(torch.device("cpu"), *args)


def function_of(host_program):
    """As the runtime's, for a program that was planned for a GPU. Its outputs start as junk."""
    target = cpu_target()
    with mock.patch.object(binaries, "load", Kernel):
        return evaluator.function_of(host_program, target, partial(kernels.poisoned, target))


class Kernel:
    """Takes a CPU tensor for each buffer of `program`, and then the scalars."""

    def __init__(self, program):
        self._program, self._backwards = program, True
        self._entry = f"fuser_dsl_emulated_{next(_numbers)}_{program.target.arch}"
        self._host = compiler._module(program, self._entry)
        functions = list(compiler._device_functions(program, self._entry))
        if functions:
            source = nvrtc.trimmed(self._host.imports[0].inspect_source())
            self._device = _library(translated(source, functions))
        # With no device code, the host code looks among the global functions.
        self._host.clear_imports()
        asked = self._asked = []
        for function in functions:
            tvm_ffi.register_global_func(
                function.name, lambda *values, function=function: asked.append((function, values))
            )

    def __call__(self, *operands):
        self._backwards = not self._backwards
        tensors = [x for x in operands if torch.is_tensor(x)]
        self._asked.clear()
        self._host[self._entry](*operands)
        for function, values in self._asked:
            self._launch(function, values, tensors)
        if self._program.counters and tensors[-1].any():
            raise EmulationError("the kernel leaves its counters dirty")

    def _launch(self, function, values, tensors):
        count = len(function.parameters)
        given = dict(zip(function.tags, values[count:], strict=True))
        sizes = [given.pop(tag, 1) for tag in _SIZES]
        (shared,) = given.values() or [0]
        fits = all(0 < n <= most for n, most in zip(sizes, _MOST, strict=True))
        if not fits or prod(sizes[3:]) > 1024 or shared > self._program.target.near_bytes:
            raise EmulationError(f"no GPU launches {sizes} with {shared} bytes of shared memory")
        regions = [
            n for x in tensors for n in (x.data_ptr(), span(x.shape, x.stride()) * x.itemsize)
        ]
        fault = _machine().launch(
            self._device[f"{function.name}_thread"],
            b"".join(map(_packed, values[:count])),
            struct.pack("7I", *sizes, shared),
            struct.pack(f"{len(regions)}Q", *regions),
            len(tensors),
            self._backwards,
        )
        if fault:
            raise EmulationError(f"the kernel faults: {fault.decode()}")


def _packed(value):
    if isinstance(value, float):
        return struct.pack("d", value)
    return struct.pack("q", getattr(value, "value", value) or 0)


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fuser-dsl-emulator-")


@cache
def _machine():
    path = Path(_folder().name, "machine.so")
    source = HEADER.with_name("machine.cc").read_text()
    _compile(source, path, "-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", f"-I{HEADER.parent}")
    machine = ctypes.CDLL(str(path))
    machine.launch.restype = ctypes.c_char_p
    return machine


def _library(source):
    path = Path(_folder().name, f"{next(_numbers)}.so")
    _compile(source, path, *_KERNEL_OPTIONS.split(), _machine()._name, "-lm", "-lc")
    try:
        return ctypes.CDLL(str(path))
    finally:
        path.unlink()


def _compile(source, path, *options):
    command = ["g++", "-std=gnu++17", "-w", "-shared", "-fPIC", "-o", path, "-xc++", "-", "-xnone"]
    plain = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(
        [*command, *options], input=source, text=True, capture_output=True, env=plain
    )
    if missing := re.search(r"'(\w+)' was not declared", done.stderr):
        raise EmulationError(f"{missing[1]} has no stand-in. Add one to {HEADER}.")
    if done.returncode:
        raise EmulationError(f"the generated CUDA does not compile for the host\n{done.stderr}")
