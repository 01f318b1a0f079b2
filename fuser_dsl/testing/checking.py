"""Calls any kind of fusion alike, and compares its results with a float64 reference."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fuser_dsl.errors import InputError
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.pytorch.fused import Fused
from fuser_dsl.reference import evaluate
from fuser_dsl.runtime.stats import stats
from fuser_dsl.runtime.timing import replica

Function = Callable[..., Any]
Subject = FusionDefinition | Function


def as_function(subject: Subject) -> Function:
    if isinstance(subject, FusionDefinition):
        return lambda *args: subject.execute(args)
    if not callable(subject):
        raise InputError(f"Expected a FusionDefinition or a function, but got {subject!r}.")
    return subject


def as_arguments(args: Sequence[Any]) -> list[Any]:
    if not isinstance(args, list | tuple):
        raise InputError(f"Expected a list of arguments, but got a {type(args).__name__}.")
    return list(args)


def results(function: Function, args: Sequence[Any], grad: bool = False) -> list[Tensor]:
    """The outputs on copies of `args`; then the copies, as the call left them; then gradients."""
    copies = tree_map_only(Tensor, replica, list(args))
    leaves = [x.requires_grad_(grad and x.is_floating_point()) for x in tensors(copies)]
    with torch.set_grad_enabled(grad), _seeded(args):
        returned = function(*copies)
    outputs = tensors(returned)
    if not outputs and (unseen := [x for x in tree_leaves(returned) if x is not None]):
        raise InputError(
            f"The function returns a {type(unseen[0]).__name__}, which cannot be compared. Return "
            f"tensors, or tuples, lists or dicts of them."
        )
    gradients = _gradients(outputs, leaves) if grad else []
    return [x.detach() for x in (*outputs, *leaves, *gradients)]


def labels(count: int, args: Sequence[Any], grad: bool = False) -> list[str]:
    """What each of `count` results is."""
    given = list(enumerate(tensors(args)))
    after = [f"tensor argument {n} after the call" for n, _ in given]
    after += [
        f"the gradient of tensor argument {n}" for n, x in given if grad and x.is_floating_point()
    ]
    return [f"output {n}" for n in range(count - len(after))] + after


def expectations(
    subject: Subject, args: Sequence[Any], reference: Function | None = None, grad: bool = False
) -> tuple[list[Tensor], list[Tensor] | None]:
    """The `results` in float64, and as PyTorch gives them in the arguments' own types."""
    if reference is None and isinstance(subject, FusionDefinition):
        return _op_by_op(subject, args, float64=True), _op_by_op(subject, args, float64=False)
    function = as_function(subject)
    plain: Function = reference or (function.function if isinstance(function, Fused) else function)
    wide = copy.deepcopy(plain).double() if isinstance(plain, torch.nn.Module) else plain
    widened = tree_map_only(
        Tensor, lambda x: x.double() if x.is_floating_point() else x, list(args)
    )
    with torch.compiler.set_stance("force_eager"):
        exact, before = results(wide, widened, grad), stats().launches
        # A reference that the user gives need only work in float64.
        native = None if reference else results(plain, args, grad)
    # If it calls a fusion, its results are the very ones in question.
    return exact, native if stats().launches == before else None


def tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _gradients(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """For random gradients of the outputs, which are the same in every dtype."""
    floats = [x for x in leaves if x.requires_grad]
    flowing = [y for y in outputs if y.requires_grad]
    if not flowing:
        raise InputError("grad=True, but no output depends on a floating-point argument.")
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().half().to(y) for y in flowing]
    return list(torch.autograd.grad(flowing, floats, seeds, materialize_grads=True))


def _op_by_op(definition: FusionDefinition, args: Sequence[Any], float64: bool) -> list[Tensor]:
    definition._require_whole_inputs()
    math = definition._math()
    after = (math.updates.get(n, Ref(n)) for n in math.inputs if isinstance(n, int))
    shown = replace(math, outputs=(*math.outputs, *after), updates={})
    with _seeded(args):
        given = definition._arguments(args)
    count = len(math.outputs) + len(tensors(args))  # a random seed is an input beyond the user's
    return evaluate(shown, given, float64)[:count]


@contextmanager
def _seeded(args: Sequence[Any]) -> Iterator[None]:
    """Gives every run the same random numbers, and leaves the user's generators as they were."""
    gpus = {x.device.index for x in tensors(args) if x.is_cuda}
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(0)
        yield
