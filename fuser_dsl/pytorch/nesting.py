"""A fused function that is called while its caller is traced, by `fuse` or by `torch.compile`.

It always runs as plain Python there, so that the caller's tracer sees what it reads and does. If it
has a hand schedule or a tuned kernel, the results of its own programs then take the place of that
run's, which become dead code.
"""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from fuser_dsl import settings
from fuser_dsl.errors import FuserError
from fuser_dsl.planning import choice
from fuser_dsl.pytorch import ambient, nodes, opaque, plans, tracing
from fuser_dsl.pytorch.calls import is_real

if TYPE_CHECKING:
    from fuser_dsl.pytorch.fused import Fused

_PLAIN = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)
_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _LostError(Exception):
    """Why the function cannot keep its own kernels."""


def in_fuse(fused: Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = fused.function(*args, **kwargs)
    if tracing.inlining.get():
        return result
    ambient.depends_on(settings.state)
    if not _may_keep(fused._options.is_by_hand):
        return result

    def lifted(x: Tensor) -> Any:
        return torch.ops.aten.alias.default(x) if is_real(x) else x

    with ambient.paused():
        args, kwargs = pytree.tree_map_only(Tensor, lifted, (args, kwargs))
        leaves, structure = pytree.tree_flatten(result)
        kept = _kept(fused, args, kwargs, lifted, ())
        return result if kept is None else _replaced(leaves, kept, structure)


def in_dynamo(fused: Fused, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this. Objects cannot enter its graph, so their identities do."""
    is_by_hand = fused._options.is_by_hand
    if not torch.compiler.is_dynamo_compiling() or not _may_keep(is_by_hand):
        return fused.function(*args, **kwargs)
    pending = _pending_writes()
    result = fused.function(*args, **kwargs)
    modules = {n: id(x) for n, x in enumerate(args) if isinstance(x, nn.Module)}
    plain = [None if n in modules else x for n, x in enumerate(args)]
    if not all(isinstance(x, _PLAIN) for x in pytree.tree_leaves((plain, kwargs))):
        _warn(id(fused), "takes an object that is not a module")
        return result
    leaves, structure = pytree.tree_flatten(result)
    tensors = [y for y in leaves if isinstance(y, Tensor)]
    state = _state(fused, args)
    chosen = _chosen(tensors, id(fused), plain, kwargs, modules, state, pending)
    return _replaced(leaves, chosen, structure)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _chosen(
    inlined: list[Tensor],
    identity: int,
    plain: list[Any],
    kwargs: dict[str, Any],
    modules: Mapping[int, int],
    state: list[Tensor],
    pending: Collection[object],
) -> list[Tensor]:
    """The choice is made when AOTAutograd traces Dynamo's graph, where sizes are at hand."""
    if not any(isinstance(y, FunctionalTensor) for y in inlined):
        return inlined
    fused = _object(identity)
    args = tuple(_object(modules[n]) if n in modules else x for n, x in enumerate(plain))
    stand_ins = dict(zip(map(id, _state(fused, args)), state, strict=False))
    kept = _kept(fused, args, dict(kwargs), lambda x: stand_ins.get(id(x)), pending)
    return inlined if kept is None else kept


def _kept(
    fused: Fused,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    stand_in: Callable[[Tensor], Tensor | None],
    pending: Collection[object],
) -> list[Tensor] | None:
    """The function's results, from its own programs; or None, if it is to be inlined."""
    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    try:
        if free_unbacked_symbols(given):
            raise _LostError("takes a tensor whose size depends on data")
        numbers = pytree.tree_map_only(nodes.SYMBOLIC, _number, (args, kwargs))
        with tracing.aside():
            found = fused._without_effects(*pytree.tree_map_only(Tensor, _example, numbers))
            if found is None:
                raise _LostError("changes Python state that it reads")
            compiled, captured = found
            if not (fused._options.is_by_hand or any(plans.tuned(compiled))):
                return None
            if obstacle := opaque.obstacle(compiled):
                raise _LostError(obstacle)
            passes = compiled.passes
        if passes.has_aliases:
            raise _LostError("returns a view of an argument or of another result")
        if not compiled.trace.mentions.isdisjoint(pending):
            raise _LostError("reads Python state that its caller has just changed")
        others: list[Any] = list(map(stand_in, captured))
        if any(x is None for x in others):
            raise _LostError("uses a tensor that is neither an argument nor a module's")
        if not compiled.trace.serves(given):  # this also binds the caller's trace to such sizes
            raise _LostError("was traced for other strides")
    except (_LostError, FuserError) as reason:
        _objects[id(fused)] = fused
        _warn(id(fused), str(reason) if isinstance(reason, _LostError) else f"fails: {reason}")
        return None
    return passes.results([*given, *others])


def _replaced(leaves: Sequence[Any], tensors: Sequence[Tensor], structure: Any) -> Any:
    given = iter(tensors)
    filled = [next(given) if isinstance(y, Tensor) else y for y in leaves]
    return pytree.tree_unflatten(filled, structure)


def _state(fused: Fused, args: Sequence[Any]) -> list[Tensor]:
    """The parameters and buffers of the modules that the function is, is bound to or is given."""
    owners = [fused.function, getattr(fused.function, "__self__", None), *args]
    modules = [x for x in owners if isinstance(x, nn.Module)]
    return [x for module in modules for x in [*module.parameters(), *module.buffers()]]


def _example(x: Tensor) -> Tensor:
    shape, strides = ([*map(nodes.example, sizes)] for sizes in (x.shape, x.stride()))
    example = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
    return example.requires_grad_(x.requires_grad)


def _number(x: Any) -> Any:
    if free_unbacked_symbols(x):
        raise _LostError("takes a number that depends on data")
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(x)](x)


def _object(identity: int) -> Any:
    """Dynamo's guards keep to an object whose identity it has taken."""
    if (found := _objects.get(identity)) is None:
        found = _objects[identity] = next(x for x in gc.get_objects() if id(x) == identity)
    return found


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_keep(is_by_hand: bool) -> bool:
    """An exported program is to run without us."""
    may_be_tuned = choice.may_have_winners() and choice.mode() != "off"
    return (is_by_hand or may_be_tuned) and not torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _pending_writes() -> tuple[object, ...]:
    """The attributes and containers that Dynamo has changed in its mind, and not yet in fact."""
    effects = InstructionTranslator.current_tx().output.side_effects
    attributes = effects.store_attr_mutations
    names = [name for owner in attributes if owner.source for name in attributes[owner]]
    changed = [n for n, x in effects.id_to_variable.items() if x.source and effects.is_modified(x)]
    return *names, *(n for n in changed if effects.id_to_variable[n] not in attributes)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(identity: int, reason: str) -> None:
    if (fused := _object(identity))._options.is_by_hand:
        warnings.warn(
            f"{fused!r} becomes a part of its caller's graph, without its schedule, since it "
            f"{reason.removesuffix('.')}.",
            stacklevel=1,
        )
