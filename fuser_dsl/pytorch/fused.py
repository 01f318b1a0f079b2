"""`fuse`: a plain PyTorch function, run as our kernels."""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, update_wrapper
from operator import attrgetter
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fuser_dsl import settings
from fuser_dsl.errors import FuserError, InputError
from fuser_dsl.ir.problem import Target
from fuser_dsl.pytorch.calls import Call, describe
from fuser_dsl.pytorch.naming import namer
from fuser_dsl.pytorch.options import ByHand, Options
from fuser_dsl.pytorch.shortcuts import Shortcut, is_intercepted

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition
    from fuser_dsl.language.explain import Plan
    from fuser_dsl.pytorch.compiled import Compiled

    _Found = tuple[Compiled, list[Tensor]]

_MOST_SHAPES = 4096
_MOST_TRACES = 64
_PATIENCE = 3  # with traces that serve one call each, before a warning
_tracing = threading.RLock()  # PyTorch's tracers keep global state, which a child must not inherit
os.register_at_fork(
    before=_tracing.acquire, after_in_parent=_tracing.release, after_in_child=_tracing.release
)


class Fused:
    """What `fuse` returns. Call it as you would the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        schedule: ByHand | None = None,
        backward_schedule: ByHand | None = None,
    ) -> None:
        roles = {"function": function, "schedule": schedule, "backward_schedule": backward_schedule}
        for role, given in roles.items():
            if not callable(given) and (given is not None or role == "function"):
                raise InputError(f"fuse: the {role} must be callable, got {type(given).__name__}.")
        update_wrapper(self, function, updated=())
        self.function, self._options = function, Options(schedule, backward_schedule)
        self._traces: list[tuple[object, Compiled]] = []  # each with the kind of call, newest last
        self._seen: dict[object, Compiled] = {}  # by the kind of call and its sizes
        self._shortcut = Shortcut()
        self._unsettled = 0  # traces in a row that changed what they read
        self._sizes_vary = False  # whether a trace has been passed over for its sizes alone

    @property
    def schedule(self) -> ByHand | None:
        return self._options.schedule

    @property
    def backward_schedule(self) -> ByHand | None:
        return self._options.backward_schedule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from fuser_dsl.pytorch.nesting import in_dynamo

            return in_dynamo(self, args, kwargs)
        if namer.get() is not None:
            from fuser_dsl.pytorch.nesting import in_fuse

            return in_fuse(self, args, kwargs)
        if not kwargs and (taken := self._shortcut.take(args)):
            return taken[0]
        if is_intercepted() and _is_recorded():
            return self.function(*args, **kwargs)  # it becomes a part of the caller's graph
        try:
            compiled, tensors = self._lookup(args, kwargs)
            return compiled(tensors)
        except (RuntimeError, FuserError) as error:
            if not torch._C._are_functorch_transforms_active():
                raise
            raise InputError(
                f"{self!r} cannot run under torch.vmap or another transform of torch.func. "
                "Transform its .function, and fuse the result."
            ) from error

    def as_custom_op(self, name: str) -> Any:
        """The function as an op of `torch.library`, such as "mine::norm", with its gradients.

        Compilers and `torch.export` keep the op whole, and it runs this function's kernels.
        """
        from fuser_dsl.pytorch import custom_ops

        return custom_ops.define(self, name)

    def definition(self, /, *args: Any, backward: bool = False, **kwargs: Any) -> FusionDefinition:
        """The function on such arguments, as a new definition with no schedule.

        Its inputs are the tensors among the arguments. With `backward` it is the gradient's, whose
        inputs are the values that the forward pass saves, and then the gradients of the results.
        """
        whole = self._variant(inlines=True, is_definition=True)
        with torch.set_grad_enabled(backward):
            return whole._examine(args, kwargs, backward).definition(backward)

    def explain(self, /, *args: Any, backward: bool = False, **kwargs: Any) -> Plan:
        """The kernels and library calls of such a call, or of its backward pass. Nothing runs.

        `target="cuda"` asks about a GPU, whatever the arguments are on.
        """
        from fuser_dsl.pytorch.plans import plan_of
        from fuser_dsl.pytorch.targets import asking_about

        target = kwargs.pop("target") if isinstance(kwargs.get("target", 0), _TARGETS) else None
        tensors = Call(self.function, args, kwargs).tensors
        with asking_about(target or next((x.device for x in tensors if x.is_meta), None)):
            with torch.set_grad_enabled(backward or torch.is_grad_enabled()):
                compiled = self._examine(args, kwargs, backward)
            if backward:
                return plan_of(compiled.backward(), target)
        return plan_of(compiled.forward, target, tensors + compiled.trace.captured)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it takes the object for its first argument."""
        if instance is None:
            return self
        bind = partial if torch.compiler.is_dynamo_compiling() else MethodType
        return bind(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError):
            if attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return Fused, (self.function, self.schedule, self.backward_schedule)

    def __repr__(self) -> str:
        return f"fuse({getattr(self.function, '__qualname__', self.function)})"

    def _variant(self, **changes: Any) -> Fused:
        """The same function with other options."""
        other = Fused(self.function)
        other._options = replace(self._options, **changes)
        return other

    def _lookup(self, args: Any, kwargs: Any) -> _Found:
        """The trace that serves a call, and all the tensors that it takes."""
        tensors, objects, kind, key = _described(args, kwargs)
        compiled = self._seen.get(key)
        if compiled is None or (captured := compiled.trace.guard(tensors + objects)) is None:
            with _tracing:
                found = self._find(kind, tensors, objects)
                compiled, captured = found or self._add(kind, self._compile(args, kwargs))
                compiled.check_layouts(tensors + captured)
                if len(self._seen) >= _MOST_SHAPES:
                    self._seen.clear()
                if found or not self._unsettled:
                    self._seen[key] = compiled
        elif compiled.is_one_fusion and not kwargs:
            self._shortcut.note(compiled, key, args, captured)
        return compiled, tensors + captured

    def _without_effects(self, args: Any, kwargs: Any) -> _Found | None:
        """A trace and the tensors that it captures, unless the function changes what it reads."""
        tensors, objects, kind, _ = _described(args, kwargs)
        with _tracing:
            if found := self._find(kind, tensors, objects):
                return found
            compiled = self._compile(args, kwargs)
            has_effects = compiled.trace.has_effects()
            compiled.trace.undo()
            return None if has_effects else self._add(kind, compiled)

    def _find(self, kind: object, tensors: list[Tensor], objects: list[Any]) -> _Found | None:
        for traced, compiled in reversed(self._traces):
            captured = compiled.trace.guard(tensors + objects) if traced == kind else None
            if captured is not None and compiled.trace.serves(tensors):
                return compiled, captured
            self._sizes_vary |= captured is not None
        return None

    def _add(self, kind: object, compiled: Compiled) -> _Found:
        captured = compiled.trace.captured
        changed = compiled.trace.settle(partial(self._forget, weakref.ref(compiled)))
        self._unsettled = self._unsettled + 1 if changed else 0
        if not changed:
            if len(self._traces) >= _MOST_TRACES:
                self._forget(weakref.ref(self._traces[0][1]))
            self._traces.append((kind, compiled))
        elif self._unsettled == _PATIENCE:
            warnings.warn(
                f"{self!r} changes {changed} at each call, so each call traces it again, which "
                "is slow. Change that outside the function, or keep it in a tensor.",
                stacklevel=4,
            )
        return compiled, captured

    def _forget(self, compiled: weakref.ref[Compiled]) -> None:
        """The collector may call this at any moment, so it replaces and never edits."""
        self._traces = [entry for entry in self._traces if entry[1] is not compiled()]
        self._seen, self._shortcut = {}, type(self._shortcut)()  # even as the module is torn down

    def _compile(self, args: Any, kwargs: Any, backward: bool = False) -> Compiled:
        call, enabled = Call(self.function, args, kwargs), torch.is_grad_enabled()
        with _tracing:
            from fuser_dsl.pytorch.compiled import Compiled
            from fuser_dsl.pytorch.tracing import aside

            with aside(), torch.inference_mode(False), torch.set_grad_enabled(enabled):
                if backward and not any(x.requires_grad for x in call.tensors):
                    given = tree_map_only(Tensor, _with_gradient, (args, kwargs))
                    call = Call(self.function, *given)
                are_many = len(call.tensors) > _MOST_SYMBOLIC and not self._sizes_vary
                return Compiled.of(call, replace(self._options, fixes_sizes=are_many))

    def _examine(self, args: Any, kwargs: Any, backward: bool) -> Compiled:
        """A trace that is not to be run, and so leaves no effect."""
        compiled = self._compile(args, kwargs, backward)
        compiled.trace.undo()
        return compiled


