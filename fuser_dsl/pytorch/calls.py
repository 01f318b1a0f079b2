"""The arguments of one call of a fused function, sorted into tensors and all the rest."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import chain, count, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.utils import _pytree as pytree

from fuser_dsl.errors import DefinitionError, InputError
from fuser_dsl.pytorch.ambient.places import same

REAL = (Tensor, torch.nn.Parameter)
_PLAIN = (int, bool, str, type(None))


def is_real(x: Any) -> bool:
    """Whether it is a plain tensor with data. The wrappers of transforms have the same type."""
    if type(x) not in REAL:
        return False
    return not (torch._is_functional_tensor(x) or is_functorch_wrapped_tensor(x))


def is_dense(x: Tensor) -> bool:
    return type(x) in REAL and x.layout is torch.strided and not x.is_nested


def kind_of(x: Tensor) -> object:
    return x.layout if type(x) in REAL else type(x).__name__


class Call:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        found, self._structure = pytree.tree_flatten_with_path((tuple(args), kwargs))
        self._leaves = [x for _, x in found]
        self._positional = self._parameter_names(args, kwargs)
        named = [(_name(path, self._positional), x) for path, x in found]
        self.tensors: list[Tensor] = [x for _, x in named if isinstance(x, Tensor)]
        self.names = [name for name, x in named if isinstance(x, Tensor)]
        in_key = (*REAL, *_PLAIN, float, complex)
        self.objects = [(name, x) for name, x in named if type(x) not in in_key]
        self.keys = [  # of its dicts
            (f"a key of {_name(path[:2], self._positional)}", step.key)
            for path, _ in found
            for step in path[2:]
            if isinstance(step, pytree.MappingKey)
        ]
        for name, x in zip(self.names, self.tensors, strict=True):
            if not is_dense(x):
                kind = kind_of(x)
                raise InputError(f"{self.name}: {name} must be a plain, dense tensor, got {kind}.")

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """Calls the function with other tensors in the same places, in copies of their nests."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        nests = pytree.tree_unflatten(leaves, self._structure)
        before = pytree.tree_flatten_with_path(nests)[0]
        result = self.function(*nests[0], **nests[1])
        after = pytree.tree_flatten_with_path(nests)[0]
        for old, new in zip_longest(before, after, fillvalue=((), None)):
            if old[0] != new[0] or not same(old[1], new[1]):
                name = _name(old[0] or new[0], self._positional)
                raise DefinitionError(
                    f"{self.name} changes the structure or an entry of an argument, at {name}, "
                    "which its caller would not see. Return the new value, or update the old "
                    "tensor in place with copy_."
                )
        return result

    def _parameter_names(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        function = self.function
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # a built-in that does not say
            return [f"input{position}" for position in range(len(args))]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentCountError(
                f"{self.name}{signature}: {error}; got {len(args) + len(kwargs)} arguments."
            ) from None
        names = chain.from_iterable(
            map(f"{p.name}{{}}".format, count()) if p.kind is p.VAR_POSITIONAL else [p.name]
            for p in signature.parameters.values()
        )
        return [name for name, _ in zip(names, args, strict=False)]


class ArgumentCountError(InputError, TypeError):
    """Also what the plain function would have raised."""


def _name(path: Any, positional: Sequence[str]) -> str:
    _, argument, *inside = path
    name = argument.key if hasattr(argument, "key") else positional[argument.idx]
    return f"{name}{pytree.keystr(tuple(inside))}"


def describe(
    args: Sequence[Any], tensors: list[Tensor], objects: list[Any], key: list[Any], hints: list[Any]
) -> None:
    """Collects the tensors and objects of a call, and what a trace depends on.

    `hints` gets what may vary for one trace, and tells which trace served such a call before.
    """
    for x in args:
        kind = type(x)
        if kind in REAL:
            tensors.append(x)
            key += x.dtype, x.device, x.requires_grad, x.ndim
            hints += x.shape, x.stride()
        elif kind is float or kind is complex:
            key.append((kind, repr(x)))  # 0.0 is not -0.0, and NaN is itself
        elif kind in _PLAIN:
            key.append((kind, x))
        elif kind is tuple or kind is list:
            key.append((kind, len(x)))
            describe(x, tensors, objects, key, hints)
        elif kind is dict:
            key.append((kind, *x))
            describe(list(x.values()), tensors, objects, key, hints)
        elif not pytree.tree_is_leaf(x):
            leaves, structure = pytree.tree_flatten(x)
            key.append((kind, repr(structure)))
            describe(leaves, tensors, objects, key, hints)
        else:  # a trace's guard compares it, so no key need keep it alive
            objects.append(x)
            key.append(kind)
            hints.append(id(x))
