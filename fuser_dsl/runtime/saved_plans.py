"""Host programs on disk, so that a later process need not segment, schedule and lower again.

Like kernels, they are disposable, and their key holds all that they depend on. Tuned results are
the exception: which of them matter is known only from the plan, so it is saved with those it saw.
"""

from __future__ import annotations

import hashlib
import pickle
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from fuser_dsl import settings
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning import choice, registry
from fuser_dsl.planning.host import HostProgram
from fuser_dsl.planning.segments import Extractor
from fuser_dsl.runtime import binaries

_PACKAGES = ("fuser_dsl", "fuser_dsl.schedules")


def can_be_saved() -> bool:
    """There is no telling when another's scheduler has changed."""
    homes = (type(scheduler).__module__ for scheduler in registry.schedulers().values())
    return all(home.startswith("fuser_dsl.schedules.") for home in homes)


def path_of(problem: Problem) -> Path:
    sizes = sorted((size.value, extent) for size, extent in problem.sizes.items())
    given = problem.math.digest, sizes, sorted(problem.layouts.items()), problem.target
    modes = (
        choice.mode(),
        settings.matmul(),
        settings.matmul_override.get(),
        torch.are_deterministic_algorithms_enabled(),
    )
    key = hashlib.sha256(repr((_version(), given, modes, problem.math.name)).encode()).hexdigest()
    return settings.cache_dir() / "plans" / f"{key[:40]}.pickle"


def dumps(problem: Problem, program: HostProgram) -> bytes:
    maths = [Extractor(problem).whole().math, *(x.problem.math for x in program.launches)]
    return pickle.dumps(({math.digest: _winners(math.digest) for math in maths}, program))


def loads(saved: bytes) -> HostProgram | None:
    """None if the tuned results that bear on it have changed."""
    seen: dict[str, str]
    program: HostProgram
    seen, program = pickle.loads(saved)
    return program if all(_winners(math) == then for math, then in seen.items()) else None


def find(problem: Problem) -> HostProgram | None:
    saved = binaries.read_whole(path_of(problem))
    return None if saved is None else loads(saved)


def _winners(math: str) -> str:
    return repr(choice.known_winners(math)) if choice.mode() != "off" else ""


@cache
def _version() -> str:
    digest = hashlib.sha256(f"{sys.version} {torch.__version__}".encode())
    for package in _PACKAGES:
        for file in sorted(Path(import_module(package).__path__[0]).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