_TARGETS = (str, torch.device, Target, type(None))


def _described(args: Any, kwargs: Any) -> tuple[list[Tensor], list[Any], list[Any], object]:
    """A call's tensors and objects, its kind, and a key that also holds its sizes."""
    tensors: list[Tensor] = []
    objects: list[Any] = []
    kind: list[Any] = [torch.is_grad_enabled(), torch.get_default_dtype(), len(args)]
    kind.append(settings.product_state())
    hints: list[Any] = []
    describe(args, tensors, objects, kind, hints)
    if kwargs:
        describe([kwargs], tensors, objects, kind, hints)
    if torch._C._is_any_autocast_enabled():
        kind += map(_autocast, ("cpu", "cuda"))
    if torch._C._is_torch_function_mode_enabled():
        kind.append(torch.get_default_device())
    return tensors, objects, kind, (*kind, *hints)


def _is_recorded() -> bool:
    """Whether one of PyTorch's tracers is at work, which would not see our kernels."""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))
    return any(modes) or torch._C._is_tracing()


def _with_gradient(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.is_floating_point())


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


@overload
def fuse(
    function: Callable[..., Any],
    schedule: ByHand | None = None,
    backward_schedule: ByHand | None = None,
) -> Fused: ...
@overload
def fuse(
    *, schedule: ByHand | None = None, backward_schedule: ByHand | None = None
) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(
    function: Callable[..., Any] | None = None,
    schedule: ByHand | None = None,
    backward_schedule: ByHand | None = None,
) -> Any:
    """Compiles a function of tensors, with PyTorch's results and gradients. Also a decorator.

    `schedule(fd, knobs)` schedules the forward pass by hand, as one kernel, and
    `backward_schedule(fd, knobs)` the backward pass.
    """
    if function is None:
        return partial(fuse, schedule=schedule, backward_schedule=backward_schedule)
    if isinstance(function, Fused):
        schedule = schedule or function.schedule
        return Fused(function.function, schedule, backward_schedule or function.backward_schedule)
    return Fused(function, schedule, backward_schedule)


_MOST_SYMBOLIC = 64  # more tensors are slow to trace with symbols, and seldom change their sizes
