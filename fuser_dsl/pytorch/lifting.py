"""Sees each of PyTorch's functions that a traced function calls, and the tensors that it passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fuser_dsl.errors import DefinitionError
from fuser_dsl.pytorch import ambient
from fuser_dsl.pytorch.ambient.places import ATTRIBUTE, METHOD
from fuser_dsl.pytorch.calls import is_dense, is_real, kind_of
from fuser_dsl.pytorch.substitutes import SUBSTITUTES

# What these do to a tensor that outlives the call is no part of a graph.
_LASTING = {
    **dict.fromkeys(["requires_grad", "requires_grad_", "detach_"], "requires_grad"),
    **dict.fromkeys(["register_hook", "register_post_accumulate_grad_hook"], "hooks"),
    **dict.fromkeys(["set_", "resize_", "resize_as_", "share_memory_"], "storage"),
}


class Lifting(TorchFunctionMode):
    """Puts a stand-in for each real tensor that the function comes by.

    `known` pairs those of an earlier run with their stand-ins, and `capture` makes a new one.
    """

    def __init__(
        self,
        record: ambient.Record,
        known: Sequence[tuple[Tensor, Tensor]],
        capture: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.hooked: list[Any] = []  # the steps of autograd that got a hook; None for a leaf
        self._record, self._capture = record, capture
        self._stand_ins = {id(real): (real, stand_in) for real, stand_in in known}
        self._inputs = {id(stand_in): real for real, stand_in in known}
        # Those that each run makes anew, as from an array, are known by their turn.
        self._unmet = {id(real): x for real, x in known if not record.is_outside(real)}

    def stand_in(self, position: int, stand_in: Tensor, argument: Tensor) -> None:
        """A stand-in has the attributes that the user gave to the argument."""
        self._record.stand_in(position, stand_in, argument)
        self._inputs[id(stand_in)] = argument
        for name, value in vars(argument).items():
            if not hasattr(stand_in, name) and not name.startswith("_dynamo"):
                setattr(stand_in, name, value)

    def swap(self, x: Any) -> Any:
        if isinstance(x, torch.Generator) and not self._record.is_outside(x):
            raise ambient.UnwatchableError("makes a torch.Generator")
        if type(x) is slice:
            return slice(*map(self.swap, (x.start, x.stop, x.step)))
        if isinstance(x, Tensor) and self._record.is_outside(x) and not is_dense(x):
            name = self._record.name(x)
            if is_fake(x):
                raise ambient.UnwatchableError(
                    f"puts a traced tensor in {name}, as torch.func.functional_call does"
                )
            raise DefinitionError(f"{name} must be a plain, dense tensor, got {kind_of(x)}.")
        if not is_real(x):
            return x
        if id(x) not in self._stand_ins:
            made = self._unmet.pop(next(iter(self._unmet))) if self._unmet else self._capture(x)
            self._stand_ins[id(x)], self._inputs[id(made)] = (x, made), x
        self._unmet.pop(id(x), None)
        return self._stand_ins[id(x)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with ambient.paused():
            swapped, options = pytree.tree_map(self.swap, (args, kwargs or {}))
            self._check(func, swapped)
            if func is torch.autograd.grad:
                self._expect_no_history(swapped[1])
            mode: Any = _InRange if _is_plain_quantile(func, swapped, options) else nullcontext
            with mode():
                result = SUBSTITUTES.get(func, func)(*swapped, **options)
        # `self.total += x` assigns what the op returns, which must stay the real tensor.
        return args[0] if args and is_real(args[0]) and result is swapped[0] else result

    def _expect_no_offsets(self) -> None:
        """Each stand-in begins where its storage does."""
        for real in self._inputs.values():
            if self._record.read(METHOD, real, "storage_offset"):
                name = self._record.name(real)
                raise ambient.UnwatchableError(f"asks for a storage_offset, and {name} has one")

    def _expect_no_history(self, wanted: Any) -> None:
        """Each stand-in is a leaf of its own, so no gradient flows from one to another."""
        live = [real for real in self._inputs.values() if real.requires_grad]
        stand_ins = (x for x in pytree.tree_leaves(wanted) if id(x) in self._inputs)
        for x in stand_ins:
            name = self._record.name(real := self._inputs[id(x)])
            if self._record.read(ATTRIBUTE, real, "_backward_hooks"):
                raise ambient.UnwatchableError(f"takes the gradient of {name}, which has hooks")
            for other in live:
                if other is not real and not self._record.read(ATTRIBUTE, other, "is_leaf"):
                    raise ambient.UnwatchableError(
                        f"takes the gradient of {name}, but cannot see whether "
                        f"{self._record.name(other)} was computed from it"
                    )
            self._record.identify(x)

    def _check(self, func: Any, args: Sequence[Any]) -> None:
        name, owner = getattr(func, "__name__", ""), getattr(func, "__self__", None)
        if owner is Tensor.grad:
            raise DefinitionError("a fused function cannot use .grad. Pass gradients as arguments.")
        if func in (Tensor.backward, torch.autograd.backward):
            raise ambient.UnwatchableError("calls backward, which writes .grad")
        if name == "__set__":
            name = getattr(owner, "__name__", "")
            if owner is Tensor.data:
                raise ambient.UnwatchableError("assigns .data")
        if name == "storage_offset":
            self._expect_no_offsets()
        if name in ("data_ptr", "retain_grad"):
            raise ambient.UnwatchableError(f"calls {name}")
        if name == "register_hook":
            self.hooked.append(args[0].grad_fn)
        if name in _LASTING and args and id(args[0]) in self._inputs:
            wanted = name != "detach_" and all(args[1:2])
            if _LASTING[name] != "requires_grad" or wanted != args[0].requires_grad:
                tensor = self._record.name(self._inputs[id(args[0])])
                raise ambient.UnwatchableError(f"changes the {_LASTING[name]} of {tensor}")


def _is_plain_quantile(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    is_quantile = getattr(func, "__name__", "") in ("quantile", "nanquantile")
    return is_quantile and isinstance(args[1] if args[1:] else kwargs.get("q"), int | float)


class _InRange(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A quantile checks its number, puts that in a tensor, and may ask to check it again there."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func is torch.ops.aten.equal.default or func(*args, **(kwargs or {}))
