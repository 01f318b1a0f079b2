"""Assertions for your own tests: a fusion's results, its plan and its use of the cache."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fuser_dsl.errors import InputError
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.explain import Plan
from fuser_dsl.planning.arguments import TargetLike
from fuser_dsl.reference.comparison import mismatch
from fuser_dsl.runtime.stats import stats
from fuser_dsl.testing import checking
from fuser_dsl.testing.checking import Function, Subject


def assert_matches(
    fusion: Subject, args: Sequence[Any], reference: Function | None = None, grad: bool = False
) -> None:
    """Asserts that `fusion` gives what PyTorch does in float64, to the precision of its types.

    The reference is `reference(*args)`, or else the function that was fused, or a definition's
    math op by op. With `grad`, gradients are compared too. `args` are left as they were.
    """
    __tracebackhide__ = True
    args = checking.as_arguments(args)
    if grad and isinstance(fusion, FusionDefinition):
        raise InputError("grad=True needs a fused function: a FusionDefinition has no autograd.")
    actual = checking.results(checking.as_function(fusion), args, grad)
    exact, native = checking.expectations(fusion, args, reference, grad)
    if fault := mismatch(actual, exact, native, checking.labels(len(actual), args, grad)):
        raise AssertionError(f"The fusion does not match its reference: {fault}.")


def assert_plan(
    fusion: Any,
    args: Sequence[Any],
    kernels: int | None = None,
    library_calls: Sequence[str] | None = None,
    target: TargetLike | None = None,
) -> Plan:
    """Asserts how many kernels a call takes and which ops it leaves to PyTorch, compiling nothing.

    What is None is not checked. Returns the plan.
    """
    __tracebackhide__ = True
    args = checking.as_arguments(args)
    plan: Plan
    if isinstance(fusion, FusionDefinition):
        plan = fusion.explain(args, target=target)
    elif hasattr(fusion, "explain"):
        plan = fusion.explain(*args, target=target)
    else:
        raise InputError(f"Expected a FusionDefinition or a fused function, but got {fusion!r}.")
    if kernels is not None and len(plan.kernels) != kernels:
        wanted = f"{kernels} kernel{'' if kernels == 1 else 's'}"
        raise AssertionError(f"Expected {wanted}, but the plan has {len(plan.kernels)}.\n{plan}")
    if library_calls is not None and plan.library_calls != list(library_calls):
        raise AssertionError(
            f"Expected the library calls {list(library_calls)}, but the plan has "
            f"{plan.library_calls}.\n{plan}"
        )
    return plan


@contextmanager
def isolated_cache() -> Iterator[Path]:
    """A new, empty cache, with no kernels and no tuned results. Child processes share it."""
    saved = {name: os.environ.pop(name, None) for name in ("FUSER_DSL_CACHE", "FUSER_DSL_TUNED")}
    try:
        with tempfile.TemporaryDirectory(prefix="fuser-dsl-cache-") as directory:
            os.environ["FUSER_DSL_CACHE"] = directory
            yield Path(directory)
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def no_compiles() -> Iterator[None]:
    """Asserts that this process compiles no kernel meanwhile. Loading one from disk is fine."""
    __tracebackhide__ = True
    before = stats().compiles
    yield
    if count := stats().compiles - before:
        raise AssertionError(
            f"Expected no compiles, but there {'was' if count == 1 else 'were'} {count}."
        )
