"""What a traced function may do that its graph would lose or get wrong. Each is refused by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node

from fuser_dsl.errors import DefinitionError
from fuser_dsl.pytorch import ambient, nodes
from fuser_dsl.pytorch.calls import is_real

aten = torch.ops.aten

_MODES: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "the gradient mode": (torch.is_grad_enabled, torch._C._set_grad_enabled),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    "the precision of products": (
        lambda: torch.backends.cuda.matmul.fp32_precision,
        partial(setattr, torch.backends.cuda.matmul, "fp32_precision"),
    ),
    "deterministic algorithms": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    **{
        f"autocast on {device}": (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        for device in ("cpu", "cuda")
    },
}
_BY_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)

_MET_A_REAL_TENSOR = ("convert all Tensors to FakeTensors", "mutating a non-functional tensor")


class NeedsNumbersError(Exception):
    """The function can be traced, but not with symbols for sizes."""


@contextmanager
def keeping_modes(name: str) -> Iterator[None]:
    before = {mode: get() for mode, (get, _) in _MODES.items()}
    try:
        yield
    finally:
        changed = [mode for mode, (get, _) in _MODES.items() if get() != before[mode]]
        for mode in changed:
            _MODES[mode][1](before[mode])
    if changed:
        raise DefinitionError(
            f"{name} changes {changed[0]} and does not change it back, which later calls would "
            "not do. Use a with statement, or change it outside the function."
        )


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    """A caller's checkpoint must not count the tensors that tracing saves."""
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


def check_leaks(name: str, record: ambient.Record) -> None:
    if leaks := record.leaks(_is_traced):
        raise DefinitionError(
            f"{name} assigns a tensor to {leaks[0].name}, outside itself, which later calls would "
            "not do. Return it, or update the old tensor in place with copy_."
        )
    if record.leaks(lambda x: isinstance(x, nodes.SYMBOLIC)) or record.needs_numbers:
        raise NeedsNumbersError(f"{name} keeps a number that it read from a tensor.")


def check_backward(name: str, record: ambient.Record, after_forward: dict[Any, object]) -> None:
    if changed := record.leaks(_is_traced) or record.changed_since(after_forward):
        raise DefinitionError(
            f"{name} changes {changed[0].name} in a hook or a backward method, which later calls "
            "would not do. Register the hook outside the function, or save a tensor in the "
            "forward method and update it in place."
        )


@contextmanager
def explaining_backward(name: str) -> Iterator[None]:
    """Only the forward pass finds new inputs."""
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        if not any(words in str(error) for words in _MET_A_REAL_TENSOR):
            raise
        raise DefinitionError(
            f"{name} has a hook or a backward method that uses a tensor from outside. Pass that "
            "tensor to the forward method, and save it there."
        ) from error


def check_views(
    name: str, results: Sequence[Any], inputs: Sequence[Tensor], hooked: Sequence[Any]
) -> None:
    """AOTAutograd takes a returned view anew from a base that is visible, with plain gradients."""
    tensors = [y for y in results if isinstance(y, Tensor) and y.grad_fn]
    bases = [*inputs, *(y if y._base is None else y._base for y in tensors)]
    for y in tensors:
        step, base = y.grad_fn, y._base
        if base is None or is_python(step) or sum(x is base for x in bases) < 2:
            continue
        while step and step is not base.grad_fn and step.next_functions:
            if is_python(step) or step in hooked:
                raise DefinitionError(
                    f"{name} returns a view of an argument or of another result, whose gradient "
                    "would miss a hook or a backward method. Return a clone of it."
                )
            step = step.next_functions[0][0]


def backward_steps(name: str, results: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any]:
    """The nodes of autograd's graph, apart from the leaves that the function itself has made."""
    tensors = [x for x in results if isinstance(x, Tensor)]
    given = set(map(id, inputs))
    for x in tensors:
        if x.requires_grad and x.is_leaf and id(x) not in given and not x._is_view():
            raise DefinitionError(
                f"{name} returns a new tensor that requires a gradient. Call requires_grad_ on "
                "its result instead."
            )
    steps = _steps_behind([*tensors, *inputs])
    for step in steps:
        if is_real(getattr(step, "variable", None)):  # `Function.apply` says nothing to a mode
            raise DefinitionError(
                f"{name} gives a torch.autograd.Function a tensor that is not among its own "
                "arguments, which would get no gradient. Pass that tensor as an argument."
            )
        if step.name() == "CheckpointFunctionBackward":
            raise DefinitionError(f"{name} uses a reentrant checkpoint. Pass use_reentrant=False.")
    return [step for step in steps if not hasattr(step, "variable") or id(step.variable) in given]


def check_histories(name: str, computed: Sequence[Tensor]) -> None:
    """AOTAutograd takes the write of `mark_dirty` for one without a gradient."""
    if any(map(is_python, _steps_behind(computed))):
        raise DefinitionError(
            f"{name} updates an argument that has a gradient through a torch.autograd.Function. "
            "Update a clone."
        )


def is_python(step: object) -> bool:
    return isinstance(step, BackwardCFunction)


def check_updates(name: str, graph: Graph) -> None:
    """Functionalization takes a tensor for its elements, and so loses its place in memory."""
    written: set[Node] = set()
    for node in graph.nodes:
        if _op(node) in _BY_STRIDES and nodes.storage(nodes.operand(node)) in written:
            source = nodes.storage(nodes.operand(node))
            if source.op == "placeholder" and not nodes.value(source).is_contiguous():
                raise DefinitionError(
                    f"{name} calls {nodes.op_name(node)} on a strided argument that it has "
                    "updated. Use slices, or take the view of a clone."
                )
        for target in nodes.written_by(node):
            written.add(nodes.storage(target))
            while target is not nodes.storage(target):
                if _op(target) is aten.unfold and target.args[2] != target.args[3]:
                    raise DefinitionError(
                        f"{name} updates a tensor through unfold, whose windows overlap or leave "
                        "gaps. Update it through a slice."
                    )
                target = nodes.operand(target)


def _steps_behind(tensors: Sequence[Tensor]) -> list[Any]:
    steps: list[Any] = list({x.grad_fn for x in tensors if x.grad_fn})
    seen = set(steps)
    for step in steps:
        earlier = {found for found, _ in step.next_functions if found} - seen
        seen |= earlier
        steps += earlier
    return steps


def _is_traced(x: object) -> bool:
    return isinstance(x, Tensor) and not is_real(x)


def _op(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)
